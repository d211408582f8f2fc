"""The C functions that LiteRT calls. They outlive every Delegate, and let no exception reach C."""

from __future__ import annotations

import ctypes
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ..errors import Error
from . import abi
from .delegated_node import Partition
from .layout_check import can_report, check_context
from .native import KERNEL_NAME, Subgraph, Subset


class Owner(Protocol):
    def _take(self, subgraph: Subgraph, /) -> Mapping[Subset, Partition]: ...


class _Step(itertools.chain[int]):
    """Reading `status` runs one of a partition's methods.

    Python raises a pending Ctrl-C as a function starts, before any `try`, and ctypes then gives C an arbitrary
    status, which may pass an old output for a new one. A generator resumes inside its `try`.
    """

    status = property(next)


def _statuses(context: int, method: Callable[[], None]) -> Iterator[int]:
    status = abi.FAILED
    while True:
        try:
            while True:
                yield status
                method()
                status = abi.OK
        except GeneratorExit:
            return
        except BaseException as error:
            status = _fail(context, error)


class _Kernel:
    """A node's user data. It keeps the partition's owner alive, from LiteRT's `init` to its `free`."""

    def __init__(self, context: int, partition: Partition, owner: Owner) -> None:
        self.partition, self.owner = partition, owner
        self.prepare = _Step(_statuses(context, partition.prepare))
        self.invoke = _Step(_statuses(context, partition.invoke))
        # Up to the first `yield`.
        next(self.prepare)
        next(self.invoke)


class _NodeHead(ctypes.Structure):
    _fields_ = (("before", ctypes.c_uint8 * abi.Node.user_data.offset), ("user_data", ctypes.py_object))


# By the address of the TfLiteDelegate.
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
# By their address, which is all that LiteRT holds.
_kernels: dict[int, _Kernel] = {}
# On their way to `init`, by context and first node.
_offered: dict[tuple[int, int], _Kernel] = {}


def register(owner: Owner) -> int:
    """The address of a new TfLiteDelegate. It is never freed, as nothing says when LiteRT has last read it."""
    address = abi.on_c_heap(abi.Delegate(Prepare=_APPLY, flags=abi.ALLOW_DYNAMIC_TENSORS))
    _owners[address] = owner
    return address


def _fail(context: int, error: BaseException) -> int:
    try:
        message = f"litegpu: {error}" if isinstance(error, Error) else f"litegpu: {type(error).__name__}: {error}"
        subgraph = Subgraph(context)
        if can_report(subgraph.context):
            subgraph.report_error(message)
        else:
            print(message, file=sys.stderr)
    except BaseException:
        # The status must get through even if the message cannot.
        return abi.FAILED
    return abi.FAILED


def _apply(context: int, delegate: int) -> int:
    try:
        subgraph = Subgraph(context)
        check_context(subgraph.context)
        owner = _owners.get(delegate)
        if owner is None:
            raise Error("LiteRT applies the Delegate again, but it has been collected; keep a reference to it")
        partitions = owner._take(subgraph)
        offers = {(context, subset.nodes[0]): _Kernel(context, each, owner) for subset, each in partitions.items()}
        _replace(subgraph, [node for subset in partitions for node in subset.nodes], offers, delegate)
    except BaseException as error:
        return _fail(context, error)
    return abi.OK


def _replace(
    subgraph: Subgraph, nodes: Sequence[int], offers: Mapping[tuple[int, int], _Kernel], delegate: int
) -> None:
    _offered.update(offers)
    try:
        subgraph.replace(nodes, _REGISTRATION, delegate)
    finally:
        unclaimed = [key for key in offers if _offered.pop(key, None)]
    if unclaimed:
        raise Error("LiteRT did not partition the graph as it had previewed")


def _init(context: int, params: int, length: int) -> int | None:
    try:
        nodes = abi.read_array(abi.DelegateParams.from_address(params).nodes)
        kernel = _offered[context, nodes[0]]
        _kernels[id(kernel)] = kernel
        del _offered[context, nodes[0]]
    except BaseException as error:
        # `_replace` finds the offer left over, and fails.
        _fail(context, error)
        return None
    return id(kernel)


def _free(context: int, handle: int | None, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    # At exit this module's names may be gone, and so may the drivers.
    if not finalizing() and handle in _kernels:
        _kernels.pop(handle).partition.retire()


def _entry(step: str) -> Any:
    """A C function of (context, node) that gives `node.user_data.<step>.status`, without a Python function between."""
    getter = operator.attrgetter(f"contents.user_data.{step}.status")
    # `context[node]` is a way to call `getter` with the second argument alone.
    context = type("Context", (ctypes.c_void_p,), {"__getitem__": staticmethod(getter)})
    function = ctypes.CFUNCTYPE(ctypes.c_int, context, ctypes.POINTER(_NodeHead))(operator.getitem)
    return ctypes.cast(_immortal(function), abi.Step)


def _immortal(callback: Any) -> Any:
    """An interpreter may be destroyed after this module is."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return callback


_APPLY = _immortal(abi.Step(_apply))
_REGISTRATION = _immortal(
    abi.Registration(
        init=abi.Init(_init),
        free=abi.Free(_free),
        prepare=_entry("prepare"),
        invoke=_entry("invoke"),
        custom_name=KERNEL_NAME,
        version=1,
    )
)
