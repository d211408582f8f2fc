"""Between stored values and real ones. Float16 counts as a stored type without a scale."""

from __future__ import annotations

import numpy as np

from ..graph import Constant, Dequantized, Node, Quantization, Shape, Tensor
from ..tflite.packing import stored_bits
from .control import steered
from .registry import op, require, same_shape


def round_half_away(x: np.ndarray) -> np.ndarray:
    """Rounds as LiteRT does. Adding a half before truncating would round the float below 0.5 up."""
    whole = np.trunc(x)
    with np.errstate(invalid="ignore"):
        return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


def zero_point(tensor: Tensor) -> int:
    """The first, if there are several."""
    return int(tensor.quant.zero_point.flat[0]) if tensor.quant else 0


def same_encoding(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or a.dtype == np.float16 or a.quant is None or b.quant is None:
        return a.dtype == b.dtype and (a.dtype == np.float16 or a.quant is b.quant)
    return (
        np.array_equal(a.quant.scale, b.quant.scale)
        and np.array_equal(a.quant.zero_point, b.quant.zero_point)
        and (a.quant.per_tensor or (a.quant.axis, a.quant.block_size) == (b.quant.axis, b.quant.block_size))
    )


def dequantize(stored: np.ndarray, quant: Quantization | None) -> np.ndarray:
    if quant is None or stored.dtype.kind == "f":
        return stored.astype(np.float32)
    scale, zero = spread(quant, stored.shape)
    real = stored.astype(np.float32)
    if zero.any():
        real -= zero
    real *= scale
    return real


def real_value(tensor: Tensor) -> Dequantized:
    """As `dequantize`, for a constant, which stays as it is stored."""
    stored, quant, shape = tensor.known, tensor.quant, tensor.shape
    if quant is None or stored.dtype.kind == "f":
        return Dequantized(stored, None, None, 16)
    _check_scales(quant, shape)
    table = [1] * len(shape)
    if quant.block_size and not quant.per_tensor:
        table = [*shape[:-1], shape[-1] // quant.block_size]
    elif not quant.per_tensor:
        table[_axis(quant, shape)] = quant.scale.size
    zero = None if quant.symmetric else Constant.of(quant.zero_point).reshape(table)
    return Dequantized(stored, Constant.of(quant.scale).reshape(table), zero, stored_bits(stored))


def quantize(real: np.ndarray, quant: Quantization | None, dtype: np.dtype) -> np.ndarray:
    if quant is None or dtype.kind == "f":
        return real.astype(dtype)
    scale, zero = spread(quant, real.shape)
    limits = np.iinfo(dtype)
    steps = np.nan_to_num(round_half_away(real / scale)).astype(np.float64) + zero
    return np.clip(steps, limits.min, limits.max).astype(dtype)


def _check_scales(quant: Quantization, shape: Shape) -> None:
    if quant.per_tensor:
        return
    if quant.block_size:
        fits = shape and shape[-1] % quant.block_size == 0
        require(fits and quant.scale.size * quant.block_size == np.prod(shape), "it needs one scale a block")
    else:
        axis = _axis(quant, shape)
        require(0 <= axis < len(shape) and shape[axis] == quant.scale.size, "it needs one scale a channel")


def _axis(quant: Quantization, shape: Shape) -> int:
    # Some converters give a bias the axis of its weights.
    return 0 if len(shape) == 1 else quant.axis


def spread(quant: Quantization, shape: Shape) -> list[np.ndarray]:
    """The scales and the zero points, as float32 arrays that broadcast to `shape`."""
    _check_scales(quant, shape)
    parts = [quant.scale.astype(np.float32, copy=False), quant.zero_point.astype(np.float32)]
    if quant.per_tensor:
        return [part.reshape(()) for part in parts]
    if quant.block_size:
        return [np.repeat(part.ravel(), quant.block_size).reshape(shape) for part in parts]
    return [part.reshape(-1, *[1] * (len(shape) - 1 - _axis(quant, shape))) for part in parts]


def _infer_conversion(node: Node) -> list[Shape]:
    for stored in node.outputs if node.op == "QUANTIZE" else node.present_inputs:
        require(
            stored.dtype.kind == "f" or (stored.dtype.kind in "iu" and stored.quant), f"{stored.name!r} has no scale"
        )
        if stored.dtype.kind != "f" and stored.quant:
            _check_scales(stored.quant, node.input(0).shape)
    return same_shape(node)


@op("QUANTIZE", "DEQUANTIZE", infer=_infer_conversion, inputs=1, keeps_quantization=True)
def _convert(node: Node, x: np.ndarray) -> np.ndarray:
    return quantize(dequantize(x, node.input(0).quant), node.output.quant, node.output.dtype)


# Sparse constants are unpacked when the file is read, so `lower` drops it.
op("DENSIFY", infer=same_shape, inputs=1, moves_data=True)(steered)


def fake_quant_steps(node: Node) -> tuple[float, float, float]:
    """The size of a step, and the lowest and highest number of them. The range is nudged to hold zero exactly."""
    attrs = node.attrs
    require(2 <= attrs["num_bits"] <= 16, "num_bits must be 2 to 16")
    require(-np.inf < attrs["min"] < attrs["max"] < np.inf, "min must be below max")
    low, high = int(attrs["narrow_range"]), 2 ** attrs["num_bits"] - 1
    scale = (np.float32(attrs["max"]) - np.float32(attrs["min"])) / np.float32(high - low)
    zero = np.clip(round_half_away(np.asarray(low - np.float32(attrs["min"]) / scale)), low, high)
    return float(scale), float(low - zero), float(high - zero)


def _infer_fake_quant(node: Node) -> list[Shape]:
    fake_quant_steps(node)
    require(all(t.dtype == np.float32 for t in [node.input(0), *node.outputs]), "it works on float32 only")
    return same_shape(node)


@op("FAKE_QUANT", infer=_infer_fake_quant, inputs=1)
def _fake_quant(node: Node, x: np.ndarray) -> np.ndarray:
    scale, low, high = map(np.float32, fake_quant_steps(node))
    return np.clip(np.nan_to_num(round_half_away(x / scale)), low, high) * scale
