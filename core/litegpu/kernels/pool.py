"""2-D pools, as reductions over the part of each window that lies inside the image, and MediaPipe's pools."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..descriptors.base import vector_of
from ..graph import CUSTOM, Node, Tensor
from ..ops.pool import mediapipe_window
from ..ops.window import Window, window_2d
from .toolkit.context import Lowering, compute_type, lanes_for
from .toolkit.parallel_fold import SUM, Fold, Reduction, emit_reduction, fold_of
from .toolkit.registry import NUMBERS, kernel
from .toolkit.teams import ADD
from .toolkit.template import digits, each_lane, fill, suffix

_BOUNDS = """
    int top = max({y} * {stride_y} - {before_y}, 0);
    int left = max({x} * {stride_x} - {before_x}, 0);
    int bottom = min({y} * {stride_y} - {before_y} + {height}, {rows});
    int right = min({x} * {stride_x} - {before_x} + {width}, {columns});
"""

_TAP = """
    {bounds}
    int y = top + k / {reach};
    int x = left + k % {reach};
    seen = args.src.Read{suffix}({batch}, min(y, {rows} - 1), min(x, {columns} - 1), {channel});
    k_exists = k_exists && y < bottom && x < right;
"""

_AVERAGE = """
    {bounds}
    value_0 = total / float((bottom - top) * (right - left));
"""

# Halves go away from zero.
_AVERAGE_INTS = """
    {bounds}
    int count = (bottom - top) * (right - left);
    value_0 = {type}({averages});
"""

# Taps go down each column in turn, which is how positions are numbered.
_ARGMAX = """
    {position_type} position = {position_type}({scalar}(0));
    for (int tap = 0; tap < {height} * {width}; tap++) {
      int y = clamp({y} * {height} - {before_y} + tap % {height}, 0, {rows} - 1);
      int x = clamp({x} * {width} - {before_x} + tap / {height}, 0, {columns} - 1);
      {type} seen = args.src.Read{suffix}({batch}, y, x, {channel});
      if (tap == 0) value_0 = seen;
      {compare}
    }
    args.positions.Write{suffix}(position, out_index);
"""

_UNPOOL = """
    {type} seen = args.src.Read{suffix}({batch}, {y} / {height}, {x} / {width}, {channel});
    {position_type} position = args.positions.Read{suffix}({batch}, {y} / {height}, {x} / {width}, {channel});
    {scalar} here = {scalar}({x} % {width} * {height} + {y} % {height});
    value_0 = {type}({picked});
"""


def _lanes(image: Tensor) -> int:
    return lanes_for(image.dtype, image.shape[3])


def _geometry(node: Node, window: Window) -> dict[str, str | int]:
    image = node.input(0)
    return {
        **dict(zip(("batch", "y", "x", "channel"), digits("out_index", node.output.shape), strict=True)),
        **dict(zip(("height", "width"), window.size, strict=True)),
        **dict(zip(("stride_y", "stride_x"), window.stride, strict=True)),
        **dict(zip(("before_y", "before_x"), window.before, strict=True)),
        "rows": image.shape[1],
        "columns": image.shape[2],
        "suffix": suffix(_lanes(image)),
        "type": vector_of(compute_type(image.dtype), _lanes(image)),
    }


@kernel("MAX_POOL_2D", types=NUMBERS)
@kernel("AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(ctx: Lowering, node: Node) -> None:
    image, window = node.input(0), window_2d(node)
    parts = _geometry(node, window)
    down, reach = min(window.size[0], image.shape[1]), min(window.size[1], image.shape[2])
    bounds = fill(_BOUNDS, **parts)
    load = fill(_TAP, bounds=bounds, reach=reach, **parts)
    fold, finish = SUM, fill(_AVERAGE, bounds=bounds)
    if node.op == "MAX_POOL_2D":
        fold, finish = fold_of("MAX", image.dtype), "value_0 = total;"
    elif image.dtype.kind != "f":
        totals = [f"total{lane}" for lane in each_lane(_lanes(image))]
        averages = ", ".join(f"int_quotient({t} + ({t} < 0 ? -(count / 2) : count / 2), count)" for t in totals)
        fold, finish = Fold(ADD, "0"), fill(_AVERAGE_INTS, bounds=bounds, type=parts["type"], averages=averages)
    elif node.op == "L2_POOL_2D":
        load += "seen *= seen;"
        finish += "value_0 = sqrt(value_0);"
    name, args = node.op.lower().removesuffix("_2d"), {"src": ctx.read(image)}
    job = Reduction(name, fold, str(parts["type"]), _lanes(image), down * reach, load, {**args}, True, finish)
    emit_reduction(ctx, job, node.output)


@kernel(CUSTOM + "MaxPoolingWithArgmax2D", types=NUMBERS - {"int64"})
def argmax_pool(ctx: Lowering, node: Node) -> None:
    image, window, (values, positions) = node.input(0), mediapipe_window(node), node.outputs
    lanes, scalar, taps = _lanes(image), compute_type(positions.dtype), window.size[0] * window.size[1]
    ctx.check_trips(taps)
    # Halves count exactly only so far.
    ctx.allocate(positions).storage.may_narrow &= taps <= 2048
    compare = [
        f"if (seen{lane} > value_0{lane}) {{ value_0{lane} = seen{lane}; position{lane} = {scalar}(tap); }}"
        for lane in each_lane(lanes)
    ]
    parts = _geometry(node, window)
    body = fill(_ARGMAX, position_type=vector_of(scalar, lanes), scalar=scalar, compare="\n".join(compare), **parts)
    args: Arguments = {"src": ctx.read(image), "positions": ctx.write(positions), "dst": ctx.write(values)}
    ctx.emit_per_element("argmax_pool", body, args, lanes, reads=0)


@kernel(CUSTOM + "MaxUnpooling2D", types=NUMBERS - {"int64"})
def unpool(ctx: Lowering, node: Node) -> None:
    image, positions = node.input(0), node.input(1)
    lanes, scalar = _lanes(image), compute_type(positions.dtype)
    picked = ", ".join(f"position{lane} == here ? seen{lane} : 0.0f" for lane in each_lane(lanes))
    parts = _geometry(node, mediapipe_window(node))
    body = fill(_UNPOOL, position_type=vector_of(scalar, lanes), scalar=scalar, picked=picked, **parts)
    args: Arguments = {"src": ctx.read(image), "positions": ctx.read(positions), "dst": ctx.write(node.output)}
    ctx.emit_per_element("unpool", body, args, lanes, reads=2)
