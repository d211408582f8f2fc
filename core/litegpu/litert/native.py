"""One subgraph of LiteRT's interpreter, through its TfLiteContext."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import NamedTuple

from ..errors import Error
from ..graph import Shape
from ..tflite.schema import OPERATORS
from . import abi
from .layout_check import check_node

# Of the nodes that stand for our partitions.
KERNEL_NAME = b"litegpu"
_DELEGATE = OPERATORS.index("DELEGATE")
_TENSOR_BYTES = ctypes.sizeof(abi.Tensor)
# LiteRT cuts each report at 1,023 bytes, and joins them with nothing between.
_REPORT_BYTES = 1000


class Subset(NamedTuple):
    """Nodes that LiteRT would replace with one, and the tensors that others need from them."""

    nodes: tuple[int, ...]
    outputs: tuple[int, ...]


def _succeed(status: int, what: str) -> None:
    if status != abi.OK:
        raise Error(f"LiteRT failed to {what}")


class Subgraph:
    def __init__(self, address: int) -> None:
        self.address = address
        self.context = abi.Context.from_address(address)

    def tensor(self, index: int) -> abi.Tensor:
        """Valid until LiteRT next adds tensors, which moves them all."""
        return abi.Tensor.from_address(self.context.tensors + index * _TENSOR_BYTES)

    def shape(self, index: int) -> Shape:
        return tuple(abi.read_array(self.tensor(index).dims))

    def resize(self, index: int, shape: Shape) -> None:
        tensor, dims = ctypes.addressof(self.tensor(index)), abi.on_c_heap(abi.int_array(shape))
        _succeed(self.context.ResizeTensor(self.address, tensor, dims), f"resize tensor {index} to {list(shape)}")

    def make_dynamic(self, index: int) -> None:
        """Takes a tensor out of the arena, so that it can be resized while the model runs."""
        tensor = self.tensor(index)
        # These two kinds own memory from the C heap, which stays theirs.
        if tensor.allocation_type not in (abi.DYNAMIC, abi.PERSISTENT_READ_ONLY):
            tensor.data = None
        tensor.allocation_type = abi.DYNAMIC

    def report_error(self, message: str) -> None:
        """LiteRT raises what it has been told as a RuntimeError, once a callback fails."""
        raw = f"{message}\n".replace("\0", " ").encode("ascii", "backslashreplace")
        for start in range(0, len(raw), _REPORT_BYTES):
            # As a format without arguments, since variadic calls differ between platforms.
            self.context.ReportError(self.address, raw[start : start + _REPORT_BYTES].replace(b"%", b"%%"))

    # The rest work only while a delegate is being applied.

    def locate(self) -> tuple[int, int]:
        """The subgraph's index in the file, and the address of its interpreter's first."""
        found, first = c_void_p(), 0
        for index in itertools.count():
            _succeed(self.context.AcquireSubgraphContext(self.address, index, byref(found)), "find the subgraph")
            first = first or found.value or 0
            # Releasing this one would end the delegate's access to it.
            if found.value == self.address:
                break
            self.context.ReleaseSubgraphContext(self.address, index)
        return index, first

    @contextmanager
    def acquired(self, index: int) -> Iterator[Subgraph]:
        """Another of the interpreter's subgraphs."""
        found = c_void_p()
        _succeed(self.context.AcquireSubgraphContext(self.address, index, byref(found)), f"find subgraph {index}")
        try:
            yield Subgraph(found.value or 0)
        finally:
            self.context.ReleaseSubgraphContext(self.address, index)

    def execution_plan(self) -> list[int]:
        plan = c_void_p()
        _succeed(self.context.GetExecutionPlan(self.address, byref(plan)), "list the operators")
        return abi.read_array(plan.value)

    def plan_without_ours(self) -> list[int]:
        """The execution plan, with the nodes that our partitions have replaced, which LiteRT still has."""
        plan: list[int] = []
        for position in self.execution_plan():
            node, registration = self.node(position)
            ours = registration.builtin_code == _DELEGATE and registration.custom_name == KERNEL_NAME
            plan += abi.read_array(abi.DelegateParams.from_address(node.builtin_data).nodes) if ours else [position]
        return sorted(plan)

    def node(self, index: int) -> tuple[abi.Node, abi.Registration]:
        addresses = c_void_p(), c_void_p()
        status = self.context.GetNodeAndRegistration(self.address, index, *map(byref, addresses))
        _succeed(status, f"show operator {index}")
        node = abi.Node.from_address(addresses[0].value or 0)
        registration = abi.Registration.from_address(addresses[1].value or 0)
        check_node(node, registration, self.context.tensors_size)
        return node, registration

    def preview(self, nodes: Sequence[int]) -> list[Subset]:
        """The partitions that `replace` would make, in the order in which they would run."""
        first, count = c_void_p(), c_int()
        status = self.context.PreviewDelegatePartitioning(
            self.address, abi.int_array(nodes), byref(first), byref(count)
        )
        _succeed(status, "partition the graph")
        return [
            Subset(tuple(abi.read_array(params.nodes)), tuple(abi.read_array(params.outputs)))
            for params in (abi.DelegateParams * count.value).from_address(first.value or 0)
        ]

    def replace(self, nodes: Sequence[int], registration: abi.Registration, delegate: int) -> None:
        replace = self.context.ReplaceNodeSubsetsWithDelegateKernels
        _succeed(replace(self.address, registration, abi.int_array(nodes), delegate), "hand over the operators")
