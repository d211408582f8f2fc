"""The graph of each partition, and what may cross between them."""

from __future__ import annotations

from ..errors import UnsupportedError
from ..graph import Graph, Tensor
from ..graph.walking import parts_first
from ..passes.inference import describe
from ..runtime.gl_binding import GlBindings
from .claiming import Claims, position_of


def cut(graph: Graph, claims: Claims) -> list[Graph]:
    """One graph for each of `claims.subsets`. Variable tensors are not among its inputs."""
    by_position = {position_of(node): node for node in graph.nodes}
    order = {node: place for place, node in enumerate(graph.nodes)}
    folded = {tensor: node for node in claims.constant for tensor in node.outputs}
    # LiteRT puts every constant node in the first partition; weights must not travel from there as inputs.
    private = folded.keys() - set(graph.outputs)
    parts = []
    for subset in claims.subsets:
        own = [by_position[position] for position in subset.nodes]
        nodes = parts_first(own, lambda node: [folded[t] for t in node.present_inputs if t in folded])
        part = Graph(sorted(nodes, key=order.__getitem__), [], [])
        made = {tensor.index: tensor for tensor in part.producers()}
        part.inputs = [t for t in part.readers() if not (t.index in made or t.is_constant or t.is_variable)]
        part.outputs = [made[index] for index in subset.outputs if made[index] not in private]
        parts.append(part)
    return parts


def check_bindings(bindings: GlBindings, graph: Graph, claims: Claims, parts: list[Graph]) -> None:
    """LiteRT's copy of a bound tensor is never filled or read, so nothing may depend on it."""
    bindings.check(graph)
    for node, reason in claims.left.items():
        for tensor in node.present_inputs + node.outputs:
            if tensor.index in bindings:
                raise _refusal(tensor, f"{describe(node)} uses it on the CPU ({reason})")
    made = graph.producers()
    for tensor in (tensor for part in parts for tensor in part.inputs):
        if tensor.index in bindings and tensor in made:
            raise _refusal(tensor, "an operator reads it after others have run on the CPU")


def _refusal(tensor: Tensor, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"a GL buffer cannot be bound to tensor {tensor.index}: {why}; leave it unbound, or use litegpu.Interpreter"
    )
