"""Matrix products."""

from __future__ import annotations

import numpy as np

from ..errors import UnsupportedError
from ..graph import Node, Shape, Tensor
from .operands import broadcast
from .registry import op, require


def require_real(*tensors: Tensor | None) -> None:
    """Each tensor that is there holds floats, or integers with a scale, which lowering makes floats."""
    for tensor in filter(None, tensors):
        real = tensor.dtype in (np.float32, np.float16) or (tensor.dtype.kind in "iu" and tensor.quant)
        require(real, f"{tensor.name!r} must be float32 or quantised")


def require_bias(bias: Tensor | None, channels: int) -> None:
    require(bias is None or bias.size == channels, f"the bias must have {channels} values")


def add_bias(result: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return result if bias is None else result + bias.ravel()


def _infer_fully_connected(node: Node) -> list[Shape]:
    x, weights, bias = node.input(0), node.input(1), node.optional(2)
    if node.attrs.get("weights_format", "DEFAULT") != "DEFAULT":
        raise UnsupportedError("FULLY_CONNECTED has shuffled weights; reconvert the model without them")
    require_real(x, weights, bias, *node.outputs)
    require(weights.rank == 2, "the weights must have rank 2")
    units, depth = weights.shape
    require_bias(bias, units)
    if node.attrs["keep_num_dims"]:
        require(x.shape[-1:] == (depth,), f"the input's last axis must have {depth} values")
        return [(*x.shape[:-1], units)]
    require(depth > 0 and x.size % depth == 0, f"the input must divide into rows of {depth} values")
    return [(x.size // depth, units)]


@op("FULLY_CONNECTED", infer=_infer_fully_connected, inputs=(2, 3))
def _fully_connected(node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    shape = node.output.shape
    rows = x.reshape(int(np.prod(shape[:-1])), weights.shape[1])
    return add_bias(rows @ weights.T, bias).reshape(shape)


def _infer_batch_matmul(node: Node) -> list[Shape]:
    a, b = node.input(0), node.input(1)
    require_real(a, b, *node.outputs)
    require(a.rank >= 2 and b.rank >= 2, "both operands must have rank 2 or more")
    rows, depth = a.shape[-2:][:: -1 if node.attrs["adj_x"] else 1]
    other_depth, columns = b.shape[-2:][:: -1 if node.attrs["adj_y"] else 1]
    require(depth == other_depth, f"the summed axes differ: {depth} and {other_depth}")
    return [(*broadcast(a.shape[:-2], b.shape[:-2]), rows, columns)]


@op("BATCH_MATMUL", infer=_infer_batch_matmul, inputs=2)
def _batch_matmul(node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a = a.swapaxes(-1, -2) if node.attrs["adj_x"] else a
    b = b.swapaxes(-1, -2) if node.attrs["adj_y"] else b
    return a @ b
