"""The rotary embedding. No thread needs another, so the update of a cache can take it in."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..graph import Node
from .toolkit.context import Lowering
from .toolkit.expression import broadcast
from .toolkit.registry import kernel
from .toolkit.template import fill

_ROTATE = """
    int row = int(uint(out_index) / {length}u);
    int place = out_index - row * {length};
    int partner = place < {half} ? place + {half} : place - {half};
    vec4 own = args.x.Read4(row, place);
    vec4 other = args.x.Read4(row, partner);
    {normalise}
    {gains}
    if (place < {half}) other = -other;
    int angle = int(uint(place) % {angles}u);
    value_0 = own * args.cos.Read4(row, angle) + other * args.sin.Read4(row, angle);
    {rest}
"""

_NORMALISE = """
    vec4 squares = vec4(0.0f);
    UNROLL for (int at = 0; at < {length}; at += 4) {
      vec4 seen = args.x.Read4(row, at);
      squares += seen * seen;
    }
    float spread = inversesqrt(((squares.x + squares.y) + (squares.z + squares.w)) * {gain} + {epsilon});
    own *= spread;
    other *= spread;
"""

_GAINS = """
    own *= args.gains.Read(place >> 2);
    other *= args.gains.Read(partner >> 2);
"""


@kernel("ROTARY")
def rotary(ctx: Lowering, node: Node) -> None:
    x, gains, attrs = node.input(0), node.optional(3), node.attrs
    length, angles = x.shape[-1], node.input(1).shape[-1]
    rows = x.size // length
    args: Arguments = {"x": ctx.read(x, (rows, length)), "dst": ctx.write(node.output)}
    for position, name in ((1, "cos"), (2, "sin")):
        args[name] = ctx.read(broadcast(ctx, node.input(position), (*x.shape[:-1], angles)), (rows, angles))
    normalise = ""
    if attrs["epsilon"] is not None:
        normalise = fill(_NORMALISE, length=length, gain=attrs["gain"] / length, epsilon=float(attrs["epsilon"]))
    if gains:
        args["gains"] = ctx.linear(gains.known)
    turned = attrs["turned"]
    rest = f"if (place >= {turned}) value_0 = own;" if turned < length else ""
    parts = {"normalise": normalise, "gains": _GAINS * bool(gains), "rest": rest}
    code = fill(_ROTATE, length=length, half=turned // 2, angles=angles, **parts)
    ctx.emit_per_element("rotary", code, args, 4, 4 + (length // 4 if normalise else 0))
