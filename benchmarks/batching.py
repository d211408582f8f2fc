"""Gives a batch to a model that was exported for one item, with its shapes baked in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litegpu.graph import Node, Tensor, constant
from litegpu.tflite import read_model, write_model


def with_batch(data: bytes, batch: int) -> bytes:
    """For a model in which all that depends on an input has the batch outermost, perhaps merged with other axes."""
    model = read_model(data)
    graph, nodes = model.subgraphs[0], []
    batched = set(graph.inputs)
    for tensor in graph.inputs:
        _widen(tensor, batch)
    for node in graph.nodes:
        if batched.isdisjoint(node.inputs):
            nodes.append(node)
        else:
            batched.add(node.output)
            _widen(node.output, batch)
            nodes += _for_batch(node, batched, batch)
    graph.nodes = nodes
    return write_model(model)


def _widen(tensor: Tensor, batch: int) -> None:
    tensor.shape, tensor.shape_signature = (tensor.shape[0] * batch, *tensor.shape[1:]), None


def _numbers(values: Sequence[int]) -> Tensor:
    return constant(np.array(values, np.int32))


def _reshape(source: Tensor, target: Tensor) -> Node:
    return Node("RESHAPE", [source, _numbers(target.shape)], [target])


def _for_batch(node: Node, batched: set[Tensor], batch: int) -> list[Node]:
    inputs, output = node.present_inputs, node.output
    if node.op in ("RESHAPE", "SLICE"):
        return [node.like(inputs=[*inputs[:-1], _numbers(output.shape)])]
    if node.op == "CONCATENATION":
        return [
            node.like(inputs=[t if t in batched else constant(np.repeat(t.known.array(), batch, 0)) for t in inputs])
        ]
    if node.op == "ADD":
        # It may have relied on a batch of one to broadcast.
        ranked = {t: Tensor(t.name, output.shape, t.dtype) for t in inputs if t in batched and t.rank < output.rank}
        return [*(_reshape(*pair) for pair in ranked.items()), node.like(inputs=[ranked.get(t, t) for t in inputs])]
    if node.op == "MEAN" and not node.attrs["keep_dims"] and 0 in (axes := inputs[1].known.array().tolist()):
        # Exporters drop a batch of one by reducing over it.
        axes.remove(0)
        kept = Tensor(output.name, tuple(n for axis, n in enumerate(inputs[0].shape) if axis not in axes), output.dtype)
        return [node.like(inputs=[inputs[0], _numbers(axes)], outputs=[kept]), _reshape(kept, output)]
    return [node]
