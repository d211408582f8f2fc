"""What attention's kernels share: the operands, the keys that a group visits, and what becomes of its sums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.functions import define_function
from ...codegen.kernel import Arguments
from ...codegen.selectors import literal
from ...descriptors import Layout, View
from ...graph import Node
from ...graph.sizes import divides, typical
from ..toolkit.context import Lowering
from ..toolkit.expression import materialise
from ..toolkit.template import ceil_div, digits, each_lane, fill
from ..toolkit.viewing import transpose

# Below any score, and finite, so that a part that meets no key has weight 0.
LOWEST = literal(-3.4028234663852886e38)
# How far a score may pass the peak that its row keeps. Its exponential fits a half.
HEADROOM = 8.0

define_function("""
    uint half_pair(uint a, uint b, int side) {
      return side == 0 ? (a & 65535u) | (b << 16) : (a >> 16) | (b & 4294901760u);
    }""")
define_function("uint word_of(uvec4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }")

# The parts take tiles in turn, so that each has its share of however few are filled.
_PLACE = """
    int batch = {0};
    int first_query = {1} * {rows};
    int part = {2};
    int first_key = {first_key};
    int end_key = {end_key};
    {narrow}
    int first_tile = first_key / {tile} + part;
    int end_tile = (end_key + {tile} - 1) / {tile};
"""

_NARROW = """
    UNROLL for (int row = 0; row < {rows}; row++) {
      int query = min(first_query + row, {queries} - 1);
      first_key = min(first_key, args.spans.Read(batch, query, 0));
      end_key = max(end_key, args.spans.Read(batch, query, 1));
    }
"""

_FINISH = """
    if (query < {queries} && column{past} < {width}) {
      int out_index = ({out_row}) * {width} + column{past};
      {type} result = total{lane} / weight;
      $inplace_update:result$
      args.dst.Write{suffix}(result, out_index);
    }
"""

_HAND_ON = """
    if (query < {queries} && column < {width}) {
      int place = part * {all_rows} + {out_row};
      args.sums.Write4(total, place * {width4} * 4 + column);
      if (column == 0) args.scales.Write4(vec4(peak, weight, 0.0f, 0.0f), place * 4);
    }
"""


class Usual(NamedTuple):
    batches: int
    queries: int
    keys: int


@dataclass
class Attention:
    ctx: Lowering
    node: Node

    def __post_init__(self) -> None:
        self.q, self.k, self.v = (self.node.input(position) for position in range(3))
        (self.batches, self.queries, self.depth), (_, self.keys, self.width) = self.q.shape, self.v.shape
        # What choices go by, where sizes vary.
        self.usual = Usual(*map(typical, (self.batches, self.queries, self.keys)))
        self.lanes = 4 if self.width % 4 == 0 else 1

    def arguments(self) -> Arguments:
        """The mask and its spans, where it has them."""
        ctx, node, args = self.ctx, self.node, {}
        layout, shape = Layout(node.attrs["mask_runs"]), (self.batches, self.queries)
        if mask := node.optional(3):
            view = View(materialise(ctx, mask).storage, layout)
            args["mask"] = ctx.read(ctx.alias(mask, (*shape, self.keys), view))
        if spans := node.optional(4):
            axes = layout.by_axis((self.batches * self.queries, self.keys))
            assert axes is not None
            rows = Layout.of([*((size, 2 * stride // self.keys) for size, stride in axes[0]), (2, 1)])
            args["spans"] = ctx.read(ctx.alias(spans, (*shape, 2), View(materialise(ctx, spans).storage, rows)))
        return dict(args)

    def place(self, rows: int, tile: int, parts: int, group: str = "GROUP_ID") -> tuple[str, int]:
        """Declares a group's `batch`, `first_query` and `part`, and its `first_tile` and `end_tile` of keys.

        Also gives the number of groups.
        """
        counts = (self.batches, ceil_div(self.queries, rows), parts)
        spanned = self.node.optional(4) is not None
        narrow = fill(_NARROW, rows=rows, queries=self.queries) if spanned else ""
        first, end = (self.keys, 0) if spanned else (0, self.keys)
        code = fill(_PLACE, *digits(group, counts), rows=rows, tile=tile, first_key=first, end_key=end, narrow=narrow)
        return code, counts[0] * counts[1] * parts

    def mask_at(self, query: str, key: str) -> str:
        """A vec4 of the mask from `key`, a multiple of 4 that may lie past the end."""
        if self.node.optional(3) is None:
            return "vec4(0.0f)"
        query = f"min({query}, {self.queries - 1})"
        if divides(4, self.keys):
            return f"args.mask.Read4<float>(batch, {query}, min({key}, {self.keys - 4}))"
        lanes = (f"args.mask.Read<float>(batch, {query}, min({key} + {i}, {self.keys - 1}))" for i in range(4))
        return f"vec4({', '.join(lanes)})"

    def along_keys(self) -> tuple[str, Arguments]:
        """Eight halves of the values' `column`, from `key`, a multiple of 8 that may lie past the end."""
        args: Arguments = {"values": self.ctx.read(transpose(self.ctx, self.v, (0, 2, 1)))}
        if divides(8, self.keys):
            return f"args.values.ReadHalf8(batch, column, min(key, {self.keys - 8}))", args
        lanes = [f"args.values.Read(batch, column, min(key + {i}, {self.keys - 1}))" for i in range(8)]
        return f"pack_half8(vec4({', '.join(lanes[:4])}), vec4({', '.join(lanes[4:])}))", args

    def adjust(self, key: str, tile: int) -> str:
        """Makes scores of the products in `vec4 score`, given `vec4 mask`. Keys come in whole `tile`s."""
        return self.scaling() if divides(tile, self.keys) else f"{self.scaling()}\n{self.cut(key)}"

    def scaling(self) -> str:
        """As `adjust`, for keys that all exist."""
        attrs = self.node.attrs
        lines = [f"score *= {literal(float(attrs['scale']))};"]
        for lane in each_lane(4):
            if attrs["cap"]:
                lines.append(f"score{lane} = hyperbolic_tangent(score{lane}) * {literal(float(attrs['cap']))};")
            if attrs["masked_score"] is not None:
                lines.append(f"if (mask{lane} == 0.0f) score{lane} = {literal(float(attrs['masked_score']))};")
            elif self.node.optional(3):
                lines.append(f"score{lane} += mask{lane};")
        return "\n".join(lines)

    def cut(self, key: str) -> str:
        """Takes all weight from the lanes of `score` that lie past the last key."""
        lanes, nothing = enumerate(each_lane(4)), literal(float("-inf"))
        return "\n".join(f"if ({key} + {position} >= {self.keys}) score{lane} = {nothing};" for position, lane in lanes)

    def ending(self, parts: int) -> str:
        """Takes `vec4 total` for `query` from `column`, whose terms have the sum `weight` when `peak` counts as 1."""
        outer, length, heads, _ = self.node.output.shape
        places = Layout.of([(outer, length * heads), (heads, 1), (length, heads)])
        out_row = places.address((self.batches, self.queries), ["batch", "query"])
        common: dict[str, str | int] = {"queries": self.queries, "width": self.width, "out_row": out_row}
        if parts > 1:
            return fill(_HAND_ON, all_rows=self.batches * self.queries, width4=ceil_div(self.width, 4), **common)
        if self.lanes == 4:
            return fill(_FINISH, past="", lane="", type="vec4", suffix="4", **common)
        lanes = enumerate(each_lane(4)[: self.width])
        return "\n".join(
            fill(_FINISH, past=f"+ {i}", lane=lane, type="float", suffix="", **common) for i, lane in lanes
        )
