"""SVDF: filters that remember their last few responses, and weigh them."""

from __future__ import annotations

from ..codegen.kernel import Arguments
from ..graph import Node
from .product import emit_matmul
from .recurrent import activation
from .toolkit.context import Lowering
from .toolkit.parallel_fold import SUM, Reduction, emit_reduction
from .toolkit.registry import kernel
from .toolkit.template import fill
from .toolkit.viewing import rearrange

_SHIFT = """
    bool newest = out_index % {memory} == {memory} - 1;
    value_0 = newest ? args.responses.Read(out_index / {memory}) : args.old.Read(min(out_index + 1, {last}));
"""

_WEIGH = "seen = args.history.Read(out_index * {length} + k) * args.weights.Read(out_index % {units} * {length} + k);"


@kernel("SVDF")
def svdf(ctx: Lowering, node: Node) -> None:
    features, bias, old = node.input(1), node.optional(3), node.input(4)
    (filters, memory), (batch, units) = node.input(2).shape, node.output.shape
    responses = ctx.scratch((batch, filters))
    matrix = rearrange(ctx, features, features.shape, (1, 0), (1, features.shape[1], filters))
    emit_matmul(ctx, "svdf_features", node.input(0), matrix, None, responses)

    history = node.outputs[1] if len(node.outputs) > 1 else ctx.scratch(old.shape)
    args: Arguments = {"responses": ctx.read(responses), "old": ctx.read(old), "dst": ctx.write(history)}
    ctx.emit_per_element("svdf_history", fill(_SHIFT, memory=memory, last=old.size - 1), args)

    length = filters // units * memory
    args = {"history": ctx.read(history), "weights": ctx.read(node.input(2))}
    finish = f"value_0 = {activation(node, 'total')};"
    if bias:
        args["bias"], finish = ctx.read(bias), f"total += args.bias.Read(out_index % {units});\n{finish}"
    load = fill(_WEIGH, length=length, units=units)
    emit_reduction(ctx, Reduction("svdf", SUM, "float", 1, length, load, args, False, finish), node.output)
