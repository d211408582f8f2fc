"""Judges each operator by itself, so that an error is charged to where it arises and not to all that follows.

    on the device:   x -> A -> a -> B -> b          with a and b made outputs
    on the CPU:      x -> A -> a',   a -> B -> b'   where B reads the device's a

Showing only the last result of each fused kernel keeps the fusion, and judges such kernels as wholes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..api import inspection
from ..api.conversion import spec_of
from ..api.model import Model
from ..graph import CUSTOM, Graph, Node, Origin, Tensor
from ..graph.walking import parts_first
from ..options import Options
from ..runtime.replay import DispatchInfo
from ..verify.exactness import exact_outputs
from ..verify.measures import FP16_LIMIT, FP32_LIMIT, QUANTIZED_LIMIT, Distance, relative_error, wrong_share
from ..verify.reference import Arrays, cpu_results
from ..verify.subject import Subject, as_model, real_values
from ..verify.twin import rounds_activations

_READS_ONLY_SHAPES = {"SHAPE", "RANK"}
# A result that cancels to below this share of its operands is rounding noise, and is not held to its own size.
_CANCELLATION = 1e-2


@dataclass(frozen=True)
class Finding:
    """How right the operators are that lead from values on show to `tensor`."""

    operators: tuple[Origin, ...]
    tensor: Tensor
    distance: Distance
    # The largest finite magnitude in the CPU's result; 0 unless it is a float.
    peak: float


@dataclass(frozen=True)
class Probe:
    # In the order in which the operators run.
    findings: list[Finding]
    # The model's own outputs in this run, for each call.
    outputs: list[Arrays]
    # Whether quantised operators may have been computed in floats.
    in_floats: bool

    @property
    def first_wrong(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.distance.wrong), None)


def probe(
    subject: Subject,
    calls: Sequence[Arrays],
    options: Options,
    use_litert: bool,
    fused: Sequence[DispatchInfo] | None = None,
) -> Probe:
    """With `fused`, the dispatches of the model as it normally runs, it judges those. Else each operator, unfused."""
    graph = subject.graph
    varying = _varying(graph)
    shown = [tensor for node in graph.nodes for tensor in _comparable(node) if tensor in varying]
    if fused is not None:
        hidden = _inside_kernels(graph, fused)
        shown = [tensor for tensor in shown if tensor not in hidden]
    everything = list(dict.fromkeys(shown + graph.outputs))
    with Model(as_model(Graph(graph.nodes, graph.inputs, everything)), options, fused is not None) as model:
        in_floats = inspection.rounds_through_floats(model)
        values = [dict(zip(graph.inputs + everything, [*inputs, *model(*inputs)], strict=True)) for inputs in calls]
    outputs = [[each[tensor] for tensor in graph.outputs] for each in values]
    if not shown:
        return Probe([], outputs, in_floats)

    read = {tensor for node in graph.nodes for tensor in node.present_inputs}
    stand_ins = {t: t.like(shape=values[0][t].shape, shape_signature=None) for t in shown if t in read}
    nodes = [node.like(inputs=[t and stand_ins.get(t, t) for t in node.inputs]) for node in graph.nodes]
    cut = Graph(nodes, [*graph.inputs, *stand_ins.values()], shown)
    fed = [[each[tensor] for tensor in [*graph.inputs, *stand_ins]] for each in values]
    cpu = cpu_results(cut, fed, use_litert)
    paths = [*cpu.paths.values(), *filter(None, [cpu.defining])]
    exact = exact_outputs(cut) if cpu.defining and not in_floats else [False] * len(shown)

    findings, producers = [], graph.producers()
    hidden = (varying - set(shown)) & producers.keys()
    for position, tensor in enumerate(shown):
        span = list(parts_first([producers[tensor]], lambda n: [producers[t] for t in n.present_inputs if t in hidden]))
        distances, peak = [], 0.0
        for call, known in enumerate(values):
            wanted = [path[call][position] for path in paths]
            operands = [known[t] for node in span for t in node.present_inputs if t in known]
            if exact[position] and tensor.quant:
                distances.append(Distance(_steps_apart(known[tensor], wanted[-1]), 0, "steps"))
            else:
                fp16 = options.precision_loss_allowed
                distances.append(_distance(span, tensor, known[tensor], wanted, operands, fp16))
            peak = max(peak, peak_of(wanted[0]))
        worst = max(distances, key=lambda each: each.severity)
        findings.append(Finding(tuple(sorted(o for node in span for o in node.origins)), tensor, worst, peak))
    return Probe(findings, outputs, in_floats)


def peak_of(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind == "f" else 0.0


def _comparable(node: Node) -> list[Tensor]:
    """Each engine has its own form for handles and for pooling indices, so only what is made of them is judged."""
    outputs = node.outputs[:1] if node.op == f"{CUSTOM}MaxPoolingWithArgmax2D" else node.outputs
    return [tensor for tensor in outputs if tensor.dtype.kind != "O"]


def _varying(graph: Graph) -> set[Tensor]:
    """What depends on the inputs' values or on state. The rest is folded before anything runs."""
    found = set(graph.inputs)
    for node in graph.nodes:
        fed = any(tensor in found or tensor.is_variable for tensor in node.present_inputs)
        if (fed and node.op not in _READS_ONLY_SHAPES) or node.op == "READ_VARIABLE" or node.subgraphs:
            found.update(node.outputs)
    return found


def _inside_kernels(graph: Graph, dispatches: Sequence[DispatchInfo]) -> set[Tensor]:
    """The results that only their own kernel reads, or that are views for which none runs."""
    kernels: dict[Origin, set[int]] = {}
    for number, dispatch in enumerate(dispatches):
        for origin in dispatch.origins:
            kernels.setdefault(origin, set()).add(number)

    def of(node: Node) -> set[int]:
        return {number for origin in node.origins for number in kernels.get(origin, ())}

    readers = graph.readers()
    return {
        tensor
        for node in graph.nodes
        for tensor in node.outputs
        if tensor not in graph.outputs and all(of(node) & of(reader) for reader in readers[tensor])
    }


def _steps_apart(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.abs(want.astype(np.int64) - got).max(initial=0)) if got.shape == want.shape else np.nan


def _distance(
    span: list[Node], tensor: Tensor, got: np.ndarray, wanted: Arrays, operands: Arrays, fp16: bool
) -> Distance:
    """The device may side with any of the CPU paths in `wanted`."""
    spec, inner = spec_of(tensor), [each for node in span for each in Graph([node], [], []).walk()]
    if spec.scale is None and got.dtype.kind not in "fc":
        exact = len(inner) == 1
        return Distance(min(wrong_share(got, w) for w in wanted), 0.0 if exact else 1e-3, "share of wrong elements")
    has_state = any(t.is_variable for node in inner for t in node.present_inputs)
    if spec.scale is not None and len(inner) == 1 and not has_state:
        if any(want.shape != got.shape for want in wanted):
            return Distance(np.nan, 1, "steps")
        steps = [want.astype(np.int64) - got for want in wanted]
        spread = np.abs(steps[0] - steps[-1]).max(initial=0)
        # LiteRT's 16-bit kernels use tables that are coarser than their steps.
        usual = 1 if got.itemsize == 1 else 128
        return Distance(float(np.abs(steps).min(axis=0).max(initial=0)), float(usual + spread), "steps")

    rounds = any(map(rounds_activations, inner))
    limit = QUANTIZED_LIMIT if rounds else FP16_LIMIT if fp16 else FP32_LIMIT
    if tensor.dtype == np.float16:
        limit = max(limit, 10 * FP32_LIMIT)
    got, *wanted = (real_values(array, spec) for array in (got, *wanted))
    least = spec.scale / QUANTIZED_LIMIT if spec.scale else _CANCELLATION * min([1.0, *map(peak_of, operands)])
    errors = [relative_error(got, want, least) for want in wanted]
    return Distance.widened(float(np.fmin.reduce(errors)), limit, relative_error(wanted[-1], wanted[0], least))
