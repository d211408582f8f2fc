"""Lets a convolution or a max pool do the padding of its input.

x -> PAD(1, 1) -> CONV_2D{VALID}      becomes      x -> CONV_2D{padding: (1, 1), (1, 1)}

A transposition, or a reshape that adds or drops axes of one, may stand between the two. A max pool ignores its own
padding, so it only takes a value that cannot win.
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor
from ...ops.layout import Margins, paddings
from ...ops.quantization import same_encoding, zero_point
from ...ops.quantized import plain
from ...ops.views import permutation
from ...ops.window import window_2d
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, reshape_node, rewrite, transpose_node

_NEVER_NEGATIVE = {"ABS", "LOGISTIC", "RELU", "RELU6", "RELU_0_TO_1"}


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def pad_value(node: Node) -> float | None:
    """What a PAD or PADV2 fills with, as it is stored, if that and its margins are constant."""
    if not has_constant_parameters(node) or not node.input(0).size:
        return None
    value = node.optional(2)
    return 0.0 if value is None or value.data is None else float(value.data.item())


def _fold(sweep: Sweep, node: Node) -> Replacement:
    op = plain(node).op
    if op not in ("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"):
        return None
    image = node.input(0)
    view = sweep.producer(image, "RESHAPE", "TRANSPOSE")
    pad = sweep.producer(view.input(0) if view else image, "PAD", "PADV2")
    if pad is None or pad_value(pad) is None:
        return None
    margins = _margins_after(view, paddings(pad)) if view else paddings(pad)
    if margins is None or any(margins[0] + margins[3]):
        return None

    source, nodes = pad.input(0), []
    shape = tuple(size - sum(margin) for size, margin in zip(image.shape, margins, strict=True))
    if view:
        transposes = view.op == "TRANSPOSE"
        nodes = [
            transpose_node(source, permutation(view)) if transposes else reshape_node(source, fresh(source, shape))
        ]
        source = nodes[0].output
    folded = node.like(inputs=[source, *node.inputs[1:]], attrs={**node.attrs, "padding": _total(node, margins)})
    if op == "MAX_POOL_2D":
        return [*nodes, folded] if _cannot_win(sweep, pad) and _meets_image(folded) else None
    return [*nodes, folded] if pad_value(pad) == zero_point(image) and same_encoding(source, image) else None


def _margins_after(view: Node, margins: Margins) -> Margins | None:
    if view.op == "TRANSPOSE":
        return tuple(margins[axis] for axis in permutation(view)) if has_constant_parameters(view) else None
    old, new = view.input(0).shape, view.output.shape
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return None
    remaining = iter(margin for size, margin in zip(old, margins, strict=True) if size > 1)
    return tuple(next(remaining) if size > 1 else (0, 0) for size in new)


def _total(node: Node, margins: Margins) -> Margins:
    """The node's own padding, widened by `margins`."""
    window, total = window_2d(node), []
    for axis, (before, after) in enumerate(margins[1:3]):
        end = (window.output[axis] - 1) * window.stride[axis] + (window.size[axis] - 1) * window.dilation[axis] + 1
        own_after = max(end - window.before[axis] - node.input(0).shape[axis + 1], 0)
        total.append((window.before[axis] + before, own_after + after))
    return tuple(total)


def _cannot_win(sweep: Sweep, pad: Node) -> bool:
    value = pad_value(pad)
    assert value is not None
    if pad.output.dtype.kind != "f":
        return value <= np.iinfo(pad.output.dtype).min
    return value <= float(np.finfo(np.float32).min) or (value <= 0 and _never_negative(sweep, pad.input(0)))


def _never_negative(sweep: Sweep, tensor: Tensor) -> bool:
    view = sweep.producer(tensor, "RESHAPE", "TRANSPOSE", "MAX_POOL_2D")
    node = sweep.producer(view.input(0) if view else tensor)
    if node and node.op == "DEQUANTIZE" and node.input(0).dtype.kind in "iu":
        return zero_point(node.input(0)) == np.iinfo(node.input(0).dtype).min
    return node is not None and node.op in _NEVER_NEGATIVE


def _meets_image(pool: Node) -> bool:
    window = window_2d(pool)
    axes = zip(pool.input(0).shape[1:3], window.size, window.stride, window.before, window.output, strict=True)
    return all(before < size and (count - 1) * stride - before < n for n, size, stride, before, count in axes)
