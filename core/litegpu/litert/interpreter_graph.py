"""One subgraph as LiteRT's interpreter shows it: numbered tensors to resize, allocate, fill and read."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..errors import Error, InputError, ModelError
from ..graph import Graph, Shape, Tensor
from ..ops.operands import as_bytes
from ..passes import DynamicShape, lower, specialize
from ..passes.inference import check_tensor_size
from ..runtime.engine import Engine
from ..runtime.executable import Executable
from ..runtime.gl_binding import GlBindings
from ..runtime.runner import Runner
from .interpreter_errors import InputRuntimeError, InputTypeError, StateError, running
from .interpreter_recall import History, LastCall, has_state
from .interpreter_state import VariableTensors

T = TypeVar("T")


class _Loan:
    """The base of a view that the caller holds, and so alive for as long as any part of that view."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


def as_index(value: Any, what: str = "a tensor index") -> int:
    if not hasattr(value, "__index__") or np.ndim(value):
        raise InputTypeError(f"{what} must be an int, not {type(value).__name__}")
    return int(value)


def numbered(items: Sequence[T], index: Any, what: str) -> T:
    if not 0 <= (number := as_index(index, f"a {what} index")) < len(items):
        raise InputError(f"Invalid {what} index {number}: there are {len(items)}")
    return items[number]


class Subgraph:
    """Inputs and outputs lie on the host, where callers may read and write them in place."""

    def __init__(
        self, engine: Engine, graph: Graph, bindings: GlBindings, history: History, preserve_all: bool
    ) -> None:
        self.graph = graph
        self.runner: Runner | None = None
        self.loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self._engine = engine
        self._bindings = bindings
        self._history = history
        self._last_call = LastCall(engine, graph, history)
        # The intermediate tensors that each call brings to the host, and whether `runner` lacks some of them.
        self._kept = dict.fromkeys(self._intermediates if preserve_all else ())
        self._outdated = False
        self._shapes = [tensor.shape for tensor in graph.tensors]
        self._values: dict[int, np.ndarray] = {}
        # Where each call leaves its results; None if their shapes depend on the data.
        self._results: list[np.ndarray] | None = None
        self.is_ready = False
        # The shapes of intermediate tensors are worked out only when someone asks.
        self._inner_shapes_due = False

    @cached_property
    def _intermediates(self) -> list[Tensor]:
        outputs = set(self.graph.outputs)
        return [t for node in self.graph.nodes for t in node.outputs if t.dtype != object and t not in outputs]

    @cached_property
    def _intermediate_indices(self) -> set[int]:
        return {tensor.index for tensor in self._intermediates}

    @property
    def _outputs(self) -> list[Tensor]:
        return [*self.graph.outputs, *self._kept]

    @cached_property
    def has_state(self) -> bool:
        return has_state(self.graph.nodes)

    @cached_property
    def _lowered(self) -> Graph:
        return self._lower_for(self._outputs)

    @cached_property
    def _fed(self) -> list[int]:
        return [tensor.index for tensor in self._lowered.inputs]

    @cached_property
    def _state(self) -> VariableTensors:
        return VariableTensors(self._engine.variables, self.graph.tensors, self._lowered)

    def _lower_for(self, outputs: list[Tensor]) -> Graph:
        graph = self.graph
        return lower(Graph(graph.nodes, graph.inputs, outputs, graph.name, graph.tensors))

    def tensor(self, index: Any) -> Tensor:
        return numbered(self.graph.tensors, index, "tensor")

    def shape(self, tensor: Tensor) -> Shape:
        return self._shapes[tensor.index]

    def is_intermediate(self, index: object) -> bool:
        return isinstance(index, int | np.integer) and int(index) in self._intermediate_indices

    def resized(self) -> dict[int, Shape]:
        """The shapes that the caller has chosen, by tensor index."""
        settable = [*self.graph.inputs, *(tensor for tensor in self.graph.tensors if tensor.is_variable)]
        return {tensor.index: self.shape(tensor) for tensor in settable if self.shape(tensor) != tensor.shape}

    def given(self) -> dict[int, np.ndarray]:
        """The inputs and variable tensors as the host holds them, by tensor index."""
        return {index: self._values[index] for index in [*self._fed, *self._state.keys]}

    def infer_inner_shapes(self) -> None:
        if not (self._inner_shapes_due and self.is_ready):
            return
        self._inner_shapes_due = False
        # Shapes that depend on the data stay as the file has them.
        with suppress(DynamicShape, Error):
            graph = self._lower_for(self._intermediates)
            shapes = [self.shape(tensor) for tensor in graph.inputs]
            results = specialize(graph, shapes, dict(self._engine.variables.shapes)).outputs
            for tensor, result in zip(self._intermediates, results, strict=False):
                self._shapes[tensor.index] = result.shape

    def resize(self, index: Any, size: Any, strict: bool = False) -> None:
        try:
            sizes = np.array(size, np.int32)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"a tensor's size must be a list of ints, not {size!r}") from error
        if sizes.ndim != 1:
            raise InputError(f"Shape should be 1D instead of {sizes.ndim}: give a list of ints")
        index, shape = as_index(index), tuple(sizes.tolist())
        with running:
            tensor = self.tensor(index)
            if strict:
                self._check_strictly(tensor, shape)
            if shape == self._shapes[index]:
                return
            if tensor.is_constant or min(shape, default=0) < 0:
                why = "it is a constant" if tensor.is_constant else "sizes cannot be negative"
                raise InputError(f"Cannot resize tensor {index} to {list(shape)}: {why}")
            check_tensor_size(tensor.like(shape=shape))
        self._shapes[index], self.is_ready = shape, False
        self._values.pop(index, None)

    def _check_strictly(self, tensor: Tensor, shape: Shape) -> None:
        allowed = tensor.shape_signature or self.shape(tensor)
        ranks_match = len(shape) == len(allowed) == len(self.shape(tensor))
        if not ranks_match or any(free not in (-1, size) for free, size in zip(allowed, shape, strict=True)):
            raise InputError(
                f"Cannot resize tensor {tensor.index} from {list(allowed)} to {list(shape)}: "
                "with strict=True only the axes marked -1 may change"
            )

    def allocate(self) -> None:
        with running:
            self._engine.check_usable()
            if self.is_ready:
                return
            if self._state.declare(self._shapes) and self.runner is not None:
                self.runner.close()
                self.runner = None
            self._compile()
        self.is_ready = self._inner_shapes_due = True
        self._bindings.freeze()
        self._last_call.forget()
        tensors = self.graph.tensors
        kept = [*self._fed, *self._state.keys]
        self._values = {i: self._values[i] if i in self._values else self._blank(tensors[i]) for i in kept}
        self._publish(self._results or [])
        self.reset_variables()

    def _compile(self) -> None:
        # Until one compilation succeeds, buffers can still be bound.
        runner = self.runner
        if runner is None or self._outdated:
            if self._outdated:
                self._lowered = self._lower_for(self._outputs)
            outputs = [tensor.index for tensor in self._outputs]
            runner = self._bindings.runner(self._engine, self._lowered, self._fed, outputs)
        compiled = self._prepare(runner)
        if self.runner is not None and self.runner is not runner:
            self.runner.close()
        self.runner, self._outdated, self._results = runner, False, None
        if isinstance(compiled, Executable):
            self._results = [np.zeros(t.shape, t.dtype) for t in compiled.graph.outputs]

    def _prepare(self, runner: Runner) -> object:
        shapes = [self._shapes[index] for index in self._fed]
        try:
            return runner.prepare(shapes)
        except ModelError as error:
            if shapes == [tensor.shape for tensor in self._lowered.inputs]:
                raise
            raise InputRuntimeError(f"the model cannot run on inputs of shapes {shapes}: {error}") from error

    def _blank(self, tensor: Tensor) -> np.ndarray:
        shape = self.shape(tensor)
        return np.full(shape, b"", object) if tensor.dtype == object else np.zeros(shape, tensor.dtype)

    def _publish(self, results: list[np.ndarray]) -> None:
        for tensor, result in zip(self._outputs, results, strict=False):
            if not tensor.is_constant and tensor.index not in self._fed and tensor.index not in self._state.keys:
                self._values[tensor.index], self._shapes[tensor.index] = result, result.shape

    def invoke(self) -> None:
        with running:
            self._engine.check_usable()
            if not self.is_ready or self.runner is None:
                raise StateError("Invoke called on model that is not ready: call allocate_tensors() first")
            if self._outdated:
                self._compile()
                self._publish(self._results or [])
            self._state.before_call(self._values)
            results = self.runner.run([self._values[index] for index in self._fed], self._results)
            self._last_call.note({index: self._values[index] for index in self._fed})
            self._state.after_call(self._values)
        if self._results is None:
            self._publish(results)
            for index, shape in self._bindings.written.items():
                self._shapes[index] = shape

    def reset_variables(self) -> None:
        if self._values:
            self._history.edited |= self._history.calls > 0
            self._state.reset(self._values)

    def get(self, tensor: Tensor, writes: bool = False) -> np.ndarray:
        """The tensor's own memory, unless it lies in a GL buffer."""
        if (data := tensor.data) is not None:
            return data
        if self.is_ready and tensor.index in self._bindings:
            with running:
                return self._bindings.read(tensor, self.shape(tensor))
        if tensor.index not in self._values:
            if self.is_ready and self.is_intermediate(tensor.index) and (self._outdated or tensor not in self._kept):
                return self._intermediate(tensor)
            raise InputError(f"Tensor data is null for {_named(tensor)}: {self._why_absent(tensor)}")
        self._touch(tensor, writes)
        return self._values[tensor.index]

    def _intermediate(self, tensor: Tensor) -> np.ndarray:
        """Its first reading, after which each call keeps it."""
        called = self._last_call.inputs is not None
        # Scripts that list the weights read every tensor before any call, and should not pay for that.
        if called or self.has_state:
            self._kept[tensor], self._outdated = None, True
        if not called:
            self.infer_inner_shapes()
            return self._blank(tensor)
        with running:
            bound = any(index in self._bindings for index in self._fed)
            value = None if bound else self._last_call.recall(tensor, self._intermediates)
        if value is None:
            lost = "an input in a GL buffer" if bound else "state that the last call has overwritten"
            raise InputError(
                f"Tensor data is null for {_named(tensor)}: it follows from {lost}. It is kept from the next invoke() "
                "on; to have it from the start, read it once before the first"
            )
        self._values[tensor.index], self._shapes[tensor.index] = value, value.shape
        return value

    def _touch(self, tensor: Tensor, writes: bool) -> None:
        if tensor.is_variable:
            self._history.edited |= writes
            with running:
                self._state.touch(tensor.index, self._values, writes)

    def lend(self, tensor: Tensor) -> np.ndarray:
        array = self.get(tensor, writes=True)
        if tensor.index in self._bindings:
            raise InputError(f"{_named(tensor)} lies in a GL buffer, so there is no view of it; use get_tensor")
        if array.dtype == object:
            return array.copy()
        if tensor.index in self._values:
            self._last_call.before_writing(self._values, tensor.index, in_place=True)
        self.loans.add(loan := _Loan(array))
        return np.asarray(loan)

    def set(self, tensor: Tensor, value: Any) -> None:
        problem = f"Cannot set {_named(tensor)}"
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{problem}: the value is no array in host memory ({error})") from error
        if tensor.dtype == object and array.dtype.kind in "OSU":
            if not all(isinstance(item, str | bytes) for item in array.flat):
                raise InputError(f"{problem}: it takes only str and bytes")
            array = as_bytes(array.astype(object))
        if array.dtype != tensor.dtype and array.dtype.newbyteorder() != tensor.dtype:
            raise InputError(
                f"{problem}: Got value of type {array.dtype.name.upper()} but expected type "
                f"{tensor.dtype.name.upper()}; convert it with astype('{tensor.dtype}') if that is what you mean"
            )
        if array.shape != self.shape(tensor):
            raise InputError(
                f"{problem}: Dimension mismatch. Got {list(array.shape)} but expected {list(self.shape(tensor))}; "
                "reshape the value, or call resize_tensor_input"
            )
        if tensor.index in self._values:
            self._touch(tensor, writes=True)
            self._last_call.before_writing(self._values, tensor.index, bool(self.loans) or tensor.is_variable)
            self._values[tensor.index][...] = array
        elif array.size:
            raise InputError(f"{problem}: Tensor is unallocated: {self._why_absent(tensor)}")

    def _why_absent(self, tensor: Tensor) -> str:
        if tensor.is_constant:
            return "it is a constant"
        if not self.is_ready:
            return "call allocate_tensors() first"
        if tensor in self._outputs:
            return "its shape depends on the data, so call invoke() first"
        return "it is an intermediate result" if self.is_intermediate(tensor.index) else "it never holds values"

    def close(self) -> None:
        self._values, self._results, self.is_ready = {}, None, False
        self._last_call.forget()
        if self.runner is not None:
            self.runner.forget()


def _named(tensor: Tensor) -> str:
    return f"tensor {tensor.index} ({tensor.name!r})"
