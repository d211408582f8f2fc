"""The table of integer operators, and what their rules share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...graph import Node, Shape, Tensor
from ..quantization import round_half_away, zero_point
from ..registry import OPS, Infer, op
from .terms import INT, Value, clipped

# Before an operator's name, once it is known to be computed in integers. Passes for floats then leave it alone.
INTEGER = "INTEGER:"

RuleT = TypeVar("RuleT", bound=Callable[..., Any])

ACTIVATION_RANGES = {
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}

# The inputs that hold axes or sizes.
_PARAMETERS = {"TRANSPOSE_CONV": (0,), "SPACE_TO_BATCH_ND": (1, 2)}
_PARAMETERS |= dict.fromkeys(("MEAN", "SUM", "REDUCE_PROD", "RESIZE_BILINEAR"), (1,))


class Rule(NamedTuple):
    # Called with the plain node and a value for each input. Returns a value of each output's size, or just one.
    compute: Callable[..., Any]
    suits: Callable[[Node], bool]


RULES: dict[str, Rule] = {}


def is_quantized(tensor: Tensor | None, *types: str) -> bool:
    """Whether it has one positive scale, and one of `types` or else any type of activations."""
    if tensor is None or tensor.quant is None or tensor.dtype.name not in (types or ("int8", "uint8", "int16")):
        return False
    return tensor.quant.per_tensor and bool(0 < scale(tensor) < np.inf)


def one_type(*types: str, inputs: int | None = 1) -> Callable[[Node], bool]:
    """Suits a node whose first inputs and whose output are quantised, and have the same type."""

    def suits(node: Node) -> bool:
        tensors = [*node.inputs[:inputs], node.output]
        return all(t and t.dtype == node.output.dtype and is_quantized(t, *types) for t in tensors)

    return suits


def rule(*names: str, suits: Callable[[Node], bool], infer: Infer | None = None) -> Callable[[RuleT], RuleT]:
    """Without `infer`, the shapes are those of the operator on floats."""

    def register(compute: RuleT) -> RuleT:
        for name in names:
            RULES[name] = Rule(compute, suits)
            op(INTEGER + name, infer=infer or _infer, inputs=(0, None), keeps_quantization=True)(partial(_run, compute))
        return compute

    return register


def in_integers(node: Node) -> Node | None:
    """The node as an integer operator, if there is one for its types."""
    return node.like(op=INTEGER + node.op) if node.op in RULES and RULES[node.op].suits(node) else None


def plain(node: Node) -> Node:
    """As the operator of the file, if it stands for one."""
    name = node.op.removeprefix(INTEGER)
    return node.like(op=name) if name != node.op and name in OPS else node


def _infer(node: Node) -> list[Shape]:
    node = plain(node)
    if node.op == "QUANTIZE":
        return [node.input(0).shape]

    def real(tensor: Tensor) -> Tensor:
        return tensor.like(dtype=np.dtype(np.float32), quant=None) if tensor.dtype.kind in "iu" else tensor

    parameters = _PARAMETERS.get(node.op, ())
    inputs = [tensor if place in parameters else tensor and real(tensor) for place, tensor in enumerate(node.inputs)]
    return list(OPS[node.op].infer(node.like(inputs=inputs, outputs=list(map(real, node.outputs)))))


def as_value(array: np.ndarray) -> np.ndarray:
    return array if array.itemsize == 8 else array.astype(INT, copy=False)


def _run(compute: Callable[..., Any], node: Node, *arrays: np.ndarray | None) -> list[np.ndarray]:
    if not any(tensor.size for tensor in node.outputs):
        return [np.empty(tensor.shape, tensor.dtype) for tensor in node.outputs]
    # A rule asks the node for its parameters.
    inputs = [t and (t if t.is_constant else t.like(data=array)) for t, array in zip(node.inputs, arrays, strict=True)]
    results = compute(plain(node).like(inputs=inputs), *(None if a is None else as_value(a) for a in arrays))
    results = results if isinstance(results, list) else [results]
    return [np.reshape(result, tensor.shape) for result, tensor in zip(results, node.outputs, strict=False)]


def scale(tensor: Tensor) -> np.float32:
    """For where LiteRT rounds the products and quotients of scales to float32."""
    assert tensor.quant is not None
    return np.float32(tensor.quant.scale.flat[0])


def step(tensor: Tensor) -> float:
    """The scale as a double."""
    return float(scale(tensor))


def centred(node: Node, position: int, x: Value) -> Value:
    return x - zero_point(node.input(position))


def limits(tensor: Tensor, activation: str = "NONE") -> tuple[int, int]:
    """The least and the greatest stored value after an activation."""
    whole = np.iinfo(tensor.dtype)
    ends = round_half_away(np.array(ACTIVATION_RANGES.get(activation, (-np.inf, np.inf)), np.float32) / scale(tensor))
    low, high = np.clip(ends.astype(np.float64) + zero_point(tensor), whole.min, whole.max)
    return int(low), int(high)


def saturated(node: Node, x: Value) -> Value:
    """A stored value, held to the output's type and to the node's fused activation."""
    return clipped(x, *limits(node.output, node.attrs.get("fused_activation_function", "NONE")))


def result(node: Node, steps: Value) -> Value:
    """The stored value for so many steps of the output's scale."""
    return saturated(node, steps + zero_point(node.output))
