"""Replaces each composite by a copy of its decomposition.

x -> STABLEHLO_COMPOSITE{MUL, SUM} -> y      becomes      x -> MUL -> SUM -> y
"""

from __future__ import annotations

from ...graph import Graph, Node, Tensor


def inline_composites(graph: Graph) -> Graph:
    nodes: list[Node] = []
    aliases: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        subgraphs = tuple(map(inline_composites, node.subgraphs))
        if node.op != "STABLEHLO_COMPOSITE":
            nodes.append(node.like(subgraphs=subgraphs) if subgraphs else node)
            continue
        (body,) = subgraphs
        # Several composites may share one decomposition, so each gets tensors of its own.
        copies = dict(zip(body.inputs, node.present_inputs, strict=True))
        for inner in body.nodes:
            inputs = [t and copies.get(t, t) for t in inner.inputs]
            copies.update({t: t.like(index=-1) for t in inner.outputs if not t.is_variable})
            outputs = [copies.get(t, t) for t in inner.outputs]
            nodes.append(inner.like(inputs=inputs, outputs=outputs, origins=node.origins + inner.origins))
        aliases.update(zip(node.outputs, [copies.get(t, t) for t in body.outputs], strict=True))
    return graph.with_nodes(nodes, aliases)
