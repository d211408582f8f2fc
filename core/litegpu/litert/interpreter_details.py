"""The dictionaries in which LiteRT describes tensors. They repeat the file, also where litegpu ignores it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import Shape, Tensor
from ..tflite.flatbuffer import Record


def tensor_details(
    tensors: Sequence[Tensor], index: int, record: Record, shape: Shape, compress_zero_points: bool
) -> dict[str, Any]:
    signature = record["shape_signature"]
    parameters = _quantization(record["quantization"], tensors)
    scales, zero_points = parameters["scales"], parameters["zero_points"]
    whole = scales.size == zero_points.size == 1 and not parameters["block_size"]
    if compress_zero_points and not parameters["block_size"] and np.all(zero_points == zero_points[:1]):
        parameters["zero_points"] = zero_points[:1]
    return {
        "name": tensors[index].name,
        "index": index,
        "shape": _ints(shape),
        "shape_signature": _ints(shape if signature is None or not signature.size else signature),
        "dtype": np.bytes_ if record["type"] == "STRING" else tensors[index].dtype.type,
        "quantization": (scales.item(), zero_points.item()) if whole else (0.0, 0),
        "quantization_parameters": parameters,
        "sparsity_parameters": _sparsity(record["sparsity"]) if record["sparsity"] else {},
    }


def _ints(values: Any) -> np.ndarray:
    return np.asarray(() if values is None else values).astype(np.int32)


def _quantization(record: Record | None, tensors: Sequence[Tensor]) -> dict[str, Any]:
    scales, zero_points, axis, block_size = np.zeros(0, np.float32), None, 0, 0
    if record and record["details"] and record["details"][0] == "BlockwiseQuantization":
        details = record["details"][1]
        found = {i: t.data for i, t in enumerate(tensors) if i in (details["scales"], details["zero_points"])}
        if (data := found.get(details["scales"])) is not None:
            scales = data.flatten()
        if (data := found.get(details["zero_points"])) is not None and data.dtype.kind in "iu":
            zero_points = data.ravel()
        block_size = details["block_size"]
    elif record and record["scale"] is not None and record["scale"].size:
        scales, zero_points, axis = record["scale"].copy(), record["zero_point"], record["quantized_dimension"]
        if zero_points is not None and zero_points.size == 1:
            zero_points = np.repeat(zero_points, scales.size).ravel()
    return {"scales": scales, "zero_points": _ints(zero_points), "quantized_dimension": axis, "block_size": block_size}


def _sparsity(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = {"traversal_order": _ints(record["traversal_order"])}
    if record["block_map"] is not None:
        found["block_map"] = _ints(record["block_map"])
    found["dim_metadata"] = [_level(level) for level in record["dim_metadata"] or []]
    return found


def _level(record: Record) -> dict[str, Any]:
    if record["format"] == "DENSE":
        return {"format": 0, "dense_size": record["dense_size"]}
    vectors = {key: record[key] and record[key][1].get("values") for key in ("array_segments", "array_indices")}
    return {"format": 1, **{key: _ints(values) for key, values in vectors.items()}}
