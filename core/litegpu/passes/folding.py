"""Makes constants of the results that are known before any run, within a budget. The rest is left to the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import Constant, Graph, Node, Tensor, recipe
from ..graph.sizes import is_tracing
from ..ops import OPS
from ..ops.quantized import plain
from ..ops.views import permutation
from ..tflite import limits
from .families import ELEMENTWISE, REDUCTIONS, RESHAPES
from .inference import blame, compute
from .size_arithmetic import fold_sizes

# Their results follow from their inputs' shapes.
_IGNORES_VALUES = {"SHAPE", "RANK", "ZEROS_LIKE"}
_ONE_PASS = ELEMENTWISE | REDUCTIONS | _IGNORES_VALUES | {"DEQUANTIZE", "QUANTIZE", "FILL", "RANGE", "ONE_HOT"}
_ONE_PASS |= {"CUMSUM", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "RESIZE_BILINEAR"}
# Sizes, axes and the like are no longer than this. They are worked out at once, and stand in a plan as numbers.
_FEW = 64
# Multiplications that BLAS does in the time of one other operation, and operations in the time of one call of NumPy.
_BLAS_SPEED, _CALL = 32, 1000


class Folder:
    def __init__(self, graph: Graph) -> None:
        constants = {t.value for node in graph.walk() for t in node.present_inputs if t.value}
        self._budget = limits.MAX_FOLDING_WORK + limits.MAX_FOLDING_RATIO * sum(each.size for each in constants)

    def fold(self, node: Node) -> list[Tensor] | None:
        """Constants that stand for the node's outputs. Call it under `blame`."""
        inputs, outputs = node.present_inputs, node.outputs
        if OPS[node.op].has_effects:
            return None
        if not all(tensor.is_constant or not tensor.size for tensor in inputs) and node.op not in _IGNORES_VALUES:
            empty = not any(tensor.size for tensor in outputs)
            return [tensor.like(data=np.zeros(tensor.shape, tensor.dtype)) for tensor in outputs] if empty else None
        values = _rearranged(node) or (is_tracing() and fold_sizes(node)) or self._computed(node)
        if values is None:
            return None
        reused = any(tensor.reused for tensor in inputs if tensor.size > _FEW)
        return [tensor.like(value=value, reused=reused) for tensor, value in zip(outputs, values, strict=True)]

    def _computed(self, node: Node) -> list[Constant] | None:
        if _bytes(node.outputs) > limits.MAX_FOLDED_BYTES + limits.MAX_FOLDED_RATIO * _bytes(node.present_inputs):
            return None
        values = [None if node.op in _IGNORES_VALUES or t is None else t.value for t in node.inputs]
        # Large results are not kept, so each reader pays for all the steps before it again.
        work = _work(node) + sum(value.work for value in values if value) * len(node.outputs)
        if work > self._budget:
            return None
        self._budget -= work
        return folded(node, values, work)


def folded(node: Node, values: Sequence[Constant | None], work: int = 0) -> list[Constant]:
    """The node's results for `values`, in which None stands for an input that is omitted, empty or ignored."""
    bare = node.like(inputs=[tensor and tensor.like(value=None) for tensor in node.inputs])
    results = Constant(operator_results, (_bytes(node.outputs),), np.uint8, bare, *values)
    if results.varies:
        results.work = work
    elif all(tensor.size <= _FEW and tensor.dtype != object for tensor in node.outputs):
        return [Constant.of(np.array(array)) for array in results.array()]
    elif results.is_small and not any(value.work for value in values if value):
        # A small result is kept once made, and making it now shows its errors now.
        results.array()
    else:
        results.work = work
    return [Constant(one_result, t.shape, t.dtype, results, position) for position, t in enumerate(node.outputs)]


def peak_of(value: Constant) -> float:
    """As `value.peak`. What a run-time size only picks from other constants is bounded by those, and is not made."""
    step = value.unarranged
    if step.function is not one_result or not step.varies or not OPS[step.parents[0].args[0].op].moves_data:
        return value.peak
    return max((peak_of(source) for source in step.parents[0].parents if source.dtype == value.dtype), default=0.0)


def _rearranged(node: Node) -> list[Constant] | None:
    """These cost nothing, and leave weights packed."""
    source = node.inputs[0] if node.op in RESHAPES or node.op == "TRANSPOSE" else None
    if source is None or source.value is None or source.dtype != node.output.dtype:
        return None
    value = source.value
    return [value.transpose(permutation(node)) if node.op == "TRANSPOSE" else value.reshape(node.output.shape)]


def _work(node: Node) -> int:
    """A bound on the operations that NumPy needs."""
    node = plain(node)
    made, read = (sum(tensor.size for tensor in side) for side in (node.outputs, node.present_inputs))
    if node.op in _IGNORES_VALUES:
        return made
    if node.op in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        depth = node.input(0).shape[-2] if node.attrs.get("adj_x") else node.input(node.op != "BATCH_MATMUL").shape[-1]
        return read + made + made * depth // _BLAS_SPEED
    if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        weights = node.input(1)
        taps, channels = weights.shape[1] * weights.shape[2], weights.shape[3] if node.op == "CONV_2D" else 0
        return read + taps * (_CALL + made + made * channels // _BLAS_SPEED)
    if node.op in _ONE_PASS or (OPS[node.op].moves_data and "POOL" not in node.op):
        return read + made + _CALL * (len(node.outputs) - 1) ** 2
    # Any result may depend on any element, and NumPy may be called for each.
    return (made + _CALL) * read


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)


@recipe
def operator_results(node: Node, *arrays: np.ndarray | None) -> list[np.ndarray]:
    inputs = [
        tensor and tensor.like(data=np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape) if a is None else a)
        for tensor, a in zip(node.inputs, arrays, strict=True)
    ]
    with blame(node):
        return compute(node.like(inputs=inputs), [tensor.data if tensor else None for tensor in inputs])


@recipe
def one_result(results: list[np.ndarray], position: int) -> np.ndarray:
    return results[position]
