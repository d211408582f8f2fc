"""Reads and checks a tensor's scales and zero points."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..errors import UnsupportedError
from ..graph import Quantization, Tensor
from .flatbuffer import Record, damaged


def read_quantization(record: Record | None, tensor: Tensor, tensors: list[Tensor]) -> Quantization | None:
    """`tensors` are those of the subgraph, where blockwise scales are kept."""
    # Converters leave scales on float tensors, where they mean nothing.
    if record is None or tensor.dtype.kind not in "iu":
        return None
    kind, details = record["details"] or (None, {})
    if kind == "BlockwiseQuantization":
        quant = _blockwise(details, tensor, tensors)
    elif kind is not None:
        raise UnsupportedError(
            f"tensor {tensor.name!r} uses {kind}; quantise per tensor, per channel or blockwise instead"
        )
    elif record["scale"] is None or record["scale"].size == 0:
        return None
    else:
        quant = _affine(record, tensor)
    # A lone zero is how some converters say "not quantised".
    if quant.per_tensor and not quant.block_size and quant.scale[0] == 0 and not tensor.is_constant:
        return None
    # After a layer that is always zero, the int16 converter divides by that. It then stores zeros, at any scale.
    if tensor.is_constant and not np.isfinite(quant.scale).all() and not tensor.known.array().any():
        quant = replace(quant, scale=np.zeros_like(quant.scale))
    _check_values(quant, tensor)
    return quant


def _affine(record: Record, tensor: Tensor) -> Quantization:
    scale, zero_point = record["scale"], record["zero_point"]
    if zero_point is None or zero_point.size not in (1, scale.size):
        raise damaged(f"tensor {tensor.name!r} lacks a zero point for each of its {scale.size} scales")
    if zero_point.size != scale.size:
        zero_point = np.repeat(zero_point, scale.size)
    # Old converters gave a bias the axis of its filter.
    axis = record["quantized_dimension"] if scale.size > 1 and tensor.rank > 1 else 0
    if scale.size > 1 and not (0 <= axis < tensor.rank and tensor.shape[axis] == scale.size):
        raise damaged(f"tensor {tensor.name!r} of shape {tensor.shape} has {scale.size} scales on axis {axis}")
    # Those of weights stay in the file, like the weights. An input's or an output's outlive it.
    copy = not tensor.is_constant
    return Quantization(scale.astype(np.float32, copy=copy), zero_point.astype(np.int64, copy=copy), axis)


def _blockwise(details: Record, tensor: Tensor, tensors: list[Tensor]) -> Quantization:
    block = details["block_size"]
    if details["block_shape"] is not None and details["block_shape"].size:
        *leading, block = details["block_shape"].tolist()
        if any(extent != 1 for extent in leading):
            raise UnsupportedError(f"tensor {tensor.name!r} is quantised in blocks that span several axes")
    if block <= 0 or tensor.rank == 0 or tensor.shape[-1] % block:
        raise damaged(f"blocks of {block} do not divide tensor {tensor.name!r} of shape {tensor.shape}")
    shape = (*tensor.shape[:-1], tensor.shape[-1] // block)

    def per_block(field: str, kinds: str) -> np.ndarray:
        data = tensors[details[field]].data if 0 <= details[field] < len(tensors) else None
        if data is None or data.dtype.kind not in kinds or data.size != tensor.size // block:
            raise damaged(f"tensor {tensor.name!r} lacks constant {field}, one for each block")
        return data.reshape(shape)

    scale = per_block("scales", "f")
    # A file that omits the field seems to name tensor 0.
    if details["zero_points"] < 0 or (details["zero_points"] == 0 and not tensors[0].is_constant):
        zero_point = np.broadcast_to(np.int64(0), shape)
    else:
        zero_point = per_block("zero_points", "iu")
    return Quantization(scale, zero_point, tensor.rank - 1, block)


def _check_values(quant: Quantization, tensor: Tensor) -> None:
    # Nothing divides by a constant's scale, and real weights have dead channels and signed blocks.
    usable = np.isfinite(quant.scale)
    if not tensor.is_constant:
        usable &= quant.scale > 0
    if not usable.all():
        raise damaged(f"tensor {tensor.name!r} has the scale {quant.scale[~usable][0]}")
    bounds = np.iinfo(tensor.dtype)
    if not quant.symmetric:
        low, high = int(quant.zero_point.min()), int(quant.zero_point.max())
        if low < bounds.min or high > bounds.max:
            raise damaged(f"tensor {tensor.name!r} has a zero point outside the range of {tensor.dtype}")
