"""The optional passes, which make a specialised graph quicker and leave its results as they are."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...backend.info import GpuInfo
from ...graph import Graph, Node
from ..remove_dead_nodes import remove_dead_nodes
from .fold_affine import fold_affine
from .fold_layer_norms import fold_layer_norms
from .fold_padding import fold_padding
from .fold_row_norms import fold_row_norms
from .fuse_attention import fuse_attention
from .fuse_normalization import fuse_normalization
from .fuse_rotary import fuse_rotary
from .fuse_scatters import fuse_scatters
from .fuse_shortcuts import fuse_shortcuts
from .fuse_squeeze_excite import fuse_squeeze_excite
from .keep_precision import keep_precision
from .mark_reused import mark_reused
from .merge_duplicates import merge_duplicates
from .merge_projections import merge_projections
from .merge_slices import merge_slices
from .open_concatenations import open_concatenations
from .remove_no_ops import remove_no_ops
from .sink_transposes import sink_transposes
from .skip_half_roundings import skip_half_roundings


def optimize(graph: Graph, info: GpuInfo, half: bool = False, shapes_vary: bool = False) -> Graph:
    """The inputs stay the same tensors. The outputs keep their number, order, shapes and types."""
    graph = _optimize(mark_reused(graph), info, half)
    # All shapes share their weights, and at another this might not apply.
    return fold_layer_norms(graph) if half and info.matrix_lanes and not shapes_vary else graph


def _optimize(graph: Graph, info: GpuInfo, half: bool) -> Graph:
    passes: list[Callable[[Graph], Graph]] = [
        remove_dead_nodes,
        *[skip_half_roundings] * half,
        merge_slices,
        remove_no_ops,
        fuse_scatters,
        # Before transpositions move into its arithmetic; its scale and shift may then be folded.
        fuse_normalization,
        fuse_rotary,
        sink_transposes,
        fold_padding,
        # Folded padding leaves transpositions and reshapes next to each other.
        sink_transposes,
        remove_no_ops,
        open_concatenations,
        partial(fold_affine, half=half),
        fuse_shortcuts,
        fuse_attention,
        merge_projections,
        fold_row_norms,
        partial(fuse_squeeze_excite, info=info),
        merge_duplicates,
    ]
    graph = graph.with_nodes([_with_optimized_subgraphs(node, info, half) for node in graph.nodes])
    for optional_pass in passes:
        graph = optional_pass(graph)
    return keep_precision(graph) if half else graph


def _with_optimized_subgraphs(node: Node, info: GpuInfo, half: bool) -> Node:
    if node.op not in ("WHILE", "IF"):
        return node
    return node.like(subgraphs=tuple(_optimize(subgraph, info, half) for subgraph in node.subgraphs))
