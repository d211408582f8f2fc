"""MediaPipe's crops around landmarks, and sampling an image at computed places."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..graph import Node, constant
from ..ops.warping import CROP_MATRIX, RESAMPLER, TRANSFORM_IMAGE, TRANSFORM_POINTS, crop_of
from .toolkit.context import Lowering
from .toolkit.picking import emit_picked
from .toolkit.registry import kernel
from .toolkit.template import digits, fill

# A thread makes a row. `box` holds the least x and y, and minus the largest.
_CROP_MATRIX = """
    int batch = out_index / 16;
    float run = args.points.Read(batch, {right}, 0) - args.points.Read(batch, {left}, 0);
    float rise = args.points.Read(batch, {right}, 1) - args.points.Read(batch, {left}, 1);
    float angle = {angle} - angle_of(rise, run);
    float c = cosine(angle);
    float s = sine(angle);
    vec4 box = vec4(1e37f);
    for (int k = 0; k < {count}; k++) {
      int point = args.subset.Read(k);
      float x = args.points.Read(batch, point, 0);
      float y = args.points.Read(batch, point, 1);
      box = min(box, vec4(c * x - s * y, s * x + c * y, s * y - c * x, -s * x - c * y));
    }
    int row = out_index / 4 % 4;
    float from_x = row == 0 ? c : -s;
    float from_y = row == 0 ? s : c;
    float across = from_x * (-box.z - box.x) * {scale_x};
    float down = from_y * (-box.w - box.y) * {scale_y};
    float corner = 0.5f * (from_x * (box.x - box.z) + from_y * (box.y - box.w) - across - down);
    value_0 = vec4(across / {width}, down / {height}, 0.0f, corner);
    if (row > 1) value_0 = vec4(0.0f, 0.0f, float(3 - row), float(row - 2));
"""

_POINT = """
    vec4 row = args.matrix.Read4({0} * 16 + min({2}, 1) * 4);
    picked = row.x * args.points.Read({0}, {1}, 0) + row.y * args.points.Read({0}, {1}, 1) + row.w;
    if ({2} == 2) picked = args.points.Read(at);
"""

_BY_MATRIX = """
    vec4 centre = vec4(float({2}) + 0.5f, float({1}) + 0.5f, 0.0f, 1.0f);
    float x = dot(args.places.Read4({0} * 16), centre) - 0.5f;
    float y = dot(args.places.Read4({0} * 16 + 4), centre) - 0.5f;
    bool inside = x >= 0.0f && y >= 0.0f && x <= float({width} - 1) && y <= float({height} - 1);
"""

_BY_GRID = """
    float x = args.places.Read((at / {channels}) * 2);
    float y = args.places.Read((at / {channels}) * 2 + 1);
    bool inside = x > -1.0f && y > -1.0f && x < float({width}) && y < float({height});
"""

_SAMPLE = """
    picked = VALUE(0.0f);
    if (inside && !either_nan(x, y)) {
      UNROLL for (int corner = 0; corner < 4; corner++) {
        int column = int(floor(x)) + (corner & 1);
        int row = int(floor(y)) + (corner >> 1);
        float weight = (1.0f - abs(x - float(column))) * (1.0f - abs(y - float(row)));
        if (uint(column) < uint({width}) && uint(row) < uint({height})) {
          picked += args.image.ReadValue({0}, row, column, {3}) * weight;
        }
      }
    }
"""


@kernel(CROP_MATRIX, limits="version 2")
def crop_matrix(ctx: Lowering, node: Node) -> None:
    crop = crop_of(node)
    ctx.check_trips(len(crop.subset))
    body = fill(
        _CROP_MATRIX,
        left=crop.left,
        right=crop.right,
        angle=crop.angle,
        count=len(crop.subset),
        scale_y=crop.scale[0],
        scale_x=crop.scale[1],
        height=float(crop.size[0]),
        width=float(crop.size[1]),
    )
    subset = ctx.read(constant(crop.subset, np.int32))
    args: Arguments = {"points": ctx.read(node.input(0)), "subset": subset, "dst": ctx.write(node.output)}
    ctx.emit_per_element("crop_matrix", body, args, lanes=4, reads=0)


@kernel(TRANSFORM_POINTS, limits="version 2")
def transform_points(ctx: Lowering, node: Node) -> None:
    points, matrix = map(ctx.read, node.present_inputs)
    args: Arguments = {"points": points, "matrix": matrix, "dst": ctx.write(node.output)}
    emit_picked(ctx, "transform_points", fill(_POINT, *digits("at", node.output.shape)), args, in_fours=False, reads=4)


@kernel(RESAMPLER)
@kernel(TRANSFORM_IMAGE, limits="version 2")
def sample(ctx: Lowering, node: Node) -> None:
    _, height, width, channels = node.input(0).shape
    image, places = map(ctx.read, node.present_inputs)
    template = (_BY_GRID if node.op == RESAMPLER else _BY_MATRIX) + _SAMPLE
    body = fill(template, *digits("at", node.output.shape), height=height, width=width, channels=channels)
    args: Arguments = {"image": image, "places": places, "dst": ctx.write(node.output)}
    emit_picked(ctx, "sample", body, args, in_fours=channels % 4 == 0, reads=6)
