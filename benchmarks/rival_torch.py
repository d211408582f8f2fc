"""A model in PyTorch, as its users would write it: fp16, channels last, and one CUDA graph with the pinned copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np
import torch
from contenders import Run
from filelock import FileLock
from torch._inductor.runtime.benchmarking import benchmarker
from torch.nn import functional

from litegpu.graph import Graph, Node, Tensor
from litegpu.passes import lower, specialize
from litegpu.passes.optional.fuse_normalization import fuse_normalization
from litegpu.passes.remove_dead_nodes import remove_dead_nodes
from litegpu.tflite import read_model

Layer = Callable[..., Any]

_PLAIN: dict[str, Layer] = {
    "ABS": torch.abs,
    "ADD": torch.add,
    "DIV": torch.div,
    "EMBEDDING_LOOKUP": functional.embedding,
    "GATHER_ND": lambda x, indices: x[indices.unbind(-1)],
    "LOGICAL_AND": torch.logical_and,
    "MAXIMUM": torch.maximum,
    "MUL": torch.mul,
    "RELU": torch.relu_,
    "RELU6": partial(functional.relu6, inplace=True),
    "SELECT_V2": torch.where,
    "SQRT": torch.sqrt,
}
# Their other inputs are options.
_UNARY = ("MEAN", "RESHAPE", "SLICE", "SUM", "TRANSPOSE")


def _as_written(graph: Graph) -> Graph:
    """Undoes what export does: pads go into their readers, and attention and layer norm are one call each."""
    graph = fuse_normalization(specialize(lower(graph), [tensor.shape for tensor in graph.inputs], {}))
    makers = {node.outputs[0]: node for node in graph.nodes}

    def made_by(tensor: Tensor, op: str) -> Node | None:
        return makers[tensor] if tensor in makers and makers[tensor].op == op else None

    def unreshaped(tensor: Tensor) -> Tensor:
        return unreshaped(node.input(0)) if (node := made_by(tensor, "RESHAPE")) else tensor

    def rewritten(node: Node) -> Node:
        first, rest = node.input(0), node.inputs[1:]
        if node.op == "RESHAPE":
            return node.like(inputs=[unreshaped(first), *rest])
        if "stride_h" in node.attrs and (pad := made_by(first, "PAD")):
            margins = tuple(pad.input(1).known.array()[1:3, 0].tolist())
            return node.like(inputs=[pad.input(0), *rest], attrs={**node.attrs, "margins": margins})
        if node.op == "BATCH_MATMUL" and (softmax := made_by(unreshaped(first), "SOFTMAX")):
            scores, masks = unreshaped(softmax.input(0)), []
            if masking := made_by(scores, "ADD"):
                scores, mask = unreshaped(masking.input(0)), masking.input(1)
                masks = [] if mask.is_constant and not mask.known.array().any() else [mask]
            return Node(
                "ATTENTION", [*map(unreshaped, [*makers[scores].present_inputs, node.input(1)]), *masks], node.outputs
            )
        return node

    return remove_dead_nodes(graph.with_nodes([rewritten(node) for node in graph.nodes]))


def _windowed(node: Node, function: Layer, size: tuple[int, ...]) -> Layer:
    attrs = node.attrs
    padding = attrs.get("margins") or [length // 2 * (attrs["padding"] == "SAME") for length in size]
    options = {"stride": (attrs["stride_h"], attrs["stride_w"]), "padding": tuple(padding)}
    return lambda *images: function(*map(_channels_second, images), **options).permute(0, 2, 3, 1)


def _channels_second(array: Any) -> Any:
    return array.permute(0, 3, 1, 2) if array.ndim == 4 else array


def _depthwise(x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    return functional.conv2d(x, weight, bias, groups=len(weight), **options)


def _layer(node: Node) -> Layer:
    attrs, shape = node.attrs, node.output.shape
    given = tuple(node.input(1).known.array().ravel().tolist()) if node.op in _UNARY and node.op != "RESHAPE" else ()
    match node.op:
        case "CONV_2D" | "DEPTHWISE_CONV_2D":
            return _windowed(node, functional.conv2d if node.op == "CONV_2D" else _depthwise, node.input(1).shape[1:3])
        case "MAX_POOL_2D":
            size = attrs["filter_height"], attrs["filter_width"]
            return _windowed(node, partial(functional.max_pool2d, kernel_size=size), size)
        case "FULLY_CONNECTED":
            return lambda x, *layer: functional.linear(x.reshape(*shape[:-1], -1), *layer)
        case "ATTENTION":
            # Its reader reshapes the result.
            attend = partial(functional.scaled_dot_product_attention, scale=1.0)
            return lambda q, k, v, *mask: attend(q, k.transpose(-1, -2), v, *mask)
        case "NORMALIZE" if attrs["centred"] and attrs["axes"] == (len(shape) - 1,):
            return partial(functional.layer_norm, normalized_shape=shape[-1:], eps=attrs["epsilon"])
        case "GELU":
            return partial(functional.gelu, approximate="tanh" if attrs["approximate"] else "none")
        case "CAST":
            return torch.Tensor.bool if node.output.dtype == bool else torch.Tensor.half
        case "CONCATENATION":
            return lambda *parts: torch.cat(parts, attrs["axis"])
        case "MEAN" | "SUM":
            return partial(torch.mean if node.op == "MEAN" else torch.sum, dim=given, keepdim=attrs["keep_dims"])
        case "RESHAPE":
            return lambda x: x.reshape(shape)
        case "TRANSPOSE":
            return lambda x: x.permute(given)
        case "SLICE":
            part = tuple(slice(start, start + size) for start, size in zip(given, shape, strict=True))
            return lambda x: x[part]
    if node.op not in _PLAIN:
        raise NotImplementedError(f"{node.op} has no translation to PyTorch")
    return _PLAIN[node.op]


def _narrowed(array: Any) -> Any:
    return array.half() if array.is_floating_point() else array


class _Network(torch.nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        operands = [node.present_inputs[: 1 if node.op in _UNARY else None] for node in graph.nodes]
        constants = {t: t.known.array() for each in operands for t in each if t.is_constant}
        constants |= {
            n.input(1): n.input(1).known.array().swapaxes(0, 3) for n in graph.nodes if n.op == "DEPTHWISE_CONV_2D"
        }
        self.constants = torch.nn.ParameterList(
            torch.nn.Parameter(_narrowed(torch.tensor(data.copy())), requires_grad=False) for data in constants.values()
        )
        slots = {t: slot for slot, t in enumerate([*graph.inputs, *constants, *(node.output for node in graph.nodes)])}
        self.steps = [
            (_layer(node), [slots[t] for t in each]) for node, each in zip(graph.nodes, operands, strict=True)
        ]
        self.results = [slots[tensor] for tensor in graph.outputs]

    def forward(self, *inputs: Any) -> list[Any]:
        values = [_narrowed(array) for array in inputs] + list(self.constants)
        for layer, operands in self.steps:
            values.append(layer(*[values[slot] for slot in operands]))
        return [values[slot].float() for slot in self.results]


@cache
def _tune_in_turns() -> None:
    """Processes compile side by side, but each has the card to itself while it times a kernel."""
    measure, lock = benchmarker.benchmark_gpu, FileLock(Path(gettempdir(), "litegpu-torch-tuning.lock"))

    def alone(*args: Any, **options: Any) -> Any:
        with lock.acquire(poll_interval=0.002):
            return measure(*args, **options)

    benchmarker.benchmark_gpu = alone


def pytorch(data: bytes, compiled: bool, tuned: bool) -> Run:
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    graph = _as_written(read_model(data).subgraphs[0])
    network = _Network(graph).eval().cuda()
    if compiled:
        _tune_in_turns()
        network = torch.compile(
            network, fullgraph=True, dynamic=False, options={"freezing": tuned, "max_autotune": tuned}
        )
    sources, results = (
        [torch.from_numpy(np.ones(t.shape, t.dtype)).pin_memory() for t in side]
        for side in (graph.inputs, graph.outputs)
    )

    def call() -> None:
        for result, output in zip(results, network(*(x.cuda(non_blocking=True) for x in sources)), strict=True):
            result.copy_(output, non_blocking=True)

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    recorded = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        call()

    # The graph holds addresses only, so the weights must be kept alive here.
    def run(inputs: list[np.ndarray], keep: object = network) -> list[np.ndarray]:
        for source, array in zip(sources, inputs, strict=True):
            source.copy_(torch.from_numpy(array))
        recorded.replay()
        torch.cuda.synchronize()
        return [result.numpy().copy() for result in results]

    return run
