"""The passes that turn a file's graph into the few forms that the rest of litegpu knows."""

from __future__ import annotations

from ...graph import Graph
from ..remove_dead_nodes import remove_dead_nodes
from .check_graph import check_graph
from .check_support import check_support
from .compute_in_float import compute_in_float
from .count_before_where import count_before_where
from .expanding import expand
from .inline_composites import inline_composites
from .resolve_handles import resolve_handles
from .rewrite_list_writes import rewrite_list_writes
from .rewrite_recurrent import INTEGER_CELL, cell_in_steps, rewrite_recurrent
from .rewrite_stablehlo import rewrite_stablehlo
from .rewrite_transpose_bias import rewrite_transpose_bias
from .split_activations import split_activations
from .thread_host_state import thread_host_state
from .thread_variables import thread_variables


def lower(graph: Graph, expose_variables: bool = False) -> Graph:
    """A graph without composites, handles, fused activations or halves, for any shapes. Integers are exact.

    With `expose_variables`, each variable tensor is appended to the inputs, and its new value to the
    outputs, rather than kept as state.
    """
    check_support(graph)
    check_graph(graph)
    return _lower(resolve_handles(inline_composites(rewrite_stablehlo(graph))), expose_variables)


def _lower(graph: Graph, expose_variables: bool = False) -> Graph:
    nodes = [n.like(subgraphs=tuple(map(_lower, n.subgraphs))) if n.subgraphs else n for n in graph.nodes]
    graph = rewrite_transpose_bias(graph.with_nodes(nodes))
    graph = rewrite_recurrent(graph)
    graph = rewrite_list_writes(graph)
    graph = count_before_where(graph)
    graph = thread_variables(graph, expose_variables)
    graph = thread_host_state(graph)
    graph = compute_in_float(graph, spare_integers=True)
    return remove_dead_nodes(split_activations(graph))


def without_integer_arithmetic(graph: Graph) -> Graph:
    """A lowered graph in which quantised operators work on floats, and round after each. Results may be a step off."""
    nodes = [node.like(subgraphs=tuple(map(without_integer_arithmetic, node.subgraphs))) for node in graph.nodes]
    graph = expand(graph.with_nodes(nodes), lambda node: node.op == INTEGER_CELL, cell_in_steps)
    return remove_dead_nodes(split_activations(compute_in_float(graph, spare_integers=False)))
