"""Turns MediaPipe's transposed convolution into the builtin one.

Convolution2DTransposeBias(x, w, b)      becomes      TRANSPOSE_CONV(SHAPE(x) * strides + rest, w, x, b)

The shape arithmetic folds away once the input's shape is known.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor, constant
from ...ops.convolution import TRANSPOSE_BIAS, transpose_bias_attrs
from ...ops.registry import require
from .expanding import expand


def rewrite_transpose_bias(graph: Graph) -> Graph:
    return expand(graph, lambda node: node.op == TRANSPOSE_BIAS, _rewrite)


def _rewrite(node: Node) -> list[Node]:
    image, weights = node.input(0), node.input(1)
    require(image.rank == weights.rank == node.output.rank == 4, "its tensors must have rank 4")
    attrs = transpose_bias_attrs(node)
    factors = np.array([1, attrs["stride_h"], attrs["stride_w"], 0])
    # Several output sizes fit one input size; the file says which is meant.
    rest = np.array(node.output.shape) - factors * image.shape
    rest[0], rest[3] = 0, weights.shape[0]
    shape, scaled, wanted = (Tensor(f"{node.output.name}/shape", (4,), np.dtype(np.int32)) for _ in range(3))
    plain = {"fused_activation_function": "NONE"}
    return [
        node.like(op="SHAPE", inputs=[image], outputs=[shape], attrs={"out_type": shape.dtype}),
        node.like(op="MUL", inputs=[shape, constant(factors, np.int32)], outputs=[scaled], attrs=plain),
        node.like(op="ADD", inputs=[scaled, constant(rest, np.int32)], outputs=[wanted], attrs=plain),
        node.like(op="TRANSPOSE_CONV", inputs=[wanted, weights, image, node.optional(2)], attrs=attrs),
    ]
