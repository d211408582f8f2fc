"""Inputs and outputs that lie in the caller's GL buffers."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..backend.discovery import devices_of, plugins
from ..backend.interfaces import Buffer, BufferView, Device
from ..compiler.ports import Port, as_bhwc, stored_count
from ..device.opened import Context, open_context
from ..errors import DeviceError, InputError
from ..graph import Graph, Shape, Tensor
from ..kernels.toolkit.registry import Unsupported
from ..kernels.toolkit.template import ceil_div
from ..options import Options
from ..passes import DynamicShape, specialize
from .engine import Engine
from .executable import Arrays, Executable
from .report import Report
from .runner import Runner
from .stages import Staged

_LAYOUTS = ("BHWC", "DHWC4")
_NOTHING = np.empty(0, np.float32)


@dataclass(frozen=True)
class _Binding:
    index: int
    name: int
    dtype: np.dtype
    layout: str
    # What the caller gave, kept so that moderngl does not collect it.
    owner: Any = field(compare=False)

    @property
    def sliced(self) -> bool:
        return self.layout == "DHWC4"

    def nbytes(self, shape: Shape) -> int:
        return stored_count(shape, self.sliced) * self.dtype.itemsize

    def open(self, device: Device, shape: Shape) -> Buffer:
        """The buffer as it is now, if it can hold a tensor of `shape`."""
        if self.sliced and len(shape) > 4:
            raise InputError(f"tensor {self.index} has {len(shape)} axes, and DHWC4 holds at most 4; bind it as BHWC")
        buffer = device.import_gl_buffer(self.name)
        if buffer.size < self.nbytes(shape):
            raise InputError(
                f"GL buffer {self.name} is too small: it has {buffer.size} bytes, and tensor {self.index} "
                f"of shape {list(shape)} needs {self.nbytes(shape)} as {self.dtype} {self.layout}"
            )
        return buffer

    def read(self, device: Device, tensor: Tensor, shape: Shape) -> np.ndarray:
        values = np.empty(stored_count(shape, self.sliced), self.dtype)
        self.open(device, shape).read(0, values)
        if self.sliced and values.size:
            batch, height, width, channels = as_bhwc(shape)
            values = values.reshape(-1, height, width, batch, 4).transpose(3, 1, 2, 0, 4)
            values = values.reshape(batch, height, width, -1)[..., :channels]
        return _converted(values, tensor.dtype).reshape(shape)

    def write(self, device: Device, values: np.ndarray) -> None:
        buffer = self.open(device, values.shape)
        if self.sliced and values.size:
            batch, height, width, channels = shape = as_bhwc(values.shape)
            values = np.pad(values.reshape(shape), [(0, 0)] * 3 + [(0, -channels % 4)])
            values = values.reshape(batch, height, width, -1, 4).transpose(3, 1, 2, 0, 4)
        buffer.write(0, _converted(values, self.dtype))


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, dtype)


def _whole_number(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise InputError(f"{what}, not {type(value).__name__}")
    return operator.index(value)


def _float_type(dtype: Any) -> np.dtype:
    for known in (np.dtype(np.float16), np.dtype(np.float32)):
        if dtype is known.type or (isinstance(dtype, str | np.dtype) and dtype in (known.name, known.str[1:])):
            return known
    raise InputError(f"a GL buffer's dtype must be 'float16' or 'float32', not {dtype!r}")


def _context_inside(gl_context: Any) -> Context:
    """A device that can reach the caller's buffers, whichever one runs the model."""
    problems = []
    for plugin in plugins().values():
        listers = plugin.hooks.litegpu_adapters.get_hookimpls() if plugin.hooks else []
        if any("gl_context" in lister.argnames for lister in listers):
            for entry in devices_of(plugin, gl_context):
                if entry.info.shares_gl_buffers:
                    return open_context(entry)
            problems.append(f"{plugin.name}: {plugin.problem}")
    why = "; ".join(problems) or "the gl plugin is missing or disabled, as `litegpu devices` shows"
    raise DeviceError(f"GL buffers in gl_context cannot be reached: {why}")


class GlBindings:
    """The buffers bound to the main graph's tensors, by tensor index. It is true once there are any."""

    def __init__(self, options: Options) -> None:
        self._gl_context = options.gl_context
        self._bindings: dict[int, _Binding] = {}
        self._context: Context | None = None
        self._frozen = False
        # The shape of what was last copied into each output's buffer.
        self.written: dict[int, Shape] = {}

    def __bool__(self) -> bool:
        return bool(self._bindings)

    def __contains__(self, tensor_index: object) -> bool:
        return tensor_index in self._bindings

    def bind(self, buffer: Any, tensor_index: int, dtype: Any = "float32", layout: str = "BHWC") -> None:
        if self._frozen:
            raise InputError(
                "bind_gl_buffer was called too late: call it before the delegate is given to LiteRT's interpreter, "
                "or before litegpu.Interpreter's first allocate_tensors"
            )
        if self._gl_context is None:
            raise InputError("bind_gl_buffer needs the buffer's context; pass it as litegpu.Options(gl_context=...)")
        index = _whole_number(tensor_index, "tensor_index must be an int")
        if not isinstance(layout, str) or layout not in _LAYOUTS:
            raise InputError(f"a GL buffer's layout must be 'BHWC' or 'DHWC4', not {layout!r}")
        binding = _Binding(index, self._name_of(buffer), _float_type(dtype), layout, buffer)
        self._context = self._context or _context_inside(self._gl_context)
        try:
            self._context.device.import_gl_buffer(binding.name)
        except DeviceError as error:
            raise InputError(f"cannot bind tensor {index}: {error}") from error
        self._bindings[index] = binding

    def _name_of(self, buffer: Any) -> int:
        if not (hasattr(buffer, "glo") and hasattr(buffer, "bind_to_storage_buffer")):
            return _whole_number(buffer, "buffer must be a moderngl.Buffer or a GL buffer's name")
        # Its name may since have been given to another buffer.
        if type(buffer.mglo).__name__ == "InvalidObject":
            raise InputError("the buffer has been released")
        if buffer.ctx is not self._gl_context:
            raise InputError("the buffer belongs to another context than gl_context; if they share it, pass buffer.glo")
        return int(buffer.glo)

    def freeze(self) -> None:
        self._frozen = True

    def check(self, graph: Graph) -> None:
        for index in sorted(self._bindings):
            check_port(index, graph)

    def runner(
        self, engine: Engine, lowered: Graph, input_indices: Sequence[int], output_indices: Sequence[int]
    ) -> Runner:
        """The indices are those of `lowered`'s inputs and outputs."""
        inputs, outputs = self._among(input_indices), self._among(output_indices)
        if not inputs and not outputs:
            return Runner(engine, lowered)
        writers: dict[int, int] = {}
        for binding in outputs.values():
            if (other := writers.setdefault(binding.name, binding.index)) != binding.index:
                raise InputError(f"outputs {other} and {binding.index} share GL buffer {binding.name}; give each one")
        assert self._context is not None
        return _BoundRunner(engine, lowered, self._context, inputs, outputs, self.written)

    def read(self, tensor: Tensor, shape: Shape) -> np.ndarray:
        """A host copy of what the tensor's buffer holds."""
        assert self._context is not None
        return self._bindings[tensor.index].read(self._context.device, tensor, shape)

    def _among(self, indices: Sequence[int]) -> dict[int, _Binding]:
        return {position: self._bindings[index] for position, index in enumerate(indices) if index in self._bindings}


def check_port(index: int, graph: Graph) -> None:
    types = {tensor.index: tensor.dtype for tensor in graph.inputs + graph.outputs}
    if types.get(index) not in (np.float32, np.float16):
        what = f"{types[index]} and not float" if index in types else f"no input or output; those are {sorted(types)}"
        raise InputError(f"a GL buffer cannot be bound to tensor {index}, which is {what}")


class _BoundRunner(Runner):
    """Of a bound input only the shape counts. A bound output stays in its buffer, and an empty array stands for it."""

    def __init__(
        self,
        engine: Engine,
        lowered: Graph,
        gl: Context,
        inputs: Mapping[int, _Binding],
        outputs: Mapping[int, _Binding],
        written: dict[int, Shape],
    ) -> None:
        super().__init__(engine, lowered)
        self._gl, self._written = gl, written
        self._input_tensors = lowered.inputs
        self._inputs, self._outputs = inputs, outputs
        # For each set of shapes, the bindings that go through the host, and why.
        self._copied_at: dict[tuple[Shape, ...], dict[_Binding, str]] = {}
        self._copied: dict[_Binding, str] = {}

    def prepare(self, shapes: Sequence[Shape]) -> Executable | Staged:
        compiled = super().prepare(shapes)
        self._copied = self._copied_at[tuple(shapes)]
        return compiled

    def _compile(self, shapes: Sequence[Shape]) -> Executable | Staged:
        engine, bindings = self.engine, [*self._inputs.values(), *self._outputs.values()]
        for position, binding in self._inputs.items():
            binding.open(self._gl.device, shapes[position])
        try:
            graph = specialize(self._keyed.make(), shapes, dict(engine.variables.shapes))
            external, copied = self._share(graph)
            compiled: Executable | Staged = engine.compile(self._keyed, shapes, external)
        except DynamicShape:
            compiled, copied = super()._compile(shapes), dict.fromkeys(bindings, "shapes depend on the data")
        except Unsupported as refusal:
            compiled, copied = super()._compile(shapes), dict.fromkeys(bindings, str(refusal))
        self._copied_at[tuple(shapes)] = copied
        return compiled

    def _share(self, graph: Graph) -> tuple[dict[Port, BufferView], dict[_Binding, str]]:
        external, copied = {}, {}
        for is_output, tensors, bindings in ((False, graph.inputs, self._inputs), (True, graph.outputs, self._outputs)):
            for position, binding in bindings.items():
                shape = tensors[position].shape
                buffer, needed = binding.open(self._gl.device, shape), binding.nbytes(shape)
                if why := self._why_copied(binding, needed, buffer):
                    copied[binding] = why
                else:
                    nbytes = min(ceil_div(needed, 16) * 16, buffer.size // 4 * 4)
                    port = Port(is_output, position, binding.dtype == np.float16, binding.sliced, nbytes)
                    external[port] = buffer.view(0, nbytes)
        return external, copied

    def _why_copied(self, binding: _Binding, needed: int, buffer: Buffer) -> str:
        context = self.engine.context
        if context is not self._gl:
            return f"{context.entry.id if context.listed else 'the CPU'} cannot share GL buffers"
        if not 0 < needed <= context.info.max_buffer_bytes:
            return f"a shader cannot bind {needed} bytes"
        if buffer.size < ceil_div(needed, 4) * 4:
            return "shaders reach only whole words, so make the buffer's size a multiple of 4"
        if binding in self._inputs.values() and any(binding.name == each.name for each in self._outputs.values()):
            return "the buffer is bound to both an input and an output"
        return ""

    def execute(self, compiled: Executable | Staged, inputs: Sequence[np.ndarray], out: Arrays | None = None) -> Arrays:
        inputs = list(inputs)
        for position, binding in self._inputs.items():
            if binding in self._copied:
                inputs[position] = binding.read(self._gl.device, self._input_tensors[position], inputs[position].shape)
        if out is not None and isinstance(compiled, Executable):
            out = list(out)
            for position, binding in self._outputs.items():
                tensor = compiled.graph.outputs[position]
                out[position] = np.empty(tensor.shape, tensor.dtype) if binding in self._copied else _NOTHING
        results = super().execute(compiled, inputs, out)
        for position, binding in self._outputs.items():
            if binding in self._copied:
                binding.write(self._gl.device, results[position])
                self._written[binding.index] = results[position].shape
            results[position] = _NOTHING
        return results

    @property
    def report(self) -> Report:
        report = super().report
        notes = [
            f"tensor {binding.index} is copied between GL buffer {binding.name} and the model through the host: {why}"
            for binding, why in self._copied.items()
        ]
        return replace(report, notes=list(dict.fromkeys([*report.notes, *notes])))
