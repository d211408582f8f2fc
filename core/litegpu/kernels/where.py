"""The coordinates of a tensor's true elements. No source depends on how many there are, so no count compiles anew."""

from __future__ import annotations

import numpy as np

from ..codegen.kernel import Arguments
from ..graph import Node, constant
from .toolkit.context import Lowering
from .toolkit.registry import NUMBERS, kernel
from .toolkit.template import ceil_div, digits, fill

_FIND = """
    int at = GROUP_ID * {threads} + LOCAL_ID;
    if (at < {size} && args.flags.Read(min(at, {size} - 1)) != 0) {
      int first = args.before.Read(at) * {rank};
      {writes}
    }
"""


@kernel("FIND_TRUE", types=NUMBERS)
def find_true(ctx: Lowering, node: Node) -> None:
    flags = node.input(0)
    ones, before = (ctx.scratch((flags.size,), np.int32) for _ in range(2))
    ctx.views[ones] = ctx.view(flags)
    ctx.lower(Node("CUMSUM", [ones, constant(0, np.int32)], [before], {"exclusive": True}))
    writes = [f"args.dst.Write({place}, first + {axis});" for axis, place in enumerate(digits("at", flags.shape))]
    args: Arguments = {"flags": ctx.read(ones), "before": ctx.read(before), "dst": ctx.write_indices(node.output)}
    threads = ctx.threads_for(flags.size)
    code = fill(_FIND, threads=threads, size=flags.size, rank=flags.rank, writes="\n".join(writes))
    ctx.emit("find_true", code, args, ceil_div(flags.size, threads), threads)
