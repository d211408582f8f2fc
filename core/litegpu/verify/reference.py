"""The CPU implementations that a device is compared with."""

from __future__ import annotations

import importlib
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph import Graph, ModelDef, Node
from ..passes import lower
from ..runtime.steps import run_graph
from ..tflite import write_model
from .twin import dequantized_twin, quantized_weights, rounds_activations

Arrays = list[np.ndarray]

# What LiteRT raises for a model or an input that it cannot run, or when it cannot load.
LITERT_REFUSALS = (RuntimeError, ValueError, ImportError, OSError)
# Whether each uses XNNPACK.
LITERT_PATHS = {"LiteRT": True, "LiteRT without XNNPACK": False}
# What a FlatBuffer holds, with room for the graph.
_MOST_TWIN_BYTES = 2**31 - 2**27
_CHILD = f"""
import pickle, sys
from {__name__} import LiteRT
data, calls = pickle.load(sys.stdin.buffer)
pickle.dump(list(map(LiteRT(data, reference=True), calls)), sys.stdout.buffer)
"""


def _litert() -> Any:
    """The real module, also after `litegpu.install`; None if there is none."""
    try:
        module = importlib.import_module("ai_edge_litert.interpreter")
        return getattr(module, "litegpu_original", module)
    except ModuleNotFoundError:
        return None


def has_litert() -> bool:
    """Whether it is installed, though it may not load."""
    try:
        return _litert() is not None
    except LITERT_REFUSALS:
        return True


class LiteRT:
    """A model that keeps its state between calls and follows the shapes of its inputs.

    Without XNNPACK it runs LiteRT's own kernels, or with `reference` the plain ones that define them.
    MediaPipe's custom operators need XNNPACK.
    """

    def __init__(
        self,
        data: bytes,
        xnnpack: bool = False,
        threads: int = 1,
        delegates: Sequence[Any] = (),
        reference: bool = False,
    ) -> None:
        litert = _litert()
        kernels = "BUILTIN_REF" if reference else "AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        resolver = litert.OpResolverType[kernels]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="ai_edge_litert")
            self.interpreter = litert.Interpreter(
                model_content=bytes(data),
                experimental_delegates=list(delegates),
                experimental_op_resolver_type=resolver,
                num_threads=threads,
            )
        self._inputs = [detail["index"] for detail in self.interpreter.get_input_details()]
        self._outputs = [detail["index"] for detail in self.interpreter.get_output_details()]
        self._shapes: list[tuple[int, ...]] | None = None

    def __call__(self, inputs: Sequence[Any]) -> Arrays:
        interpreter, arrays = self.interpreter, [np.asarray(each) for each in inputs]
        shapes = [array.shape for array in arrays]
        if shapes != self._shapes:
            self._shapes = None
            for detail, shape in zip(interpreter.get_input_details(), shapes, strict=True):
                if tuple(detail["shape"]) != shape:
                    interpreter.resize_tensor_input(detail["index"], shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        # It refuses to take or to hand out a tensor without elements.
        for index, array in zip(self._inputs, arrays, strict=True):
            if array.size:
                interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [self._output(position) for position in range(len(self._outputs))]

    def _output(self, position: int) -> np.ndarray:
        try:
            return np.asarray(self.interpreter.get_tensor(self._outputs[position]))
        except ValueError:
            detail = self.interpreter.get_output_details()[position]
            if 0 not in detail["shape"]:
                raise
            return np.empty(detail["shape"], detail["dtype"])


class NumPy:
    def __init__(self, graph: Graph) -> None:
        self._graph = lower(graph)
        self._variables: dict[str, np.ndarray] = {}

    def __call__(self, inputs: Sequence[np.ndarray]) -> Arrays:
        return run_graph(self._graph, inputs, self._variables)


@dataclass(frozen=True)
class CpuResults:
    # By the name of each CPU path that ran, the outputs of each call. The first path is the judge.
    paths: dict[str, list[Arrays]]
    # Whether LiteRT ran the dequantised twin.
    on_twin: bool = False
    # Why LiteRT was wanted, but is not among the paths.
    without_litert: str = ""
    # For a quantised model, the outputs that define its bits, if they could be had.
    defining: list[Arrays] | None = None


def _may_abort(node: Node) -> bool:
    """The reference softmax of bytes ends the process once a row's exponentials add up to 512."""
    source = node.input(0) if node.op == "SOFTMAX" else None
    return (
        source is not None
        and source.dtype.itemsize == 1
        and bool(source.shape_signature or source.shape[-1:] >= (512,))
    )


def _by_reference_kernels(graph: Graph, data: bytes, calls: Sequence[Arrays]) -> list[Arrays] | None:
    if any(map(_may_abort, graph.walk())):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        job = pickle.dumps((bytes(data), list(calls)))
        child = subprocess.run(
            [sys.executable, "-c", _CHILD], input=job, env=environment, capture_output=True, check=False
        )
        return None if child.returncode else pickle.loads(child.stdout)
    try:
        return list(map(LiteRT(data, reference=True), calls))
    except LITERT_REFUSALS:
        return None


def cpu_results(
    graph: Graph, calls: Sequence[Arrays], use_litert: bool = True, data: bytes | None = None
) -> CpuResults:
    """Runs consecutive calls. `data` is the file whose main graph this is, which LiteRT should read for itself."""
    weights = {tensor for node in graph.walk() for tensor in quantized_weights(node)}
    paths, problem = {}, ""
    if use_litert and not has_litert():
        problem = "LiteRT (ai-edge-litert) is not installed"
    elif use_litert and 4 * sum(tensor.size for tensor in weights) > _MOST_TWIN_BYTES:
        problem = "the dequantised weights are too large for a file that LiteRT could read"
    elif use_litert:
        if weights or data is None:
            data = write_model(ModelDef([dequantized_twin(graph)]))
        for name, xnnpack in LITERT_PATHS.items():
            try:
                paths[name] = list(map(LiteRT(data, xnnpack), calls))
            except LITERT_REFUSALS as error:
                # Some operators exist only with XNNPACK, some shapes work only without, and some only in litegpu.
                problem = f"LiteRT is installed, but cannot run this: {str(error).strip()}"
    is_quantized = any(map(rounds_activations, graph.walk()))
    if paths:
        defining = _by_reference_kernels(graph, data, calls) if is_quantized and data else None
        return CpuResults(paths, bool(weights), defining=defining)
    results = list(map(NumPy(graph), calls))
    return CpuResults({"NumPy": results}, without_litert=problem, defining=results if is_quantized else None)
