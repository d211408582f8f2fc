"""The built networks in PyTorch: fp16, channels last, one CUDA graph that includes the pinned copies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from litegpu.graph import Graph, Node, Tensor
from litegpu.passes import lower
from litegpu.tflite import read_model


def _constant(tensor: Tensor) -> Any:
    return torch.tensor(tensor.data).cuda().half()


def _layer(node: Node, margin: int) -> Callable[..., Any]:
    attrs = node.attrs
    if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        depthwise = node.op != "CONV_2D"
        weight = _constant(node.input(1)).permute((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
        return partial(
            functional.conv2d,
            weight=weight.contiguous(memory_format=torch.channels_last),
            bias=_constant(node.input(2)),
            stride=attrs["stride_h"],
            padding=weight.shape[2] // 2 if attrs["padding"] == "SAME" else margin,
            groups=weight.shape[0] if depthwise else 1,
        )
    if node.op == "MAX_POOL_2D":
        return partial(
            functional.max_pool2d, kernel_size=attrs["filter_height"], stride=attrs["stride_h"], padding=margin
        )
    if node.op == "FULLY_CONNECTED":
        return partial(functional.linear, weight=_constant(node.input(1)), bias=_constant(node.input(2)))
    return {
        "ADD": torch.add,
        "MEAN": lambda x: x.mean((2, 3)),
        # The reader pads, as the same network written in PyTorch would.
        "PAD": lambda x: x,
        "RELU": torch.relu_,
        "RELU6": partial(functional.relu6, inplace=True),
    }[node.op]


def _forward(graph: Graph) -> Callable[[Any], Any]:
    margins = {n.output: int(np.asarray(n.input(1).data)[1, 0]) for n in graph.nodes if n.op == "PAD"}
    layers = [(node, _layer(node, margins.get(node.input(0), 0))) for node in graph.nodes]

    def forward(image: Any) -> Any:
        values = {graph.inputs[0]: image.half().permute(0, 3, 1, 2)}
        for node, layer in layers:
            values[node.output] = layer(*(values[t] for t in node.present_inputs if not t.is_constant))
        return values[graph.outputs[0]].float()

    return forward


def cudnn(data: bytes) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    graph = lower(read_model(data).subgraphs[0])
    forward = _forward(graph)
    source, result = (torch.zeros(tensor.shape).pin_memory() for tensor in (graph.inputs[0], graph.outputs[0]))

    def call() -> None:
        result.copy_(forward(source.to("cuda", non_blocking=True)), non_blocking=True)

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    recorded = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        call()

    # The graph holds addresses only, so the weights must be kept alive here.
    def run(inputs: list[np.ndarray], keep: object = forward) -> list[np.ndarray]:
        source.copy_(torch.from_numpy(inputs[0]))
        recorded.replay()
        torch.cuda.synchronize()
        return [result.numpy().copy()]

    return run
