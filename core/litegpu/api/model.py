"""`litegpu.load` and the Model that it returns."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..device.arrays import DeviceArray, from_cuda
from ..device.cache import Cache
from ..device.opened import out_of_memory
from ..errors import Error, InputError, ModelError
from ..graph import Shape
from ..options import Options
from ..runtime.collecting import uncollected
from ..runtime.engine import Engine, resolve_options
from ..runtime.executable import Executable
from ..runtime.pipeline import pipelined
from ..runtime.report import Report
from ..runtime.runner import Runner
from ..runtime.stages import Staged
from ..tflite.source import ModelSource, Snapshot, Source
from .choosing import input_shapes, output_names
from .conversion import TensorSpec, arrange, check_targets, with_scalings
from .outline import Interface, ModelFile
from .placing import check_fit, check_inputs, device_targets


class _Lifetime:
    """Closes the engine once neither the model nor any of its signatures is left."""

    def __init__(self, engine: Engine) -> None:
        weakref.finalize(self, engine.close_when_safe).atexit = False


class Function:
    """One of a model's graphs, as something to call."""

    def __init__(self, runner: Runner, interface: Interface, lifetime: _Lifetime) -> None:
        self.inputs, self.outputs = interface.inputs, interface.outputs
        self._aliases, self._shapes = interface.aliases, interface.shapes
        self._runner = runner
        self._engine = runner.engine
        self._lifetime = lifetime

    def _prepare(self) -> None:
        """Compiles for the file's own shapes, so that the report is there and problems show early."""
        dynamic = any(-1 in spec.shape for spec in self.inputs)
        with self._engine.lock:
            self._engine.check_usable()
            if self._runner.latest is None:
                try:
                    self._runner.prepare(self._shapes)
                except ModelError:
                    # The file's placeholder sizes need not make a valid graph.
                    if not dynamic:
                        raise
                if not dynamic:
                    self._runner.drop_graph()

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> list[np.ndarray]:
        """Takes arrays by position or by name. The results are new arrays, or those given as `out`."""
        if out is not None and "out" in self._aliases:
            named, out = {**named, "out": out}, None
        arrays = arrange(self.inputs, self._aliases, inputs, named, False, self._through_host)
        with self._engine.lock:
            self._engine.check_usable()
            compiled = self._prepared(arrays)
            if out is None:
                return self._runner.execute(compiled, arrays)
            if isinstance(compiled, Executable):
                return self._runner.execute(compiled, arrays, check_targets(compiled.graph.outputs, out))
            # These shapes depend on the data, so they are known only at the end.
            with self._engine.variables.undone():
                results = self._runner.execute(compiled, arrays)
                targets = check_targets(results, out)
        for target, result in zip(targets, results, strict=True):
            target[...] = result
        return targets

    def on_device(self, /, *inputs: Any, out: Any = None, **named: Any) -> list[DeviceArray]:
        """Like a call, but takes DeviceArrays too and gives DeviceArrays, without waiting for them.

        An array of `out` that is also an input is updated in place.
        """
        if out is not None and "out" in self._aliases:
            named, out = {**named, "out": out}, None
        arrays = arrange(self.inputs, self._aliases, inputs, named, True, self._from_cuda)
        with self._engine.lock:
            self._engine.check_usable()
            compiled, context = self._prepared(arrays), self._engine.context
            check_inputs(self.inputs, arrays, context)
            targets = device_targets(out, len(self.outputs), context)
            return self._runner.execute_on_device(compiled, arrays, targets, partial(check_fit, targets))

    def _from_cuda(self, spec: TensorSpec, value: Any) -> Any:
        self._engine.check_usable()
        array = from_cuda(self._engine.context, value)
        return array if array and array.dtype == spec.dtype else self._through_host(spec, value)

    def _through_host(self, spec: TensorSpec, value: Any) -> Any:
        self._runner.notes.add(
            f"a CUDA tensor for input {spec.key!r} went through the host; only on_device avoids that, on NVIDIA with "
            "Vulkan, for a contiguous tensor of the input's own type that has 8 or 32 bits or is int64"
        )
        return value

    def _resize(self, shapes: Mapping[int, Shape]) -> None:
        """Fixes the shapes of some inputs, and finds those of the outputs."""
        self.inputs = tuple(replace(spec, shape=shapes.get(at, spec.shape)) for at, spec in enumerate(self.inputs))
        own, self._shapes = self._shapes, [shapes.get(at, shape) for at, shape in enumerate(self._shapes)]
        try:
            self._prepare()
        except ModelError as error:
            if self._shapes == own:
                raise
            raise InputError(f"the model cannot run on inputs of shapes {self._shapes}: {error}") from error
        compiled = self._runner.latest
        if isinstance(compiled, Executable) and not any(-1 in spec.shape for spec in self.inputs):
            shapes_now = [tensor.shape for tensor in compiled.graph.outputs]
        else:
            shapes_now = [(-1,) * len(spec.shape) for spec in self.outputs]
        self.outputs = tuple(replace(spec, shape=now) for spec, now in zip(self.outputs, shapes_now, strict=True))

    def _prepared(self, arrays: Sequence[np.ndarray | DeviceArray]) -> Executable | Staged:
        shapes = [array.shape for array in arrays]
        try:
            return self._runner.prepare(shapes)
        except ModelError as error:
            if shapes == self._shapes:
                raise
            raise InputError(f"the model cannot run on inputs of shapes {shapes}: {error}") from error

    def map(self, inputs: Iterable[Any]) -> Iterator[list[np.ndarray]]:
        """The results for each item in turn, overlapping one's transfers with another's computation.

        An item is an array, a tuple of arrays, or a mapping by name. Items are read one ahead.
        """
        for_call = (item if isinstance(item, tuple) else (item,) for item in inputs)
        calls = (arrange(self.inputs, self._aliases, args, {}, False, self._through_host) for args in for_call)
        return pipelined(self._runner, self._prepared, calls)

    @property
    def report(self) -> Report:
        """For the input shapes that were used last."""
        return self._runner.report


class Model(Function):
    """A loaded file. Calling it runs the main graph."""

    @uncollected()
    def __init__(
        self,
        source: ModelSource | Snapshot,
        options: Options,
        optimized: bool = True,
        outputs: Any = None,
        shapes: Any = None,
        half_caches: bool = False,
        soon: str | None = None,
    ) -> None:
        """`soon` is a signature that the caller is about to ask for."""
        self.options, self._outputs = options, output_names(outputs)
        self._source = Source(source)
        cache = Cache(options)
        try:
            file = ModelFile(self._source.snapshot(), self._outputs)
            outline, records = file.outline(cache)
            self.metadata = file.metadata(outline)
        except MemoryError as error:
            raise out_of_memory(error) from error
        resized = {} if shapes is None else input_shapes(shapes, outline.main.aliases, outline.main.indices)
        self._resized = {outline.main.indices[position]: shape for position, shape in resized.items()}
        engine = Engine(options, outline.needs, optimized, cache)
        engine.records |= records
        engine.half_caches = half_caches
        if (wanted := outline.signatures.get(soon or "")) and wanted.subgraph and options.gl_context is None:
            engine.soon.append((file.graph(wanted.subgraph), wanted.shapes))
        lifetime = _Lifetime(engine)
        subgraphs = {interface.subgraph for interface in (outline.main, *outline.signatures.values())}
        runners = {subgraph: Runner(engine, file.graph(subgraph)) for subgraph in subgraphs}
        super().__init__(runners[0], outline.main, lifetime)
        self._functions = {
            key: Function(runners[each.subgraph], each, lifetime) for key, each in outline.signatures.items()
        }
        for function in (self, *self._functions.values()):
            if function._runner is self._runner:
                function.inputs = with_scalings(function.inputs, self.metadata)
        try:
            for function in (self, *self._functions.values()):
                if resized and function._runner is self._runner:
                    function._resize(resized)
            self._prepare()
        except BaseException:
            engine.close()
            raise

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(self._functions)

    def signature(self, key: str) -> Function:
        """A named entry point, called like the model. It shares the model's weights and state."""
        if key not in self._functions:
            raise InputError(f"the model has no signature {key!r}; it has: {', '.join(self._functions) or 'none'}")
        self._functions[key]._prepare()
        return self._functions[key]

    def reset(self) -> None:
        """Puts all state back as it was after loading."""
        with self._engine.lock:
            self._engine.check_usable()
            self._engine.variables.reset()

    def get_serialized_binary_cache(self) -> bytes:
        return self._engine.serialized_binary_cache()

    def close(self) -> None:
        """Frees the model and its signatures, once a call that is under way has ended."""
        runners = [function._runner for function in (self, *self._functions.values())]
        self._engine.close_after([*(runner.forget for runner in runners), self._source.forget])

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # The file's bytes travel, since its path may mean nothing where the model lands.
        with self._engine.lock:
            if self._engine.closed:
                raise Error("a closed model cannot be pickled; load it again")
            return _reopen, (self._source.read(), replace(self.options, gl_context=None), self._outputs, self._resized)


class _Unopened(Model):
    """Raises, at any use, what kept a pickled model from opening. An error in unpickling would hang a Pool."""

    def __init__(self, options: Options, error: Error) -> None:
        self.options = options
        self._kind, self._message = type(error), f"the pickled model could not be opened in this process: {error}"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else self._kind(self._message)

    def close(self) -> None:
        """It holds nothing."""


def _reopen(data: bytes, options: Options, outputs: Any = None, shapes: Any = None) -> Model:
    try:
        return Model(data, options, outputs=outputs, shapes=shapes)
    except Error as error:
        return _Unopened(options, error)


# Pickles of format 1 look for `_reopen` in a module of this name.
_reopen.__module__ = "litegpu.runtime.model"
sys.modules[_reopen.__module__] = sys.modules[__name__]


def load(
    model: ModelSource,
    options: Options | None = None,
    *,
    outputs: Sequence[str | int] | None = None,
    shapes: Mapping[Any, Sequence[int]] | None = None,
    **fields: Any,
) -> Model:
    """Loads a .tflite file, given by path or as bytes. Other keywords set fields of `Options`.

    `outputs` names the tensors of the main graph to compute and return. `shapes` gives its inputs other shapes.
    """
    return Model(model, resolve_options(options, fields), outputs=outputs, shapes=shapes)
