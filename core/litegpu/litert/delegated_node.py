"""Nodes that LiteRT has replaced with one of ours: what runs when it prepares and invokes that node."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from ..backend.process import run_when_safe
from ..errors import Error, ModelError, UnsupportedError
from ..graph import Graph, Shape, Tensor
from ..passes import lower
from ..runtime.engine import Engine
from ..runtime.executable import Executable
from ..runtime.gl_binding import GlBindings
from ..runtime.report import Report, op_reports
from ..runtime.runner import Runner
from . import abi
from .native import Subgraph
from .tensor_reader import bytes_at

# Shapes, axes and paddings are no longer than this.
_MOST_SHAPE_VALUES = 16
# One for each set of shape values that earlier partitions have given.
_RUNNERS_KEPT = 8
# A tensor's type, data, shape and size come before this.
_WATCHED = ctypes.c_uint8 * abi.Tensor.allocation.offset


class Partition:
    """`shape_values` is shared by a subgraph's partitions: the results that have folded at the current shapes.

    With them a later partition is as static as it would be in one piece with the earlier ones.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        graph: Graph,
        engine: Engine,
        bindings: GlBindings | None,
        shape_values: dict[int, np.ndarray],
    ) -> None:
        self._subgraph, self._engine, self._bindings = subgraph, engine, bindings
        self._shape_values = shape_values
        self.invoked = self.retired = False
        self._graph = lower(graph, expose_variables=True)
        self._states = self._graph.inputs[len(graph.inputs) :]
        self._results = graph.outputs
        self._types = {t.index: subgraph.tensor(t.index).type for t in self._graph.inputs + graph.outputs}
        origins = [origin for node in self._graph.nodes for origin in node.origins]
        self._claimed = Report(engine.device, op_reports(dict.fromkeys(origins, "")))
        self._runners: OrderedDict[Hashable, Runner] = OrderedDict()
        weakref.finalize(self, run_when_safe, partial(_close, engine, self._runners)).atexit = False

        # Set by `prepare`. There are no shapes if they depend on the data.
        self._runner: Runner | None = None
        self._inputs: list[Tensor] = []
        self._output_shapes: list[Shape] | None = None
        # Views of LiteRT's buffers, which hold while the watched bytes of its tensors stay as they were.
        self._arrays: list[np.ndarray] = []
        self._targets: list[np.ndarray] = []
        self._tensors_at = 0
        self._watched: list[memoryview] = []
        self._seen = b""

    @property
    def report(self) -> Report:
        """Until LiteRT has prepared the node, only which operators it holds."""
        return self._claimed if self._runner is None or self._runner.latest is None else self._runner.report

    def prepare(self) -> None:
        subgraph = self._subgraph
        self._tensors_at = 0
        with self._engine.lock:
            self._engine.check_usable()
            self._runner = self._runner_for(self._fixed_inputs())
            try:
                compiled = self._runner.prepare([subgraph.shape(tensor.index) for tensor in self._inputs])
            except ModelError:
                # LiteRT prepares both branches of an IF, of which one may be meant for other shapes.
                if not subgraph.locate()[0]:
                    raise
                compiled = None
        for tensor in self._results:
            self._shape_values.pop(tensor.index, None)
        if not isinstance(compiled, Executable):
            self._output_shapes = None
            for tensor in self._results:
                subgraph.make_dynamic(tensor.index)
            return
        self._output_shapes = [tensor.shape for tensor in compiled.graph.outputs]
        for tensor, result in zip(self._results, compiled.graph.outputs, strict=False):
            subgraph.resize(tensor.index, result.shape)
            if result.size <= _MOST_SHAPE_VALUES and result.data is not None and not self._is_bound(tensor):
                self._shape_values[tensor.index] = result.data

    def _is_bound(self, tensor: Tensor) -> bool:
        return self._bindings is not None and tensor.index in self._bindings

    def _fixed_inputs(self) -> dict[Tensor, np.ndarray]:
        fixed = {}
        for tensor in self._graph.inputs:
            # Control flow gives a subgraph's inputs the types of its arguments.
            if self._subgraph.tensor(tensor.index).type != self._types[tensor.index]:
                raise UnsupportedError(f"tensor {tensor.name!r} is no longer {tensor.dtype}, as the file has it")
            if tensor.index in self._shape_values:
                fixed[tensor] = self._shape_values[tensor.index]
            # LiteRT does not tell an empty constant from an input.
            elif 0 in (shape := self._subgraph.shape(tensor.index)) and not tensor.is_variable:
                fixed[tensor] = np.empty(shape, tensor.dtype)
        return fixed

    def _runner_for(self, fixed: dict[Tensor, np.ndarray]) -> Runner:
        self._inputs = [tensor for tensor in self._graph.inputs if tensor not in fixed]
        key = tuple((tensor.index, value.shape, value.tobytes()) for tensor, value in fixed.items())
        if key not in self._runners:
            constants = {tensor: tensor.like(shape=value.shape, data=value) for tensor, value in fixed.items()}
            graph = Graph([], self._inputs, self._graph.outputs).with_nodes(self._graph.nodes, constants)
            if self._bindings:
                indices = ([tensor.index for tensor in side] for side in (self._inputs, self._results))
                self._runners[key] = self._bindings.runner(self._engine, graph, *indices)
            else:
                self._runners[key] = Runner(self._engine, graph)
        self._runners.move_to_end(key)
        if len(self._runners) > _RUNNERS_KEPT:
            self._runners.popitem(last=False)[1].close()
        return self._runners[key]

    def invoke(self) -> None:
        # The watched bytes may be read only while the tensors have not moved.
        if self._subgraph.context.tensors != self._tensors_at or b"".join(self._watched) != self._seen:
            self._map_buffers()
        runner, inputs = self._runner, self._arrays
        assert runner is not None
        if self._states:
            # The new state lands where the old one lies, which a later step may still read.
            first = len(inputs) - len(self._states)
            inputs = [*inputs[:first], *(state.copy() for state in inputs[first:])]
        with self._engine.lock:
            if self._output_shapes is not None:
                runner.run(inputs, self._targets)
            else:
                self._store(runner.run(inputs))

    def _map_buffers(self) -> None:
        self.invoked = True
        subgraph, outputs = self._subgraph, self._results + self._states
        self._arrays = [self._view(tensor, subgraph.shape(tensor.index)) for tensor in self._inputs]
        if self._output_shapes is not None:
            assert self._runner is not None
            with self._engine.lock:
                compiled = self._runner.prepare([array.shape for array in self._arrays])
            if not isinstance(compiled, Executable) or [t.shape for t in compiled.graph.outputs] != self._output_shapes:
                raise Error("LiteRT changed the shape of a tensor without preparing its reader again")
            self._targets = [self._view(*pair) for pair in zip(outputs, self._output_shapes, strict=True)]
            # LiteRT's copy of a bound output is never written, and must not pass for a result.
            for tensor, target in zip(outputs, self._targets, strict=True):
                if self._is_bound(tensor):
                    target.fill(np.nan)
        places = (ctypes.addressof(subgraph.tensor(tensor.index)) for tensor in self._inputs + outputs)
        self._watched = [memoryview(_WATCHED.from_address(address)) for address in places]
        self._seen = b"".join(self._watched)
        self._tensors_at = subgraph.context.tensors

    def _store(self, results: Sequence[np.ndarray]) -> None:
        for tensor, result in zip(self._results + self._states, results, strict=True):
            if self._bindings is not None and self._is_bound(tensor):
                self._subgraph.resize(tensor.index, self._bindings.written[tensor.index])
                self._view(tensor, self._subgraph.shape(tensor.index)).fill(np.nan)
                continue
            if not tensor.is_variable:
                self._subgraph.resize(tensor.index, result.shape)
            self._view(tensor, result.shape)[...] = result

    def _view(self, tensor: Tensor, shape: Shape) -> np.ndarray:
        raw, nbytes = self._subgraph.tensor(tensor.index), math.prod(shape) * tensor.dtype.itemsize
        if not nbytes:
            return np.empty(shape, tensor.dtype)
        if not raw.data or raw.bytes < nbytes:
            raise Error(f"LiteRT has not allocated tensor {tensor.name!r} for the shape {list(shape)}")
        return bytes_at(raw.data, nbytes).view(tensor.dtype).reshape(shape)

    def retire(self) -> None:
        """LiteRT's memory is about to go. The report and the compiled programs stay until this is collected."""
        self.retired = True
        self._graph = Graph([], [], [])
        self._arrays, self._targets, self._watched, self._tensors_at = [], [], [], 0
        for runner in list(self._runners.values()):
            runner.drop_graph()


def _close(engine: Engine, runners: OrderedDict[Hashable, Runner]) -> None:
    with engine.lock:
        if not engine.closed and not engine.context.forked:
            for runner in runners.values():
                runner.close()
