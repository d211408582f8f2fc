"""3x3 convolutions by Winograd's minimal filtering.

A tile of t by t outputs takes (t + 2)^2 multiplications for each pair of channels rather than 9 t^2. One kernel
transforms the image's tiles, a batch of products sums over the channels, and another kernel transforms back.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...backend.info import GpuInfo
from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...graph import Constant, Shape, Tensor, constant, recipe
from ...graph.sizes import typical
from ...graph.values import PARTS, dense
from ...ops.window import Window
from ..toolkit.context import Lowering
from ..toolkit.template import ceil_div, digits, fill
from ..toolkit.weights import stays_packed
from .costs import Size, compute_units
from .dense import matmul_product
from .emit import emit_product, size_of
from .problem import Product
from .variants import OFFERED, Variant, estimates, launch_micros, shortlist

# Where each tile size evaluates its polynomials, beside infinity. Reciprocal pairs keep the rounding error low.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
_FEWEST_CHANNELS = 16
# A transform's microseconds when it has next to nothing to do, and the bytes that a compute unit moves in one.
_START, _BYTES_A_MICRO = 3.5, 18_000
# Estimated to be slower by more than this, it is not worth tuning.
_DOUBT = 1.15

_INWARDS = """
    int top = {y} * {tile} - ({before_y});
    int left = {x} * {tile} - ({before_x});
    float seen[{side} * {side}];
    $repeat:i:{planes}$
      int y = top + i / {side};
      int x = left + i % {side};
      float value = args.src.Read({batch}, clamp(y, 0, {last_y}), clamp(x, 0, {last_x}), {channel});
      seen[i] = uint(y) <= uint({last_y}) && uint(x) <= uint({last_x}) ? value : 0.0f;
    $end$
    {transform}
    $repeat:i:{planes}$ args.tiles.Write(mixed[i], i * {items} + item); $end$
"""

# No result is stored before all followers have loaded their operands; see ending.py.
_OUTWARDS = """
    int channel = {channel};
    float seen[{side} * {side}];
    $repeat:i:{planes}$ seen[i] = args.sums.Read(i * {items} + item); $end$
    float bias = {bias};
    {transform}
    int places[{tile} * {tile}];
    $repeat:i:{outputs}$
      int y = {y} * {tile} + i / {tile};
      int x = {x} * {tile} + i % {tile};
      bool exists = y < {height} && x < {width};
      int out_index = exists ? (({batch} * {height} + y) * {width} + x) * {channels} + channel : 0;
      float total = mixed[i] + bias;
      $inplace_update:total$
      mixed[i] = total;
      places[i] = exists ? out_index : -1;
    $end$
    $repeat:i:{outputs}$
      if (places[i] >= 0) args.dst.Write(mixed[i], places[i]);
    $end$
"""

_TRANSFORM = """
    float partly[{rows} * {side}];
    $repeat:i:{side}$
      {down}
    $end$
    float mixed[{rows} * {rows}];
    $repeat:i:{rows}$
      {along}
    $end$
"""


class Winograd(NamedTuple):
    tile: int
    variant: Variant


@cache
def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What multiplies the image along each axis, a whole filter, and the sums along each axis (Toom and Cook)."""
    points = _POINTS[tile]
    others = [[p for p in points if p != point] for point in points]
    image = np.array([[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]])
    scales = [math.prod(point - p for p in roots) for point, roots in zip(points, others, strict=True)]
    filters = np.vstack([np.vander(points, 3, increasing=True) / np.array(scales)[:, None], np.eye(3)[-1]])
    sums = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    return image, np.kron(filters, filters).astype(np.float32), sums


def _transform(matrix: np.ndarray) -> str:
    """Statements that set `mixed` to matrix * `seen` * its transpose."""
    rows, side = matrix.shape

    def sums(targets: Iterable[str], sources: Sequence[str]) -> str:
        terms = ([f"{literal(w)} * {s}" for w, s in zip(row, sources, strict=True) if w] for row in matrix)
        return "\n".join(f"{target} = {' + '.join(each)};" for target, each in zip(targets, terms, strict=True))

    down = sums((f"partly[{r * side} + i]" for r in range(rows)), [f"seen[{k * side} + i]" for k in range(side)])
    along = sums((f"mixed[i * {rows} + {r}]" for r in range(rows)), [f"partly[i * {side} + {k}]" for k in range(side)])
    return fill(_TRANSFORM, rows=rows, side=side, down=down, along=along)


def _grid(output: Shape, tile: int) -> Shape:
    return output[0], ceil_div(output[1], tile), ceil_div(output[2], tile)


def _options(
    output: Shape, channels: int, info: GpuInfo, count: int, growth: float = 0
) -> list[tuple[float, Winograd]]:
    """With their estimates, best first. A run-time size may make the output `growth` times as large."""
    found, units = [], output[3]
    # The tiles and their sums are larger than the tensors, and must not be what fills the device.
    room = min(info.max_buffer_bytes, (info.memory_bytes or 2 << 30) // 32)
    for tile in _POINTS:
        planes, tiles = (tile + 2) ** 2, math.prod(_grid(output, tile))
        if 4 * planes * max(max(growth, 1) * tiles * max(channels, units), channels * units) > room:
            continue
        moved = 4 * ((planes + tile**2) * tiles * (channels + units) + (planes - 9) * channels * units)
        transforms = 2 * _START + moved / (_BYTES_A_MICRO * compute_units(info))
        size = Size(planes, tiles, channels, units, 1, 0, 4, 4, False, round(growth * tiles))
        for time, variant in estimates(size, info, count):
            work = transforms + time
            found.append((work + 2 * launch_micros(info, work, 3), Winograd(tile, variant)))
    return sorted(found, key=lambda option: option[0])


def ranked_forms(size: Size, output: Shape, info: GpuInfo, count: int = OFFERED) -> list[Winograd | Variant]:
    """The likeliest first; none if the plain product is well ahead."""
    channels = size.depth // 9
    plain, options = estimates(size, info, count), _options(output, channels, info, count, size.most_rows / size.rows)
    if not plain or not options or options[0][0] > _DOUBT * plain[0][0]:
        return []
    # One batch item decides, so that the arena grows no faster than the batch.
    item_plain = estimates(size._replace(rows=max(size.rows // output[0], 1), most_rows=0), info, count)
    item_options = _options((1, *output[1:]), channels, info, count)
    forms: list[list[Winograd | Variant]] = [[form for _, form in options], [form for _, form in plain]]
    if item_plain and item_options and item_options[0][0] < item_plain[0][0]:
        return shortlist(forms[0], forms[1], count)
    return shortlist(forms[1], forms[0], count)


def emit_winograd(ctx: Lowering, product: Product, image: Tensor, window: Window) -> bool:
    """Emits the convolution that `product` stands for, unless this is not the form for it."""
    channels, output = image.shape[-1], product.output.shape
    if (
        (window.size, window.stride, window.dilation, product.batches) != ((3, 3), (1, 1), (1, 1), 1)
        or min(channels, product.columns) < _FEWEST_CHANNELS
        or channels % 4
        or image.dtype.kind != "f"
        or not product.b.is_constant
        # The transformed weights are floats, and four times as many.
        or stays_packed(ctx, product.b.known)
        # Halves cannot bear the transforms' rounding, and matrix units gain more anyway.
        or ctx.half
        or ctx.priority in ("max_precision", "min_memory_usage")
    ):
        return False
    output = tuple(map(typical, output))
    key, earlier = f"winograd {[*output, channels]}", len(ctx.batch.kernels)
    forms = ranked_forms(size_of(ctx, product), output, ctx.info_for(key))
    if not forms:
        return False
    form = ctx.choose(key, forms)
    if isinstance(form, Winograd):
        _emit(ctx, product, image, window, form)
    else:
        emit_product(ctx, product).variant = form
    for kernel in ctx.batch.kernels[earlier:]:
        kernel.choice = key
    return True


def _emit(ctx: Lowering, product: Product, image: Tensor, window: Window, form: Winograd) -> None:
    tile, side, output = form.tile, form.tile + 2, product.output
    inwards, _, outwards = _matrices(tile)
    grid = _grid(output.shape, tile)
    tiles, sums = (ctx.scratch((side * side, math.prod(grid), each.shape[3])) for each in (image, output))

    def emit(name: str, template: str, matrix: np.ndarray, tensor: Tensor, args: Arguments, **parts: str | int) -> None:
        items = math.prod(grid) * tensor.shape[3]
        parts.update(zip(("batch", "y", "x", "channel"), digits("item", (*grid, tensor.shape[3])), strict=True))
        parts.update(planes=side * side, outputs=tile * tile)
        code = fill(template, items=items, tile=tile, side=side, transform=_transform(matrix), **parts)
        ctx.emit_each(name, "item", items, code, args).write_if = "exists"

    args: Arguments = {"src": ctx.read(image), "tiles": ctx.write(tiles)}
    edges = dict(zip(("before_y", "before_x"), window.before, strict=True))
    emit("winograd_in", _INWARDS, inwards, image, args, last_y=image.shape[1] - 1, last_x=image.shape[2] - 1, **edges)

    shape = (side * side, image.shape[3], product.columns)
    b = constant(Constant(winograd_filters, shape, np.float32, product.b.known, tile))
    emit_product(ctx, matmul_product(ctx, "winograd", tiles, b, None, sums)).variant = form.variant

    args, bias = {"sums": ctx.read(sums), "dst": ctx.write(output)}, "0.0f"
    if product.bias is not None and product.bias.value is not None:
        args["bias"], bias = ctx.linear(product.bias.value), "lane_of(args.bias.Read(channel / 4), channel % 4)"
    elif product.bias is not None:
        args["bias"], bias = ctx.read(product.bias), "args.bias.Read(channel)"
    _, height, width, channels = output.shape
    emit("winograd_out", _OUTWARDS, outwards, output, args, bias=bias, height=height, width=width, channels=channels)


@recipe
def winograd_filters(weights: np.ndarray, tile: int) -> np.ndarray:
    return dense(_some_filters((...,), weights, tile))


def _some_filters(index: tuple[Any, ...], weights: np.ndarray, tile: int) -> np.ndarray:
    planes, within = index[0], (slice(None), *index[1:])
    taps = weights.reshape(9, -1, weights.shape[2])[within]
    # A small product for each column. For a large one BLAS would start threads, which spin and hold up the loader's.
    columns = _matrices(tile)[1][planes] @ np.moveaxis(taps, -1, 0).reshape(taps.shape[-1], 9, -1)
    return np.moveaxis(columns, 0, -1)


PARTS[winograd_filters] = _some_filters
