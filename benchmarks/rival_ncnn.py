"""A convolutional classifier on ncnn's Vulkan path, in the form that its converter and optimiser would give."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path

import ncnn
import numpy as np
from contenders import Run

from litegpu.graph import Graph, Node, Tensor
from litegpu.tflite import read_model

# As a convolution's parameters.
_ACTIVATIONS = {"NONE": "", "RELU": " 9=1", "RELU6": " 9=3 -23310=2,0.0,6.0"}
# It stands before weights in fp32.
_UNQUANTISED = bytes(4)


class _Writer:
    """Each blob has one reader, so a tensor with several is split."""

    def __init__(self, graph: Graph) -> None:
        self.lines: list[str] = []
        self.weights: list[bytes] = []
        self.blobs = 0
        self._readers = Counter([*(t for node in graph.nodes for t in node.present_inputs), *graph.outputs])
        self._unread: dict[Tensor, list[str]] = {}
        self._margins: dict[Tensor, int] = {}
        self.input = self._give(graph.inputs[0], self._layer("Input", []))
        for node in graph.nodes:
            self._give(node.output, self._translate(node))
        self.output = self._unread[graph.outputs[0]].pop()

    def _layer(self, kind: str, inputs: list[str], parameters: str = "", count: int = 1) -> list[str]:
        made = [f"blob{self.blobs + number}" for number in range(count)]
        self.blobs += count
        self.lines.append(f"{kind} layer{len(self.lines)} {len(inputs)} {count} {' '.join(inputs + made)} {parameters}")
        return made

    def _give(self, tensor: Tensor, blobs: list[str]) -> str:
        readers = self._readers[tensor]
        self._unread[tensor] = self._layer("Split", blobs, count=readers) if readers > 1 else list(blobs)
        return blobs[0]

    def _translate(self, node: Node) -> list[str]:
        inputs = [self._unread[tensor].pop() for tensor in node.present_inputs if not tensor.is_constant]
        attrs, margin, units = node.attrs, self._margins.get(node.input(0), 0), node.output.shape[-1]
        activation = attrs.get("fused_activation_function", "NONE")
        match node.op:
            case "PAD":
                # Its reader pads.
                self._margins[node.output] = int(node.input(1).known.array()[1, 0])
                return inputs
            case "CONV_2D" | "DEPTHWISE_CONV_2D":
                weights, depthwise = node.input(1).known.array(), node.op != "CONV_2D"
                self._store(weights.transpose((3, 0, 1, 2) if depthwise else (0, 3, 1, 2)), node)
                size = weights.shape[1]
                padding = size // 2 if attrs["padding"] == "SAME" else margin
                form = f"0={units} 1={size} 3={attrs['stride_h']} 4={padding} 5=1 6={weights.size}"
                kind, groups = ("ConvolutionDepthWise", f" 7={units}") if depthwise else ("Convolution", "")
                return self._layer(kind, inputs, form + groups + _ACTIVATIONS[activation])
            case "FULLY_CONNECTED":
                self._store(node.input(1).known.array(), node)
                form = f"0={units} 1=1 2={node.input(1).size}"
                return self._layer("InnerProduct", inputs, form + _ACTIVATIONS[activation])
            case "ADD" if activation in ("NONE", "RELU"):
                total = self._layer("BinaryOp", inputs, "0=0")
                return self._layer("ReLU", total) if activation == "RELU" else total
            case "MAX_POOL_2D":
                return self._layer(
                    "Pooling", inputs, f"0=0 1={attrs['filter_height']} 2={attrs['stride_h']} 3={margin} 5=1"
                )
            case "MEAN":
                return self._layer("Pooling", inputs, "0=1 4=1")
        raise NotImplementedError(f"{node.op} has no translation to ncnn")

    def _store(self, weights: np.ndarray, node: Node) -> None:
        self.weights += [_UNQUANTISED, weights.tobytes(), node.input(2).known.array().tobytes()]


def channels_first(inputs: list[np.ndarray]) -> list[np.ndarray]:
    """ncnn gets the image in its own layout, which is not timed."""
    return [np.ascontiguousarray(inputs[0][0].transpose(2, 0, 1))]


def ncnn_vulkan(data: bytes, fp16: bool, arithmetic: bool, winograd: bool) -> Run:
    """`fp16` is for storage, and `arithmetic` adds sums in halves."""
    if not ncnn.get_gpu_count():
        raise RuntimeError("ncnn finds no Vulkan device")
    writer, net = _Writer(read_model(data).subgraphs[0]), ncnn.Net()
    options = net.opt
    options.use_vulkan_compute, options.use_winograd_convolution = True, winograd
    options.use_fp16_packed = options.use_fp16_storage = fp16
    options.use_fp16_arithmetic = arithmetic
    with tempfile.TemporaryDirectory() as folder:
        structure, weights = Path(folder, "param"), Path(folder, "bin")
        structure.write_text("\n".join(["7767517", f"{len(writer.lines)} {writer.blobs}", *writer.lines, ""]))
        weights.write_bytes(b"".join(writer.weights))
        if net.load_param(str(structure)) or net.load_model(str(weights)):
            raise RuntimeError("ncnn refuses the model")
    source, result = writer.input, writer.output

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            extractor.input(source, ncnn.Mat(inputs[0]))
            return [np.array(extractor.extract(result)[1])[None]]

    return run
