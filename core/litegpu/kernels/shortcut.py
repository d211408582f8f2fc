"""A residual addition that pools and pads its shortcut as it reads it."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from ..descriptors import TensorDescriptor
from ..descriptors.base import vector_of
from ..graph import Node, Shape
from ..graph.sizes import varies
from ..ops.window import Window, window_2d
from .toolkit.context import Lowering
from .toolkit.expression import Operand, emit_expression
from .toolkit.registry import kernel
from .toolkit.template import digits, fill, suffix

_LOAD = """
    {type} {name} = {type}(0.0f);
    int {name}_channel = {channel} - {before};
    if (uint({name}_channel) < uint({channels})) {name} = {largest};
"""


@dataclass
class _Shortcut(Operand):
    argument: TensorDescriptor
    window: Window
    # Of the sum.
    shape: Shape
    channels_before: int

    def load(self, name: str, index: str, lanes: int, arg: str) -> str:
        batch, y, x, channel = digits(index, self.shape)
        reads = [
            f"args.{arg}.Read{suffix(lanes)}({batch}, {row}, {column}, {name}_channel)"
            for row, column in itertools.product(self._taps(0, y), self._taps(1, x))
        ]
        largest = functools.reduce("max({}, {})".format, reads)
        parts = {"type": vector_of("float", lanes), "name": name, "channel": channel, "largest": largest}
        return fill(_LOAD, before=self.channels_before, channels=self.argument.shape[3], **parts)

    def _taps(self, axis: int, position: str) -> list[str]:
        """A tap outside the image reads the edge, which is in the window anyway."""
        window, last = self.window, self.argument.shape[axis + 1] - 1
        taps = []
        for shift in (step - window.before[axis] for step in range(window.size[axis])):
            tap = f"{position} * {window.stride[axis]} + ({shift})"
            spare = last - (window.output[axis] - 1) * window.stride[axis] - shift
            inside = not varies(shift, spare) and shift >= 0 and spare >= 0
            taps.append(tap if inside else f"clamp({tap}, 0, {last})")
        return taps

    def vectorises(self) -> bool:
        return not any(count % 4 for count in (self.shape[3], self.argument.shape[3], self.channels_before))


@kernel("ADD_SHORTCUT")
def add_shortcut(ctx: Lowering, node: Node) -> None:
    shortcut = _Shortcut(ctx.read(node.input(0)), window_2d(node), node.output.shape, node.attrs["channel_margins"][0])
    emit_expression(ctx, "{0} + {1}", [shortcut, node.input(1)], node.output, name="shortcut")
