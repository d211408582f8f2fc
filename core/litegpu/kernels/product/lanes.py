"""The product on matrix units whose fragments lie in known lanes, so that operands go from memory straight to them.

It makes the transpose: 32 columns of B are two left fragments, and eight rows of A a right one. A lane then loads
eight neighbouring values of a row, and ends with four neighbouring columns of two rows.
"""

from __future__ import annotations

from typing import NamedTuple

from ...backend.shader import SharedArray
from ...codegen.kernel import Arguments
from ...descriptors import BufferDescriptor, DataType
from ..toolkit.matrices import Matrix
from ..toolkit.template import ceil_div, fill
from .ending import Ending, locate
from .matrix_units import fetch_wide
from .problem import Product, Written


class Lanes(NamedTuple):
    # A subgroup's eights of rows, and its 32s of columns and, in one trip, of the depth.
    rows: int
    blocks: int
    steps: int
    # A group's subgroups along the same.
    down: int
    across: int
    deep: int
    # Trips whose operands are on their way into registers at once.
    ahead: int
    # Parts of the depth that separate groups sum.
    split: int


# The last trips stand apart, since a condition on the loads in the loop slows it by up to half.
_KERNEL = """
    int own_lane = LOCAL_ID % 32;
    int tx = LOCAL_ID / 32 % {across};
    int ty = LOCAL_ID / (32 * {across}) % {down};
    int tk = LOCAL_ID / {abreast};
    {locate}
    int first_m = (row_tile * {down} + ty) * {rows} * 8;
    int first_block = (column_tile * {across} + tx) * {blocks};
    vec4 sums[{fragments}];
    $repeat:i:{fragments}$ sums[i] = vec4(0.0f); $end$
    {start_moments}
    uvec4 next_a[{ahead} * {steps} * {rows}];
    uvec4 next_b[{ahead} * {steps} * {blocks} * 4];
    $repeat:slot:{ahead}$
      int coming = slot;
      {fetch}
    $end$
    for (int first_trip = 0; first_trip < {whole}; first_trip += {ahead}) {
      $repeat:slot:{ahead}$
        {multiply}
        int coming = first_trip + slot + {ahead};
        {fetch}
      $end$
    }
    $repeat:last:{rest}$
      int slot = last % {ahead};
      {multiply}
      int coming = {whole} + last + {ahead};
      if (coming < {trips}) {
        {fetch}
      }
    $end$
    {write_out}
"""

_FETCH = """
    $repeat:step:{steps}$
      int k32 = ((part * {trips} + coming) * {deep} + tk) * {steps} + step;
      int stored_k32 = {stored_k32};
      $repeat:i:{quarters}$
        int block = {block};
        {fetch_b}
        next_b[(slot * {steps} + step) * {quarters} + i] = b;
      $end$
      $repeat:i:{rows}$
        int m = min(first_m + i * 8 + own_lane / 4, {last_m});
        int k = k32 * 32 + own_lane % 4 * 8;
        uvec4 a = uvec4(0u);
        if ({k_exists}) {
          {fetch_a8}
        }
        next_a[(slot * {steps} + step) * {rows} + i] = a;
      $end$
    $end$
"""

_FETCH_COLUMN = """
    int n = min(block * 32 + own_lane / 4 * 4 + i % 4, {last_n});
    int k8 = min(stored_k32 * 4 + own_lane % 4, {last_k8});
    uvec4 b = {read};
"""

_MULTIPLY = """
    $repeat:step:{steps}$
      $repeat:side:2$
        $repeat:j:{pairs}$
          uvec4 first = next_b[(slot * {steps} + step) * {quarters} + 2 * j];
          uvec4 second = next_b[(slot * {steps} + step) * {quarters} + 2 * j + 1];
          uvec4 left = {left};
          $repeat:i:{rows}$
            uvec4 a = next_a[(slot * {steps} + step) * {rows} + i];
            int at = i * {pairs} + j;
            sums[at] = lanes_mad(sums[at], left, side == 0 ? a.x : a.z, side == 0 ? a.y : a.w);
          $end$
        $end$
        {add_moments}
      $end$
    $end$
"""

# Eight rows and a row of ones, times those rows: the sums of squares lie on the diagonal, above the plain sums.
_START_MOMENTS = """
    vec4 own_moments[{rows}];
    $repeat:i:{rows}$ own_moments[i] = vec4(0.0f); $end$
"""

_ADD_MOMENTS = """
    $repeat:i:{rows}$
      uvec4 a = next_a[(slot * {steps} + step) * {rows} + i];
      uint low = side == 0 ? a.x : a.z;
      uint high = side == 0 ? a.y : a.w;
      own_moments[i] = lanes_mad(own_moments[i], uvec4(low, 0x3c003c00u, high, 0x3c003c00u), low, high);
    $end$
"""

_SHARE_MOMENTS = """
    if (tx == 0 && own_lane / 8 == own_lane % 4) {
      $repeat:i:{rows}$
        int row = tk * {tile_m} + (ty * {rows} + i) * 8 + own_lane / 4;
        row_squares[row] = row % 2 == 0 ? own_moments[i].x : own_moments[i].y;
        row_sums[row] = row % 2 == 0 ? own_moments[i].z : own_moments[i].w;
      $end$
    }
"""

# A variance that halves cannot tell from zero counts as zero, or a small epsilon would magnify the weights' rounding.
_DIVIDE = """
    float square = 0.0f;
    float mean = 0.0f;
    UNROLL for (int other = 0; other < {deep}; other++) {
      int row = other * {tile_m} + min(m - row_tile * {tile_m}, {tile_m} - 1);
      square += row_squares[row] * {share};
      if ({centred}) mean += row_sums[row] * {share};
    }
    float variance = square - mean * mean;
    total *= variance < square * 1e-6f ? 0.0f : inversesqrt(variance * {gain} + {epsilon});
"""

_WOVEN = "side == 0 ? first : second"
_WEAVING = "side == 0 ? uvec4(first.x, second.x, first.y, second.y) : uvec4(first.z, second.z, first.w, second.w)"

_FOUR_COLUMNS = """
    vec4 low = sums[{0} / 2 * 2];
    vec4 high = sums[{0} / 2 * 2 + 1];
    vec4 total = {0} % 2 == 0 ? vec4(low.x, low.z, high.x, high.z) : vec4(low.y, low.w, high.y, high.w);
"""

_PLACE = """
    int m = first_m + {0} / {pairs} * 8 + own_lane % 4 * 2 + {0} % 2;
    int n = (first_block + {0} / 2 % {blocks}) * 32 + own_lane / 4 * 4;
"""

_SHARE = """
    $repeat:i:{fragments}$
      {four_columns}
      tile[i * {threads} + LOCAL_ID] = total;
    $end$
"""

# Where the results do not share out evenly, some subgroups make the last one again, and drop it.
_TAKE_SHARED = """
    int result = min(turn * {deep} + tk, {fragments} - 1);
    {place}
    if (result != turn * {deep} + tk) m = {all_m};
    int place = result * {threads} + LOCAL_ID % {abreast};
    vec4 total = tile[place];
    UNROLL for (int other = 1; other < {deep}; other++) total += tile[other * {abreast} + place];
"""


def _right(product: Product, right: Matrix) -> tuple[str, str, Arguments]:
    """The i-th of a lane's loads for `block` and `k32`, what makes a fragment of two of those, and their arguments."""
    if woven := right.woven():
        _, blocks, depth32, _ = woven.shape
        index = f"(({right.g} * {blocks} + block) * {depth32} + stored_k32) * 128 + i % 4 * 32 + own_lane"
        args: Arguments = {"weights": BufferDescriptor(woven, read_as=DataType.UINT32)}
        return f"uvec4 b = args.weights.Read({index});", _WOVEN, args
    eights = right.eights()
    assert eights is not None and not eights.unpacking
    last_k8 = ceil_div(product.depth, 8) - 1
    return fill(_FETCH_COLUMN, last_n=product.columns - 1, last_k8=last_k8, read=eights.fetch), _WEAVING, eights.args


def lanes_kernel(product: Product, lanes: Lanes, right: Matrix, ending: Ending) -> Written:
    rows, blocks, steps, down, across, deep, ahead, split = lanes
    abreast, fragments, trip_k = 32 * down * across, 2 * rows * blocks, 32 * steps * deep * split
    tile_m, tile_n, trips = 8 * rows * down, 32 * blocks * across, ceil_div(product.depth, trip_k)
    ragged, overhangs = product.depth % trip_k, product.columns % tile_n
    place, groups = locate(product, tile_m, tile_n, split)
    fetch_b, left, args = _right(product, right)
    parts: dict[str, str | int] = {
        **lanes._asdict(),
        "abreast": abreast,
        "threads": abreast * deep,
        "fragments": fragments,
        "pairs": 2 * blocks,
        "quarters": 4 * blocks,
        "trips": trips,
        "whole": (trips - ahead) // ahead * ahead,
        "rest": ahead + trips % ahead,
        "locate": place,
        "last_m": product.rows - 1,
        "all_m": product.rows,
        "block": f"min(first_block + i / 4, {(product.columns - 1) // 32})" if overhangs else "first_block + i / 4",
        "stored_k32": f"min(k32, {(product.depth - 1) // 32})" if ragged else "k32",
        "k_exists": f"k < {product.depth}" if ragged else "true",
        "fetch_a8": fetch_wide(product),
        "fetch_b": fetch_b,
        "left": left,
    }
    start, add, share, divide, shared = "", "", "", "", []
    if spread := product.spread:
        centred, gain, epsilon = str(spread.centred).lower(), spread.gain, spread.epsilon
        start, add = fill(_START_MOMENTS, **parts), fill(_ADD_MOMENTS, **parts)
        share = fill(_SHARE_MOMENTS, tile_m=tile_m, **parts)
        divide = fill(
            _DIVIDE, tile_m=tile_m, share=1 / product.depth, centred=centred, gain=gain, epsilon=epsilon, **parts
        )
        shared = [SharedArray("float", name, deep * tile_m) for name in ("row_squares", "row_sums")]
    if deep == 1:
        take = fill(_PLACE + _FOUR_COLUMNS, "turn", **parts) + divide
        write_out = ending.for_each(fragments, take, tile_m, tile_n, own_arrays=True)
    else:
        take = fill(_TAKE_SHARED, place=fill(_PLACE, "result", **parts), **parts) + divide
        share += fill(_SHARE, four_columns=fill(_FOUR_COLUMNS, "i"), **parts)
        write_out = ending.for_each(ceil_div(fragments, deep), take, 0 if fragments % deep else tile_m, tile_n)
        shared.append(SharedArray("vec4", "tile", fragments * abreast * deep))
    parts |= {"fetch": fill(_FETCH, **parts), "multiply": fill(_MULTIPLY, add_moments=add, **parts)}
    code = fill(_KERNEL, start_moments=start, write_out=f"{share}BARRIER;{write_out}" if share else write_out, **parts)
    return Written(code, args, groups, abreast * deep, shared)
