"""The coordinates of a tensor's true elements. No source depends on how many there are, so no count compiles anew."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..graph import Node, constant
from .toolkit.context import Lowering
from .toolkit.registry import NUMBERS, kernel
from .toolkit.template import digits, fill

_FIND = """
    if (args.flags.Read(at) != 0) {
      int first = args.before.Read(at) * {rank};
      {writes}
    }
"""


@kernel("FIND_TRUE", types=NUMBERS)
def find_true(ctx: Lowering, node: Node) -> None:
    flags = node.input(0)
    ones, before = (ctx.scratch((flags.size,), np.int32) for _ in range(2))
    ctx.share(ones, flags)
    ctx.lower(Node("CUMSUM", [ones, constant(0, np.int32)], [before], {"exclusive": True}))
    writes = [f"args.dst.Write({place}, first + {axis});" for axis, place in enumerate(digits("at", flags.shape))]
    args: Arguments = {"flags": ctx.read(ones), "before": ctx.read(before), "dst": ctx.write_indices(node.output)}
    ctx.emit_each("find_true", "at", flags.size, fill(_FIND, rank=flags.rank, writes="\n".join(writes)), args)
