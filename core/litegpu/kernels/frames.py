"""Frames to tensors and tensors to masks. Nothing in their source depends on a frame's size or format."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..codegen.selectors import literal
from ..graph import Node
from ..ops.frames import LAYOUT_FIELDS, LUMA, SUBPIXELS, YUV_TO_RGB
from .toolkit.context import Lowering
from .toolkit.registry import MOVABLE, kernel
from .toolkit.template import ceil_div, fill

# The mask's threads stride over the frame, so that their number need not follow its size.
_MASK_THREADS = 1 << 19

REGION = """
    float centre_x = args.regions.Read({0}, 0);
    float centre_y = args.regions.Read({0}, 1);
    float wide = args.regions.Read({0}, 2);
    float high = args.regions.Read({0}, 3);
    float turn_cos = args.regions.Read({0}, 4);
    float turn_sin = args.regions.Read({0}, 5);
"""

_SAMPLE = """
    int item = place / {area};
    int pixel = place % {area};
    int width = args.fields.Read(0);
    int height = args.fields.Read(1);
    {region}
    float u = (float(pixel % {columns}) / float({columns}) - 0.5f) * wide;
    float v = (float(pixel / {columns}) / float({rows}) - 0.5f) * high;
    float x = clamp(centre_x + u * turn_cos - v * turn_sin, -2.0f, float(width + 1)) * {subpixels};
    float y = clamp(centre_y + u * turn_sin + v * turn_cos, -2.0f, float(height + 1)) * {subpixels};
    {settle}
    x = roundEven(x) * {subpixel};
    y = roundEven(y) * {subpixel};
    vec4 total = vec4(0.0f);
    UNROLL for (int tap = 0; tap < 4; tap++) {
      int i = int(floor(x)) + tap % 2;
      int j = int(floor(y)) + tap / 2;
      int column = clamp(i, 0, width - 1);
      int row = clamp(j, 0, height - 1);
      int first = (row * width + column) * args.fields.Read(2);
      vec4 colour;
      if (args.fields.Read(6) == 0) {
        int red = args.frame.Read(first + args.fields.Read(3));
        int green = args.frame.Read(first + args.fields.Read(4));
        int blue = args.frame.Read(first + args.fields.Read(5));
        colour = vec4(float(red), float(green), float(blue), 0.0f);
      } else {
        int chroma = (height + row / 2) * width + column / 2 * 2;
        colour = {from_y} * float(args.frame.Read(first) - 16) + {from_u} * float(args.frame.Read(chroma) - 128)
            + {from_v} * float(args.frame.Read(chroma + 1) - 128);
        colour = clamp(colour, 0.0f, 255.0f);
      }
      {outside}
      total += colour * ((1.0f - abs(x - float(i))) * (1.0f - abs(y - float(j))));
    }
    vec4 value = floor({channels} + 0.5f) * {gain} + {bias};
    {writes}
"""

# The nearest place that is odd, or even, as its bit says.
_SETTLE = """
    if (args.fields.Read({flag}) != 0) {
      int bit = {bit};
      float odd = float((args.fields.Read({flag} + 1 + (bit >> 5)) >> (bit & 31)) & 1);
      {axis} = roundEven(({axis} - odd) * 0.5f) * 2.0f + odd;
    }
"""

_MASK = """
    int width = args.fields.Read(0);
    int pixels = width * args.fields.Read(1);
    {region}
    float stretch_x = float({last_column}) / max(wide - 1.0f, 1.0f);
    float stretch_y = float({last_row}) / max(high - 1.0f, 1.0f);
    for (int word = GROUP_ID * {threads} + LOCAL_ID; word < (pixels + 3) / 4; word += {stride}) {
      int bytes = 0;
      UNROLL for (int lane = 0; lane < 4; lane++) {
        int pixel = word * 4 + lane;
        float dx = float(pixel % width) - centre_x;
        float dy = float(pixel / width) - centre_y;
        float u = dx * turn_cos + dy * turn_sin;
        float v = dy * turn_cos - dx * turn_sin;
        bool inside = abs(u + (turn_cos + turn_sin) * 0.5f) <= wide * 0.5f
            && abs(v + (turn_cos - turn_sin) * 0.5f) <= high * 0.5f;
        float x = clamp((u + wide * 0.5f) * stretch_x, 0.0f, float({last_column}));
        float y = clamp((v + high * 0.5f) * stretch_y, 0.0f, float({last_row}));
        {snap}
        int left = int(x);
        int top = int(y);
        int right = min(left + 1, {last_column});
        int bottom = min(top + 1, {last_row});
        float across = x - float(left);
        float down = y - float(top);
        int best = 0;
        float score = 0.0f;
        for (int c = 0; c < {channels}; c++) {
          float upper = args.src.Read(top, left, c) * (1.0f - across) + args.src.Read(top, right, c) * across;
          float lower = args.src.Read(bottom, left, c) * (1.0f - across) + args.src.Read(bottom, right, c) * across;
          float mixed = upper * (1.0f - down) + lower * down;
          if (c == 0 || mixed > score) {
            best = c;
            score = mixed;
          }
        }
        bytes |= (inside && pixel < pixels ? {found} : 0) << (8 * lane);
      }
      args.dst.Write(bytes, word);
    }
"""

_FOUND = {
    "best": "best",
    "above": "(score > {threshold} ? 1 : 0)",
    "soft": "int(clamp(score * 255.0f + 0.5f, 0.0f, 255.0f))",
    "nearest": "int(clamp(score + 0.5f, 0.0f, 255.0f))",
}


def _vector(values: tuple[float, ...]) -> str:
    return f"vec4({', '.join(literal(float(value)) for value in (*values, 0, 0, 0)[:4])})"


@kernel("SAMPLE_FRAME", types=MOVABLE)
def sample_frame(ctx: Lowering, node: Node) -> None:
    """A thread for each pixel, which reads its four neighbours once for all channels."""
    (frame, fields, regions), attrs, output = node.present_inputs, node.attrs, node.output
    (rows, columns), channels, items = attrs["size"], len(attrs["gain"]), regions.shape[0]
    area, stored = rows * columns, "value.{0}"
    if output.dtype.kind != "f":
        limits = np.iinfo(output.dtype)
        ends = (literal(float(end)) for end in (max(limits.min, -(2**30)), min(limits.max, 2**30)))
        stored = f"int(clamp(roundEven(value.{{0}}), {', '.join(ends)}))"
        stored = f"long_of({stored})" if output.dtype == np.int64 else stored
    where = "item, {0}, pixel" if attrs["planar"] else "item, pixel, {0}"
    writes = [f"args.dst.Write({fill(stored, 'xyzw'[c])}, {fill(where, str(c))});" for c in range(channels)]
    border = attrs["border"]
    from_y, from_u, from_v = map(_vector, zip(*YUV_TO_RGB, strict=True))
    bits = {"x": f"pixel % {columns}", "y": f"{columns} + pixel / {columns}"} if attrs.get("settled") else {}
    code = fill(
        _SAMPLE,
        settle="\n".join(fill(_SETTLE, flag=LAYOUT_FIELDS, axis=axis, bit=bit) for axis, bit in bits.items()),
        area=area,
        rows=rows,
        columns=columns,
        region=fill(REGION, "item"),
        subpixels=float(SUBPIXELS),
        subpixel=1 / SUBPIXELS,
        from_y=from_y,
        from_u=from_u,
        from_v=from_v,
        outside="" if border is None else f"if (column != i || row != j) colour = {_vector((border,) * 3)};",
        channels=f"vec4(dot(total, {_vector(LUMA)}))" if channels == 1 else "total",
        gain=_vector(attrs["gain"]),
        bias=_vector(attrs["bias"]),
        writes="\n".join(writes),
    )
    args: Arguments = {
        "frame": ctx.read(frame, (frame.size,)),
        "fields": ctx.read(fields),
        "regions": ctx.read(regions),
        "dst": ctx.write(output, (items, channels, area) if attrs["planar"] else (items, area, channels)),
    }
    ctx.emit_each("sample_frame", "place", items * area, code, args)


@kernel("FRAME_MASK", types=MOVABLE)
def frame_mask(ctx: Lowering, node: Node) -> None:
    scores, _, fields, region = node.present_inputs
    (rows, columns, channels), rule = scores.shape, node.attrs["rule"]
    threads = ctx.threads_for(_MASK_THREADS)
    groups = _MASK_THREADS // threads
    ctx.check_trips(ceil_div(node.output.size, groups * threads) * 4 * (channels + 2))
    code = fill(
        _MASK,
        region=fill(REGION, "0"),
        last_column=columns - 1,
        last_row=rows - 1,
        threads=threads,
        stride=groups * threads,
        snap="x = floor(x + 0.5f); y = floor(y + 0.5f);" if rule == "nearest" else "",
        channels=channels,
        found=fill(_FOUND[rule], threshold=float(node.attrs["threshold"])),
    )
    args: Arguments = {
        "src": ctx.read(scores),
        "fields": ctx.read(fields),
        "regions": ctx.read(region),
        "dst": ctx.write(node.output),
    }
    ctx.emit("frame_mask", code, args, groups, threads)
