"""The C functions that LiteRT calls. They outlive every Delegate, and let no exception reach C."""

from __future__ import annotations

import ctypes
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..errors import Error
from . import abi
from .context import Subgraph, Subset
from .layout_check import can_report, check_context
from .partition import Partition


class Owner(Protocol):
    def _take(self, subgraph: Subgraph, /) -> Mapping[Subset, Partition]: ...


_USER_DATA = abi.Node.user_data.offset
_handles = itertools.count(1)
# By the address of the TfLiteDelegate.
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
# By the node's user data. Each keeps its owner alive, from LiteRT's `init` to its `free`.
_partitions: dict[int, tuple[Partition, Owner]] = {}
# On their way to `init`, by context and first node.
_offered: dict[tuple[int, int], tuple[Partition, Owner]] = {}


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
        offers = {(context, subset.nodes[0]): (partition, owner) for subset, partition in partitions.items()}
        _replace(subgraph, [node for subset in partitions for node in subset.nodes], offers, delegate)
    except BaseException as error:
        return _fail(context, error)
    return abi.OK


def _replace(
    subgraph: Subgraph, nodes: Sequence[int], offers: Mapping[tuple[int, int], tuple[Partition, Owner]], delegate: int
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
        handle = next(_handles)
        _partitions[handle] = _offered.pop((context, nodes[0]))
    except BaseException as error:
        # `_replace` finds the offer left over, and fails.
        _fail(context, error)
        return None
    return handle


def _free(context: int, handle: int | None, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    # At exit this module's names may be gone, and so may the drivers.
    if not finalizing() and handle in _partitions:
        partition, _ = _partitions.pop(handle)
        partition.retire()


def _prepare(context: int, node: int) -> int:
    try:
        _partitions[ctypes.c_size_t.from_address(node + _USER_DATA).value][0].prepare()
    except BaseException as error:
        return _fail(context, error)
    return abi.OK


def _invoke(context: int, node: int) -> int:
    try:
        _partitions[ctypes.c_size_t.from_address(node + _USER_DATA).value][0].invoke()
    except BaseException as error:
        return _fail(context, error)
    return abi.OK


def _immortal(callback: Any) -> Any:
    """An interpreter may be destroyed after this module is."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return callback


_APPLY = _immortal(abi.Step(_apply))
_REGISTRATION = _immortal(
    abi.Registration(
        init=abi.Init(_init),
        free=abi.Free(_free),
        prepare=abi.Step(_prepare),
        invoke=abi.Step(_invoke),
        custom_name=b"litegpu",
        version=1,
    )
)
