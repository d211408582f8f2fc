"""Shape inference for one node, with every failure turned into an error that names the operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..errors import Error, ModelError
from ..graph import CUSTOM, Node, Shape, Tensor
from ..graph.sizes import varies
from ..ops import OPS, InvalidNode, NeedsValue, evaluate
from ..ops.registry import require
from ..tflite.limits import MAX_RANK, MAX_TENSOR_BYTES, check_limit


def describe(node: Node) -> str:
    """The operator as the file has it."""
    if not node.origins:
        return node.op.removeprefix(CUSTOM)
    subgraph, position, op = node.origins[-1]
    where = f" of subgraph {subgraph}" if subgraph else ""
    return f"{op.removeprefix(CUSTOM)} (operator {position}{where})"


@contextmanager
def blame(node: Node, invalid: type[Error] = ModelError) -> Iterator[None]:
    """Names `node` in whatever goes wrong. What its own checks refuse is raised as `invalid`."""
    try:
        yield
    except (Error, NeedsValue, MemoryError):
        raise
    except InvalidNode as problem:
        raise invalid(f"{describe(node)}: {problem}; its inputs are {_operands(node)}") from problem
    except Exception as problem:
        raise ModelError(
            f"{describe(node)} failed on inputs {_operands(node)}: {type(problem).__name__}: {problem}"
        ) from problem


def _operands(node: Node) -> str:
    return ", ".join(f"{t.dtype}{list(t.shape)}" for t in node.present_inputs) or "none"


def with_shapes(node: Node, shapes: Sequence[Shape] | None = None, most_bytes: int = MAX_TENSOR_BYTES) -> Node:
    """`node` with fresh outputs of `shapes`, by default those that its inputs give. Call it under `blame`."""
    if shapes is None:
        shapes = OPS[node.op].infer(node)
    require(len(shapes) == len(node.outputs), f"it has {len(node.outputs)} outputs, not {len(shapes)}")
    outputs = []
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        output = reshaped(tensor, shape)
        require(all(n >= 0 for n in output.shape), f"it would give the shape {list(output.shape)}")
        check_tensor_size(output, most_bytes)
        outputs.append(output)
    return node.like(outputs=outputs)


def check_tensor_size(tensor: Tensor, most_bytes: int = MAX_TENSOR_BYTES) -> None:
    check_limit(tensor.rank, MAX_RANK, f"The rank of {tensor.name!r}")
    check_limit(tensor.size * tensor.dtype.itemsize, most_bytes, f"The byte size of {tensor.name!r}")


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh tensor of `shape`, without a value."""
    return tensor.like(shape=tuple(n if varies(n) else int(n) for n in shape), data=None)


def compute(node: Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Runs `node` in NumPy and holds the results to its outputs' shapes. Call it under `blame`."""
    results = evaluate(node, arrays)
    for result, tensor in zip(results, node.outputs, strict=True):
        if result.shape != tensor.shape:
            raise ModelError(f"{describe(node)} gave the shape {list(result.shape)} where {list(tensor.shape)} is due")
    return results
