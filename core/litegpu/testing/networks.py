"""MobileNetV2 and ResNet-50 with seeded weights, as a converter emits them.

Both take (batch, 224, 224, 3) and give 1000 logits. Batch normalisation is folded into the convolutions.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..graph import Tensor
from .builder import GraphBuilder

_SIDE = 224
_CLASSES = 1000
# In place of a number of channels.
_DEPTHWISE = 0
# Expansion, output channels, blocks and first stride of each stage.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
# Inner channels, blocks and first stride of each stage.
_RESNET_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
# A residual branch is damped, or the sums would grow with depth.
_BRANCH_GAIN = 0.4


def mobilenet_v2(batch: int = 1) -> bytes:
    net = _Layers(batch)
    x = net.conv(net.image, 32, 3, stride=2, activation="RELU6")
    for expansion, channels, blocks, first_stride in _MOBILENET_STAGES:
        for block in range(blocks):
            y = x if expansion == 1 else net.conv(x, x.shape[3] * expansion, 1, activation="RELU6")
            y = net.conv(y, _DEPTHWISE, 3, 1 if block else first_stride, "RELU6")
            y = net.conv(y, channels, 1, gain=_BRANCH_GAIN if block else 1)
            x = net.b.op("ADD", x, y) if block else y
    return net.classify(net.conv(x, 1280, 1, activation="RELU6"))


def resnet50(batch: int = 1) -> bytes:
    net = _Layers(batch)
    x = net.max_pool(net.conv(net.image, 64, 7, stride=2, activation="RELU"))
    for channels, blocks, first_stride in _RESNET_STAGES:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = net.conv(x, channels, 1, activation="RELU")
            y = net.conv(y, channels, 3, stride, "RELU")
            y = net.conv(y, 4 * channels, 1, gain=_BRANCH_GAIN)
            shortcut = x if block else net.conv(x, 4 * channels, 1, stride, gain=1.2)
            x = net.b.op("ADD", y, shortcut, fused_activation_function="RELU")
    return net.classify(x)


class _Layers:
    def __init__(self, batch: int) -> None:
        self.b = GraphBuilder()
        self.image = self.b.input(np.zeros((batch, _SIDE, _SIDE, 3), np.float32), name="image")

    def weights(self, shape: tuple[int, ...], fan_in: int, gain: float) -> np.ndarray:
        """Uniform, with the variance that multiplies the input's power by `gain` squared."""
        values = self.b.rng.random(shape, np.float32)
        values -= 0.5
        values *= gain * math.sqrt(12 / fan_in)
        return values

    def bias(self, channels: int) -> np.ndarray:
        return self.weights((channels,), 1, 0.02)

    def pad(self, x: Tensor, margin: int) -> Tensor:
        return self.b.op("PAD", x, [[0, 0], [margin, margin], [margin, margin], [0, 0]])

    def conv(
        self, x: Tensor, channels: int, size: int, stride: int = 1, activation: str = "NONE", gain: float = 1
    ) -> Tensor:
        depth, options = x.shape[3], dict[str, Any](stride_h=stride, stride_w=stride)
        # With a stride, SAME would pad one side only.
        padded = stride > 1 and size > 1
        options.update(padding="VALID" if padded or size == 1 else "SAME", fused_activation_function=activation)
        # A rectifier halves the power.
        gain *= 1 if activation == "NONE" else math.sqrt(2)
        x = self.pad(x, size // 2) if padded else x
        weights = self.weights((channels or 1, size, size, depth), size * size * (depth if channels else 1), gain)
        if channels:
            return self.b.op("CONV_2D", x, weights, self.bias(channels), **options)
        return self.b.op("DEPTHWISE_CONV_2D", x, weights, self.bias(depth), depth_multiplier=1, **options)

    def max_pool(self, x: Tensor) -> Tensor:
        """Zero padding suits it only because it follows a rectifier."""
        x = self.pad(x, 1)
        return self.b.op("MAX_POOL_2D", x, padding="VALID", filter_height=3, filter_width=3, stride_h=2, stride_w=2)

    def classify(self, x: Tensor) -> bytes:
        pooled, weights = self.b.op("MEAN", x, [1, 2]), self.weights((_CLASSES, x.shape[3]), x.shape[3], 1)
        logits = self.b.op("FULLY_CONNECTED", pooled, weights, self.bias(_CLASSES))
        logits.name = "logits"
        return self.b.build(logits)
