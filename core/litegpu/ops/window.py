"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..graph import Node, Shape
from .registry import require


@dataclass(frozen=True)
class Window:
    """A sliding window; each field has one entry per spatial axis."""

    size: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    output: Shape

    def meetings(self, axis: int, extent: int, count: int) -> Iterator[tuple[int, slice, slice]]:
        """For each tap that meets the image: the tap, those of `count` positions where it does, and what it meets."""
        stride, dilation, before = self.stride[axis], self.dilation[axis], self.before[axis]
        # A pool's window may be far larger than the image.
        lowest, highest = (before - (count - 1) * stride) // dilation, (before + extent) // dilation
        for tap in range(max(lowest, 0), min(highest + 1, self.size[axis])):
            offset = tap * dilation - before
            first, end = max(-(offset // stride), 0), min((extent - 1 - offset) // stride + 1, count)
            if first < end:
                yield tap, slice(first, end), slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)


def slide(
    extent: Shape, size: Shape, stride: Shape, dilation: Shape, padding: str | tuple[tuple[int, int], ...]
) -> Window:
    """`padding` is "SAME", "VALID", or (before, after) for each axis, which only passes produce."""
    require(min(*size, *stride, *dilation) > 0, "window sizes, strides and dilations must be positive")
    before, output = [], []
    for axis, (n, k, s, d) in enumerate(zip(extent, size, stride, dilation, strict=True)):
        reach = (k - 1) * d + 1
        if isinstance(padding, tuple):
            first, total = padding[axis][0], sum(padding[axis])
        else:
            total = max((-(-n // s) - 1) * s + reach - n, 0) if padding == "SAME" else 0
            first = total // 2
        before.append(first)
        output.append(max((n + total - reach) // s + 1, 0))
    return Window(size, stride, dilation, tuple(before), tuple(output))


def window_2d(node: Node) -> Window:
    """The window of a CONV_2D, a DEPTHWISE_CONV_2D or a 2-D pool."""
    attrs = node.attrs
    require(node.input(0).rank == 4, "the input must have rank 4")
    if "filter_height" in attrs:
        size = (attrs["filter_height"], attrs["filter_width"])
    else:
        require(node.input(1).rank == 4, "the filter must have rank 4")
        size = node.input(1).shape[1], node.input(1).shape[2]
    stride = (attrs["stride_h"], attrs["stride_w"])
    dilation = (attrs.get("dilation_h_factor", 1), attrs.get("dilation_w_factor", 1))
    return slide(node.input(0).shape[1:3], size, stride, dilation, attrs["padding"])
