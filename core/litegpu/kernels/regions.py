"""Points to regions and back. They are few, so these kernels are written for short chains of loads."""

from __future__ import annotations

import math

from ..backend.shader import SharedArray
from ..codegen.kernel import Arguments
from ..graph import Node
from ..ops.frames import REGION_FIELDS
from ..ops.regions import HEAT_REACH, LEAST_HEAT
from .frames import REGION
from .toolkit.context import Lowering
from .toolkit.registry import kernel
from .toolkit.template import fill

_THREADS = 32

_POINT = """
    int subject = out_index / {each};
    int point = out_index % {each} / {values};
    int column = out_index % {values};
    float x = args.src.Read(subject, point, 0) / {unit_x};
    float y = args.src.Read(subject, point, 1) / {unit_y};
    value_0 = args.src.Read(out_index);
"""

_PROJECT = """
    {point}
    {region}
    float u = (x - 0.5f) * wide;
    float v = (y - 0.5f) * high;
    if (column == 0) value_0 = centre_x + u * turn_cos - v * turn_sin;
    if (column == 1) value_0 = centre_y + u * turn_sin + v * turn_cos;
    if (column == 2) value_0 *= wide / {unit_z};
"""

_REFINE = """
    {point}
    if (column < 2 && x > -1.0f && x < float({width}) && y > -1.0f && y < float({height})) {
      float total = 0.0f;
      float moment = 0.0f;
      float hottest = 0.0f;
      UNROLL for (int tap = 0; tap < {side} * {side}; tap++) {
        int i = int(x) + tap % {side} - {reach};
        int j = int(y) + tap / {side} - {reach};
        float warmth = logistic(args.heat.Read(subject, clamp(j, 0, {height} - 1), clamp(i, 0, {width} - 1), point));
        if (i < 0 || i >= {width} || j < 0 || j >= {height}) warmth = 0.0f;
        total += warmth;
        moment += warmth * (column == 0 ? float(i) * {unit_x} : float(j) * {unit_y});
        hottest = max(hottest, warmth);
      }
      if (hottest >= {least}) value_0 = moment / total;
    }
"""

# A work group for each subject. Places are measured from the line's start, which is exact for an empty subject.
_AROUND = """
    float start_x = args.src.Read(GROUP_ID, {start}, 0);
    float start_y = args.src.Read(GROUP_ID, {start}, 1);
    float line_x = ({ends_x}) / float({ends});
    float line_y = ({ends_y}) / float({ends});
    float span = sqrt(line_x * line_x + line_y * line_y);
    float along_x = span > 0.0f ? line_x / span : 1.0f;
    float along_y = span > 0.0f ? line_y / span : 0.0f;
    float turn_cos = along_x * {cos} - along_y * {sin};
    float turn_sin = along_x * {sin} + along_y * {cos};
    float axis_cos = {turned} ? turn_cos : 1.0f;
    float axis_sin = {turned} ? turn_sin : 0.0f;
    vec4 reach = vec4(-3e38f);
    for (int point = LOCAL_ID; point < {members}; point += {threads}) {
      float dx = args.src.Read(GROUP_ID, point, 0) - start_x;
      float dy = args.src.Read(GROUP_ID, point, 1) - start_y;
      float u = dx * axis_cos + dy * axis_sin;
      float v = dy * axis_cos - dx * axis_sin;
      reach = max(reach, vec4(-u, -v, u, v));
    }
    reaches[LOCAL_ID] = reach;
    BARRIER;
    if (LOCAL_ID == 0) {
      for (int i = 1; i < {threads}; i++) reach = max(reach, reaches[i]);
      if ({circle}) reach = vec4(span);
      float wide = reach.z + reach.x;
      float high = reach.w + reach.y;
      float u = (reach.z - reach.x) * 0.5f;
      float v = (reach.w - reach.y) * 0.5f;
      args.dst.Write(start_x + u * axis_cos - v * axis_sin - turn_sin * high * {shift}, GROUP_ID, 0);
      args.dst.Write(start_y + u * axis_sin + v * axis_cos + turn_cos * high * {shift}, GROUP_ID, 1);
      args.dst.Write(({square} ? max(wide, high) : wide) * {scale}, GROUP_ID, 2);
      args.dst.Write(({square} ? max(wide, high) : high) * {scale}, GROUP_ID, 3);
      args.dst.Write(turn_cos, GROUP_ID, 4);
      args.dst.Write(turn_sin, GROUP_ID, 5);
    }
"""

# The group loads the regions, one thread chooses among them, and the group writes the choice.
_MERGE = """
    for (int i = LOCAL_ID; i < {all} * {fields}; i += {threads}) {
      int first = min(i, {slots} * {fields} - 1);
      int second = max(i - {slots} * {fields}, 0);
      regions[i] = i == first ? args.tracked.Read(first) : args.found.Read(second);
    }
    float overlap = args.overlap.Read(0);
    BARRIER;
    for (int i = LOCAL_ID; i < {all}; i += {threads}) {
      float x = regions[i * {fields}];
      float y = regions[i * {fields} + 1];
      float wide = regions[i * {fields} + 2];
      float high = regions[i * {fields} + 3];
      boxes[i] = vec4(x, y, x, y) + vec4(-wide, -high, wide, high) * 0.5f;
      kept[i] = wide > 0.0f ? 1 : 0;
    }
    BARRIER;
    if (LOCAL_ID == 0) {
      for (int later = {first_to_check}; later < {all}; later++) {
        for (int earlier = 0; earlier < later; earlier++) {
          if (kept[earlier] == 1 && box_overlap(boxes[earlier], boxes[later], UNKNOWN_ZERO) > overlap) {
            kept[{loser}] = 0;
          }
        }
      }
      int count = 0;
      for (int i = 0; i < {all}; i++) {
        if (kept[i] == 1) {
          kept[count] = i;
          count++;
        }
      }
      for (int i = count; i < {slots}; i++) kept[i] = -1;
    }
    BARRIER;
    for (int i = LOCAL_ID; i < {slots} * {fields}; i += {threads}) {
      int source = kept[i / {fields}];
      args.dst.Write(source < 0 ? 0.0f : regions[max(source, 0) * {fields} + i % {fields}], i);
    }
"""


def _point(node: Node, unit_x: float, unit_y: float) -> str:
    _, points, values = node.output.shape
    return fill(_POINT, each=points * values, values=values, unit_x=float(unit_x), unit_y=float(unit_y))


def _truth(value: object) -> str:
    return "true" if value else "false"


@kernel("PROJECT_POINTS")
def project_points(ctx: Lowering, node: Node) -> None:
    points, regions = node.present_inputs
    unit_x, unit_y, unit_z = [*node.attrs["units"], 1][:3]
    region = fill(REGION, "subject" if regions.shape[0] > 1 else "0")
    body = fill(_PROJECT, point=_point(node, unit_x, unit_y), region=region, unit_z=float(unit_z))
    args: Arguments = {"src": ctx.read(points), "regions": ctx.read(regions), "dst": ctx.write(node.output)}
    ctx.emit_per_element("project_points", body, args, reads=9)


@kernel("REFINE_POINTS")
def refine_points(ctx: Lowering, node: Node) -> None:
    points, heat = node.present_inputs
    (height, width), side = heat.shape[1:3], 2 * HEAT_REACH + 1
    unit_x, unit_y = node.attrs["units"][0] / width, node.attrs["units"][1] / height
    sizes = {"width": width, "height": height, "side": side, "reach": HEAT_REACH}
    body = fill(_REFINE, point=_point(node, unit_x, unit_y), unit_x=unit_x, unit_y=unit_y, least=LEAST_HEAT, **sizes)
    args: Arguments = {"src": ctx.read(points), "heat": ctx.read(heat), "dst": ctx.write(node.output)}
    ctx.emit_per_element("refine_points", body, args, reads=side * side)


@kernel("REGIONS_AROUND")
def regions_around(ctx: Lowering, node: Node) -> None:
    attrs, points = node.attrs, node.input(0)
    ends_x, ends_y = (
        " + ".join(f"(args.src.Read(GROUP_ID, {end}, {axis}) - start_{name})" for end in attrs["ends"])
        for axis, name in enumerate("xy")
    )
    code = fill(
        _AROUND,
        start=attrs["start"],
        ends=len(attrs["ends"]),
        ends_x=ends_x,
        ends_y=ends_y,
        cos=math.cos(attrs["angle"]),
        sin=math.sin(attrs["angle"]),
        turned=_truth(attrs["extent"] == "turned"),
        circle=_truth(attrs["extent"] == "circle"),
        square=_truth(attrs["square"]),
        members=min(attrs["members"], points.shape[1]),
        shift=float(attrs["shift"]),
        scale=float(attrs["scale"]),
        threads=_THREADS,
    )
    args: Arguments = {"src": ctx.read(points), "dst": ctx.write(node.output)}
    ctx.emit("regions_around", code, args, points.shape[0], _THREADS, [SharedArray("vec4", "reaches", _THREADS)])


@kernel("MERGE_REGIONS")
def merge_regions(ctx: Lowering, node: Node) -> None:
    tracked, found, overlap = node.present_inputs
    slots, newest_wins = tracked.shape[0], node.attrs["newest_wins"]
    count = slots + found.shape[0]
    code = fill(
        _MERGE,
        all=count,
        slots=slots,
        fields=REGION_FIELDS,
        threads=_THREADS,
        first_to_check=1 if newest_wins else slots,
        loser="earlier" if newest_wins else "later",
    )
    args: Arguments = {"tracked": ctx.read(tracked), "found": ctx.read(found), "overlap": ctx.read(overlap)}
    shared = [
        SharedArray("float", "regions", count * REGION_FIELDS),
        SharedArray("vec4", "boxes", count),
        SharedArray("int", "kept", count),
    ]
    ctx.emit("merge_regions", code, args | {"dst": ctx.write(node.output)}, 1, _THREADS, shared)
