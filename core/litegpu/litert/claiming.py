"""Decides which of a subgraph's nodes to take from LiteRT, by planning each one alone for the device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..compiler import refusals
from ..errors import Error, ModelError
from ..graph import CUSTOM, Graph, Node, Origin, Tensor
from ..kernels.toolkit.registry import CPU_ONLY, KERNELS
from ..ops import OPS
from ..passes import DynamicShape, lower, specialize
from ..passes.required.check_support import reachable
from ..runtime.engine import Engine
from ..runtime.stages import runs_on_host
from ..tflite.checks import sets_first_state
from .graph_reader import COMPOSITE, KEPT_BY_LITERT, ReadSubgraph
from .native import Subgraph, Subset

_KEPT = "LiteRT keeps control flow and resource variables; the operators inside are delegated"
_COMPOSITE_KEPT = "LiteRT keeps this composite, as {}; the operators inside are delegated"
_FEEDS_LITERT = "it makes a constant for an operator that LiteRT keeps"
_FIRST_STATE = "LiteRT gives a variable tensor its first value"
_SHARED_STATE = "several operators share a variable tensor, and partitions would change their order"
# These need no kernel at any shape, since they fold.
_FOLDS = ("SHAPE", "RANK", "ZEROS_LIKE", "RANGE", "BROADCAST_ARGS")


@dataclass
class Claims:
    subsets: list[Subset] = field(default_factory=list)
    # What LiteRT runs, and why.
    left: dict[Node, str] = field(default_factory=dict)
    # The nodes that follow from the file's constants alone. Each partition folds its own copy of them.
    constant: set[Node] = field(default_factory=set)

    @property
    def reasons(self) -> dict[Origin, str]:
        return {node.origins[0]: reason for node, reason in self.left.items()}

    @property
    def fallbacks(self) -> dict[Origin, str]:
        """Without what LiteRT keeps whatever the device, or only to call a subgraph."""
        reasons = {origin: reason for origin, reason in self.reasons.items() if origin.op != COMPOSITE}
        expected = (_KEPT, _FEEDS_LITERT, _FIRST_STATE)
        return {origin: reason for origin, reason in reasons.items() if reason not in expected}


def position_of(node: Node) -> int:
    return node.origins[0].position


def claim(subgraph: Subgraph, read: ReadSubgraph, engine: Engine) -> Claims:
    graph, claims = read.graph, Claims()
    trial = _Trial(engine, graph)
    constants = {tensor for tensor in graph.readers() if tensor.is_constant}
    for node in graph.nodes:
        if reason := _plain_refusal(node, read, engine) or _refusal_inside(node, read, engine):
            trial.skip(node)
        else:
            reason = trial.refusal(node)
            # NumPy may stand in only where LiteRT would fail.
            if reason and node in read.unresolved and engine.options.cpu_fallback:
                continue
        if reason:
            claims.left[node] = _COMPOSITE_KEPT.format(reason) if node.op == COMPOSITE else reason
        elif constants.issuperset(node.present_inputs) and trial.folded(node):
            claims.constant.add(node)
            constants.update(node.outputs)

    # XNNPACK takes weights only if it sees them being dequantised.
    readers = graph.readers()
    for node in reversed(graph.nodes):
        if node in claims.constant and any(each in claims.left for t in node.outputs for each in readers[t]):
            claims.left[node] = _FEEDS_LITERT

    claims.subsets = subgraph.preview([position_of(node) for node in graph.nodes if node not in claims.left])
    if _reorders_state(graph, claims.subsets):
        claims.left = dict.fromkeys(graph.nodes, _SHARED_STATE) | claims.left
        claims.subsets = []
    return claims


def _plain_refusal(node: Node, read: ReadSubgraph, engine: Engine) -> str:
    if node.op in KEPT_BY_LITERT:
        return _KEPT
    if sets_first_state(node):
        return _FIRST_STATE
    if node.op == "DELEGATE":
        return "another delegate has taken it"
    if node.op not in OPS:
        return f"litegpu lacks this {'custom ' if node.op.startswith(CUSTOM) else ''}operator"
    if node.op in CPU_ONLY:
        return CPU_ONLY[node.op]
    if node in read.unreadable:
        return read.unreadable[node]
    if any(tensor.dtype.kind == "O" for tensor in node.present_inputs + node.outputs):
        return "a GPU holds no strings, resources or variants"
    return "there is no usable GPU" if engine.device is None else ""


def _refusal_inside(node: Node, read: ReadSubgraph, engine: Engine) -> str:
    for inner in nodes_inside(node):
        if reason := _plain_refusal(inner, read, engine):
            return f"it holds {inner.op}" + f" ({reason})" * (reason != _KEPT)
    return ""


def nodes_inside(node: Node) -> list[Node]:
    """Those of a composite's decomposition, at any depth."""
    return [inner for body in node.subgraphs for graph in reachable(body) for inner in graph.nodes]


def _reorders_state(graph: Graph, subsets: Sequence[Subset]) -> bool:
    """LiteRT's partitioner does not know that an operator writes the variable tensors that it reads."""
    users = [{position_of(node) for node in nodes} for tensor, nodes in graph.readers().items() if tensor.is_variable]
    shared = [positions for positions in users if len(positions) > 1]
    return bool(subsets) and not all(any(positions <= set(subset.nodes) for subset in subsets) for positions in shared)


class _Trial:
    """Goes through the nodes in order, carrying shapes and folded values forward."""

    def __init__(self, engine: Engine, graph: Graph) -> None:
        self._engine = engine
        self._known = {t: t.like(data=np.empty(t.shape, t.dtype)) for t in graph.inputs if not t.size}
        # Tensors whose shapes in the file may be mere placeholders.
        self._unsure = {tensor for tensor in graph.inputs if tensor.shape_signature}
        self._verdicts: dict[Hashable, str] = {(): ""}

    def folded(self, node: Node) -> bool:
        return all(self._known.get(tensor, tensor).is_constant for tensor in node.outputs)

    def skip(self, node: Node) -> None:
        self._unsure.update(node.outputs)

    def refusal(self, node: Node) -> str:
        """Why the device cannot run `node`; empty if it can."""
        if not self._unsure.isdisjoint(node.present_inputs):
            self._unsure.update(node.outputs)
        seen = node.like(inputs=[tensor and self._known.get(tensor, tensor) for tensor in node.inputs])
        inputs = [t for t in dict.fromkeys(seen.present_inputs) if not t.is_constant and not t.is_variable]
        try:
            return self._plan(node, lower(Graph([seen], inputs, node.outputs), expose_variables=True))
        except Error as error:
            self.skip(node)
            return str(error)

    def _plan(self, node: Node, lowered: Graph) -> str:
        try:
            static = specialize(lowered, [tensor.shape for tensor in lowered.inputs], {})
        except DynamicShape as dynamic:
            self.skip(node)
            sizes = [tensor.size for tensor in dynamic.tensors]
            # Such a composite is several round trips anyway, and its operators are better judged one by one.
            if node.op == COMPOSITE or runs_on_host(lowered.nodes[dynamic.position], sizes):
                return "its output's shape depends on the data"
            return _refusal_at_any_shape(lowered)
        except ModelError:
            if self._unsure.isdisjoint(node.present_inputs):
                raise
            return _refusal_at_any_shape(lowered)
        for tensor, result in zip(node.outputs, static.outputs, strict=False):
            self._known[tensor] = tensor.like(shape=result.shape, value=result.value)
        form = tuple(map(_form, static.nodes))
        if form not in self._verdicts:
            self._verdicts[form] = self._ask_device(static)
        return self._verdicts[form]

    def _ask_device(self, static: Graph) -> str:
        # The passes may spell an operator out with others, but most need no such help.
        info, settings = self._engine.context.info, self._engine.settings()
        if not refusals(static, info, replace(settings, optimized=False, passes=())):
            return ""
        return next(iter(refusals(static, info, settings).values()), "")


def _form(node: Node) -> Hashable:
    """What decides whether a node has kernels: all but its float constants' values. Models repeat their blocks."""

    def of(tensor: Tensor) -> Hashable:
        integers = tensor.value.key if tensor.value and tensor.dtype.kind != "f" else None
        scales = tensor.quant and (tensor.quant.scale.shape, tensor.quant.axis, tensor.quant.block_size)
        return tensor.shape, tensor.dtype, tensor.is_constant, integers, scales

    return node.op, repr(node.attrs), tuple(t and of(t) for t in node.inputs), tuple(map(of, node.outputs))


def _refusal_at_any_shape(lowered: Graph) -> str:
    """What this lets through and the device then refuses runs in NumPy, and is reported."""
    for node in lowered.nodes:
        if node.op in _FOLDS:
            continue
        if node.op not in KERNELS:
            return "it has no GPU kernel"
        for tensor in node.present_inputs + node.outputs:
            if tensor.dtype.name not in KERNELS[node.op].types and tensor.dtype not in (np.int32, np.int64):
                return f"its GPU kernel does not take {tensor.dtype.name}"
    return ""
