"""One vector times a constant matrix. The time is that of one trip to memory, so nothing waits before the last sum."""

from __future__ import annotations

from typing import NamedTuple

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments
from ...graph import Tensor
from ...graph.sizes import is_one, varies
from ..toolkit.context import Lowering
from ..toolkit.matrices import Weights
from ..toolkit.teams import largest_group, loop_bound
from ..toolkit.template import ceil_div, fill, power_of_two_above
from ..toolkit.weights import weights_of
from .arithmetic import FLOATS
from .costs import compute_units
from .ending import finish
from .problem import Product


class Strip(NamedTuple):
    # A group's threads along the columns and the depth.
    across: int
    deep: int


class RowNorm(NamedTuple):
    """The vector is divided by sqrt(gain * its mean square + epsilon), and multiplied by `gains`."""

    gain: float
    epsilon: float
    gains: Tensor | None


_KERNEL = """
    int tx = LOCAL_ID % {across};
    int tk = LOCAL_ID / {across};
    int g = 0;
    int first_n = (GROUP_ID * {across} + tx) * 4;
    int n = min(first_n, {last_n});
    vec4 sum = vec4(0.0f);
    float squares = 0.0f;
    for (int trip = 0; trip < {trips}; trip++) {
      UNROLL for (int u = 0; u < {unroll}; u++) {
        int step = (trip * {unroll} + u) * {deep} + tk;
        int k = min(step, {steps} - 1) * {step};
        vec4 left[{fours}];
        $repeat:four:{fours}$
          int out_index = min(k + four * 4, {depth} - 4);
          vec4 value_0;
          $staged_value$
          if ({ragged} && step * {step} + four * 4 >= {depth}) value_0 = vec4(0.0f);
          {weigh}
          left[four] = value_0;
        $end$
        {multiply}
      }
    }
    {scale}
    {shuffles}
    if (tk % {shuffled} == 0) {
      found[tk / {shuffled} * ({across} + 1) + tx] = sum;
      if (tx == 0) found[tk / {shuffled} * ({across} + 1) + {across}] = vec4(squares);
    }
    BARRIER;
    if (LOCAL_ID < {across}) {
      UNROLL for (int other = 1; other < {deep} / {shuffled}; other++) {
        sum += found[other * ({across} + 1) + tx];
        squares += found[other * ({across} + 1) + {across}].x;
      }
      {write_out}
    }
"""

_SHUFFLES = """
    UNROLL for (int distance = {across}; distance < {across} * {shuffled}; distance *= 2) {
      sum += shuffle_xor4(sum, distance);
      {squares}
    }
"""

# A smaller matrix of floats may gain more from being chained to its neighbours.
_FEWEST_WEIGHTS = 1 << 16
# Loads that a thread has in flight, if it has so many registers.
_UNROLL, _UNROLLED_REGISTERS = 4, 128
# Loop trips that four values of the depth may cost, with what is staged, on a driver that unrolls nothing.
_TRIPS_PER_FOUR = 96


def is_vector(ctx: Lowering, product: Product, normalised: bool = False) -> bool:
    if (
        product.arithmetic is not FLOATS
        or varies(product.depth, product.columns)
        or not is_one(product.rows * product.batches)
    ):
        return False
    depth, info = product.depth, ctx.info
    large = normalised or depth * product.columns >= _FEWEST_WEIGHTS
    # A very deep one is split over groups, as other products are.
    short = depth <= 32 * max(product.columns, 256) and not 0 < info.max_loop_trips < depth * _TRIPS_PER_FOUR // 32
    fits = info.max_storage_buffers >= 8 and product.columns4 <= info.max_work_groups
    return product.plain and product.b.is_constant and depth % 4 == 0 and large and short and fits


def _strips(info: GpuInfo, steps: int, columns4: int) -> list[Strip]:
    """Likeliest first: groups for every compute unit, and one load to a thread as long as the device has threads."""
    if info.kind == "software":
        return [Strip(4, 8)]
    most, units = largest_group(info) if info.subgroup_size else min(largest_group(info), 128), compute_units(info)
    across = min(max(_power_of_two_below(2 * columns4 // (3 * units)), 1), 8)
    deep = min(power_of_two_above(steps), _power_of_two_below(units * (info.unit_threads or 2048) // columns4))
    ways = [(across, deep), (across, deep // 2), (2 * across, deep), (across // 2, deep), (2 * across, deep // 2)]
    ways += [(across, 2 * deep), (4 * across, deep // 2)]
    return list(dict.fromkeys(Strip(a, max(min(d, most // a), 32 // a)) for a, d in ways if a))


def _power_of_two_below(count: int) -> int:
    return power_of_two_above(count + 1) // 2


def emit_vector(ctx: Lowering, product: Product, norm: RowNorm | None = None) -> None:
    right: Weights = weights_of(ctx, product.b, ctx.half and not (product.exact or ctx.exact))
    step, multiply, weights = right.times_vector()
    steps, key = ceil_div(product.depth, step), f"vector {[product.depth, product.columns, step, int(bool(norm))]}"
    across, deep = ctx.choose(key, _strips(ctx.info, steps, product.columns4))
    shuffled = min(max(ctx.info.subgroup_size // across, 1), deep) if across * deep >= ctx.info.subgroup_size else 1
    info = ctx.info_for(key)
    roomy = not info.hoists_loads and not 0 < info.thread_registers < _UNROLLED_REGISTERS
    trips = ceil_div(steps, deep * (_UNROLL if roomy else 1))
    unroll = ceil_div(steps, deep * trips)
    # Scaled before the barrier, so that the scales come with the weights.
    ending = finish(ctx, product, None)
    args: Arguments = {**product.args, **ending.args, **weights}
    weigh, total = "", "sum"
    if norm:
        weigh = "squares += dot(value_0, value_0);"
        total = fill(
            "sum * inversesqrt(squares * {gain} + {epsilon})", gain=norm.gain / product.depth, epsilon=norm.epsilon
        )
    if norm and norm.gains:
        args["gains"] = ctx.linear(norm.gains.known)
        weigh += "\nvalue_0 *= args.gains.Read(out_index >> 2);"
    joined = "squares += shuffle_xor(squares, distance);" if norm else ""
    code = fill(
        _KERNEL,
        across=across,
        deep=deep,
        shuffled=shuffled,
        last_n=product.columns4 * 4 - 4,
        trips=loop_bound(info, trips),
        unroll=unroll,
        step=step,
        steps=steps,
        fours=step // 4,
        depth=product.depth,
        ragged="true" if trips * unroll * deep * step != product.depth else "false",
        weigh=weigh,
        multiply=multiply,
        scale=f"sum *= {right.column_scale};" if right.column_scale else "",
        shuffles=fill(_SHUFFLES, across=across, shuffled=shuffled, squares=joined) if shuffled > 1 else "",
        write_out=ending.for_each(1, f"int m = 0;\nint n = first_n;\nvec4 total = {total};", 1, across * 4),
    )
    shared = [SharedArray("vec4", "found", deep // shuffled * (across + 1))]
    made = ctx.emit(product.name, code, args, ceil_div(product.columns4, across), across * deep, shared, product.lanes)
    made.write_if, made.choice, made.multiplies = "exists", key, product.depth * product.columns
    made.stage_repeats = made.groups * across
