"""Custom operators that users implement in Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import CUSTOM, Node, Shape
from .registry import OPS, OpDef


def register_op(
    name: str,
    run: Callable[[list[Any], bytes], Sequence[np.ndarray]],
    *,
    shapes: Callable[[list[Any], bytes], Sequence[Sequence[int]]] | None = None,
) -> None:
    """Implements the custom operator `name`, on the CPU, for the models loaded from now on.

    `run(inputs, options)` gets read-only arrays as the file stores them (quantised ones as integers, None
    for an omitted one) and the operator's option bytes. It returns a list with an array for each output.
    `shapes(input_shapes, options)` returns the outputs' shapes; without it they are those in the file.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f"register_op needs the operator's name as a string, not {name!r}")
    if not callable(run) or not (shapes is None or callable(shapes)):
        raise InputError("register_op needs functions for `run` and `shapes`")

    def infer(node: Node) -> list[Shape]:
        if shapes is None:
            return [tensor.shape for tensor in node.outputs]
        given = [None if tensor is None else tensor.shape for tensor in node.inputs]
        return [tuple(shape) for shape in shapes(given, bytes(node.attrs.get("custom_options", b"")))]

    def call(node: Node, *arrays: np.ndarray | None) -> list[np.ndarray]:
        read_only = [None if array is None else np.broadcast_to(array, array.shape) for array in arrays]
        results = run(read_only, bytes(node.attrs.get("custom_options", b"")))
        if not isinstance(results, list | tuple) or len(results) != len(node.outputs):
            raise InputError(f"The function for {name} must return a list of {len(node.outputs)} arrays")
        # Copies, in case the function reuses its buffers.
        copies = [np.array(result) for result in results]
        for result, tensor in zip(copies, node.outputs, strict=True):
            if result.shape != tensor.shape:
                raise InputError(
                    f"The function for {name} returned the shape {list(result.shape)} where "
                    f"{list(tensor.shape)} is due; register_op takes a `shapes` function to say otherwise"
                )
        return copies

    # It may keep state of its own, so it is called in every run, even on constants.
    traits = {"keeps_quantization": True, "has_effects": True, "registered": True}
    OPS[CUSTOM + name] = OpDef(CUSTOM + name, infer, call, (0, None), **traits)
