"""The CPU implementations that a device is compared with."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from ..passes import lower
from ..runtime.steps import run_graph
from ..tflite import read_model

Arrays = list[np.ndarray]


# What LiteRT raises for a model or an input that it cannot run.
LITERT_REFUSALS = (RuntimeError, ValueError)


def has_litert() -> bool:
    try:
        import ai_edge_litert.interpreter  # noqa: F401
    except ImportError:
        return False
    return True


class LiteRT:
    def __init__(self, data: bytes, xnnpack: bool = True, threads: int = 1) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._interpreter = Interpreter(
                model_content=data, experimental_op_resolver_type=resolver, num_threads=threads
            )
        self._inputs = [detail["index"] for detail in self._interpreter.get_input_details()]
        self._outputs = self._interpreter.get_output_details()
        self._shapes: list[tuple[int, ...]] | None = None

    def __call__(self, inputs: Sequence[np.ndarray]) -> Arrays:
        interpreter, shapes = self._interpreter, [array.shape for array in inputs]
        if shapes != self._shapes:
            for detail, shape in zip(interpreter.get_input_details(), shapes, strict=True):
                if tuple(detail["shape"]) != shape:
                    interpreter.resize_tensor_input(detail["index"], shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for index, array in zip(self._inputs, inputs, strict=True):
            if array.size:
                interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [self._output(position) for position in range(len(self._outputs))]

    def _output(self, position: int) -> np.ndarray:
        try:
            return np.asarray(self._interpreter.get_tensor(self._outputs[position]["index"]))
        except ValueError:
            # It refuses to hand out a tensor without elements.
            detail = self._interpreter.get_output_details()[position]
            if 0 not in detail["shape"]:
                raise
            return np.empty(detail["shape"], detail["dtype"])


class NumPy:
    def __init__(self, data: bytes) -> None:
        self._graph = lower(read_model(data).subgraphs[0])
        self._variables: dict[str, np.ndarray] = {}

    def __call__(self, inputs: Sequence[np.ndarray]) -> Arrays:
        return run_graph(self._graph, inputs, self._variables)


def cpu_results(data: bytes, calls: Sequence[Arrays], use_litert: bool = True) -> dict[str, list[Arrays]]:
    """The outputs of consecutive calls on each CPU path that can run them, by its name. The first is the judge."""
    found = {}
    if use_litert and has_litert():
        for name, xnnpack in (("LiteRT", True), ("LiteRT without XNNPACK", False)):
            try:
                path = LiteRT(data, xnnpack)
                found[name] = [path(inputs) for inputs in calls]
            except LITERT_REFUSALS:
                # Some operators exist only with XNNPACK, some shapes work only without, and some only in litegpu.
                continue
    if not found:
        fallback = NumPy(data)
        found["NumPy"] = [fallback(inputs) for inputs in calls]
    return found
