"""A stand-in for LiteRT's `Interpreter` that needs no LiteRT."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import CUSTOM, Tensor
from ..options import Options
from ..runtime.engine import Engine, memory_needed, resolve_options
from ..runtime.gl_binding import GlBindings, check_port
from ..runtime.report import Report
from ..tflite.flatbuffer import decode
from ..tflite.source import Source
from .interpreter_details import tensor_details
from .interpreter_errors import InputTypeError, StateError, loading, running
from .interpreter_graph import Subgraph, as_index, numbered
from .interpreter_recall import History

Details = dict[str, Any]

_RESOLVERS = ("AUTO", "BUILTIN", "BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")


class Interpreter:
    """Takes the arguments of `ai_edge_litert.interpreter.Interpreter`, and has its methods.

    Arguments that only steer LiteRT's CPU kernels and delegates are accepted and have no effect.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = None,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        options: Options | None = None,
    ) -> None:
        _check_hints(experimental_delegates, num_threads, experimental_op_resolver_type)
        self.options = resolve_options(options, {})
        self.experimental_compress_quantization_zero_points = bool(experimental_compress_quantization_zero_points)
        with loading:
            file = source_of(model_path, model_content).snapshot()
            definition = file.parse()
            self._engine = Engine(self.options, memory_needed(definition.subgraphs))
        weakref.finalize(self, self._engine.close_when_safe).atexit = False

        self._records = [graph["tensors"] for graph in decode(file.data)["subgraphs"]]
        self._signatures = definition.signatures
        # Tensor indices alone name tensors of the main graph, so only that has buffers bound.
        self._bindings = GlBindings(self.options)
        bindings = [self._bindings, *(GlBindings(self.options) for _ in definition.subgraphs[1:])]
        self._history = History()
        self._subgraphs = [
            Subgraph(self._engine, graph, bound, self._history, bool(experimental_preserve_all_tensors))
            for graph, bound in zip(definition.subgraphs, bindings, strict=True)
        ]
        self._main = self._latest = self._subgraphs[0]

    def allocate_tensors(self) -> None:
        """Compiles for the current shapes. After a resize, it also resets the variable tensors."""
        with self._locked():
            self._require_no_views()
            self._main.allocate()
            self._latest = self._main

    def invoke(self) -> None:
        with self._locked():
            self._require_no_views()
            self._main.invoke()
            self._latest = self._main

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        """With `strict`, only axes that the file leaves open may change. Call `allocate_tensors` next."""
        with self._locked():
            self._require_no_views()
            self._main.resize(input_index, tensor_size, strict)

    def reset_all_variables(self) -> None:
        """As in LiteRT, this resets the main graph's variable tensors, and leaves resource variables alone."""
        with self._locked():
            self._main.reset_variables()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copies `value`, which must have the tensor's very shape and type."""
        with self._locked():
            self._main.set(self._main.tensor(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy. An intermediate tensor is worked out when it is first read, and kept by each call after that."""
        subgraph = numbered(self._subgraphs, subgraph_index, "subgraph")
        with self._locked():
            return subgraph.get(subgraph.tensor(tensor_index)).copy()[()]

    def tensor(self, tensor_index: int) -> Callable[[], Any]:
        """A function that gives a view of the tensor's memory. Drop each view before the next `invoke`."""

        def view() -> Any:
            with self._locked():
                return self._main.lend(self._main.tensor(tensor_index))[()]

        return view

    def get_input_details(self) -> list[Details]:
        return [self._details(self._main, tensor) for tensor in self._main.graph.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._details(self._main, tensor) for tensor in self._main.graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        tensors = numbered(self._subgraphs, subgraph_index, "subgraph").graph.tensors
        return [self._get_tensor_details(tensor.index, subgraph_index) for tensor in tensors]

    # LiteRT marks these four as private, but programs call them.

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        subgraph = numbered(self._subgraphs, subgraph_index, "subgraph")
        with self._engine.lock:
            subgraph.infer_inner_shapes()
        return self._details(subgraph, subgraph.tensor(tensor_index))

    def _get_op_details(self, op_index: int) -> Details:
        node = numbered(self._main.graph.nodes, op_index, "node")
        return {
            "index": int(op_index),
            "op_name": node.op.removeprefix(CUSTOM),
            "inputs": np.array([-1 if tensor is None else tensor.index for tensor in node.inputs], np.int32),
            "outputs": np.array([tensor.index for tensor in node.outputs], np.int32),
            "operand_types": [self._details(self._main, tensor)["dtype"] for tensor in node.present_inputs],
            "result_types": [self._details(self._main, tensor)["dtype"] for tensor in node.outputs],
        }

    def _get_ops_details(self) -> list[Details]:
        return [self._get_op_details(index) for index in range(len(self._main.graph.nodes))]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        def indices(tensors: Mapping[str, Tensor]) -> dict[str, int]:
            return {name: tensors[name].index for name in sorted(tensors)}

        return {
            key: {"inputs": indices(signature.inputs), "outputs": indices(signature.outputs)}
            for key, signature in self._signatures.items()
        }

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has just one signature."""
        known = ", ".join(map(repr, self._signatures)) or "none"
        if signature_key is None:
            if len(self._signatures) != 1:
                raise InputError(f"signature_key may be None only if the model has one signature; it has: {known}")
            (signature_key,) = self._signatures
        if signature_key not in self._signatures:
            raise InputError(f"Invalid signature_key provided: {signature_key!r}; the model has: {known}")
        signature = self._signatures[signature_key]
        subgraph = next(each for each in self._subgraphs if each.graph is signature.graph)
        return SignatureRunner(self, subgraph, signature.inputs, signature.outputs)

    def bind_gl_buffer(self, buffer: Any, tensor_index: int, dtype: Any = "float32", layout: str = "BHWC") -> None:
        """Keeps an input or output in a GL buffer of `options.gl_context`. Call it before `allocate_tensors`."""
        check_port(as_index(tensor_index), self._main.graph)
        with self._locked():
            self._bindings.bind(buffer, tensor_index, dtype, layout)

    @property
    def report(self) -> Report:
        """For the graph that was allocated or run last; without operators until one has been."""
        runner = self._latest.runner
        return Report(self._engine.device) if runner is None else runner.report

    def get_serialized_binary_cache(self) -> bytes:
        with running:
            return self._engine.serialized_binary_cache()

    def close(self) -> None:
        """Frees the model, once a call that is under way has ended."""
        self._engine.close_after([subgraph.close for subgraph in self._subgraphs])

    def __enter__(self) -> Interpreter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _state_has_moved(self) -> bool:
        return self._history.calls > 0 and any(subgraph.has_state for subgraph in self._subgraphs)

    def _locked(self) -> threading.RLock:
        with running:
            self._engine.check_usable()
        return self._engine.lock

    def _require_no_views(self) -> None:
        if self._main.loans:
            raise StateError(
                "There is at least 1 reference to internal data in the interpreter: an array from tensor()() "
                "is still held. Keep only the function that tensor() returns, or use get_tensor"
            )

    def _details(self, subgraph: Subgraph, tensor: Tensor) -> Details:
        record = self._records[self._subgraphs.index(subgraph)][tensor.index]
        shape = subgraph.shape(tensor)
        return tensor_details(
            subgraph.graph.tensors, tensor.index, record, shape, self.experimental_compress_quantization_zero_points
        )


class SignatureRunner:
    """Calls one of the model's entry points with arrays by name, resizing its inputs to fit them."""

    def __init__(
        self, interpreter: Interpreter, subgraph: Subgraph, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        self._interpreter = interpreter
        self._subgraph = subgraph
        self._inputs, self._outputs = dict(sorted(inputs.items())), dict(sorted(outputs.items()))

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        if inputs.keys() != self._inputs.keys():
            raise InputError(f"the signature takes the inputs {list(self._inputs)}, but got {sorted(inputs)}")
        subgraph = self._subgraph
        with self._interpreter._locked():
            for name, value in inputs.items():
                if not hasattr(value, "shape"):
                    raise InputError(f"input {name!r} must be an array, not {type(value).__name__}")
                subgraph.resize(self._inputs[name].index, value.shape)
            subgraph.allocate()
            for name, value in inputs.items():
                subgraph.set(self._inputs[name], value)
            subgraph.invoke()
            self._interpreter._latest = subgraph
            return {name: subgraph.get(tensor).copy()[()] for name, tensor in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._interpreter._details(self._subgraph, tensor) for name, tensor in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._interpreter._details(self._subgraph, tensor) for name, tensor in self._outputs.items()}


def source_of(model_path: Any, model_content: Any) -> Source:
    if bool(model_path) == bool(model_content):
        raise InputError("give either `model_path` or `model_content`, and not both")
    if model_content and not isinstance(model_content, bytes | bytearray | memoryview):
        raise InputTypeError(f"model_content must be bytes, not {type(model_content).__name__}")
    if model_path and not isinstance(model_path, str | bytes | os.PathLike):
        raise InputTypeError(f"model_path must be a path, not {type(model_path).__name__}")
    return Source(model_content or os.fsdecode(model_path))


def _check_hints(delegates: Sequence[Any] | None, num_threads: Any, resolver: Any) -> None:
    if resolver is not None and getattr(resolver, "name", None) not in _RESOLVERS:
        raise InputError(f"Unrecognized op resolver type {resolver!r}; use a member of LiteRT's OpResolverType")
    if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
        raise InputError(f"num_threads must be an int of 1 or more, not {num_threads!r}")
    if delegates:
        warnings.warn(
            "litegpu.Interpreter runs the whole model itself and ignores experimental_delegates; "
            "choose the device and precision with options=litegpu.Options(...)",
            stacklevel=3,
        )
