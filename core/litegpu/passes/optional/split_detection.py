"""Lets the device find each box's best class, so that the host gets two numbers a box rather than all its scores.

PostProcess(boxes, scores, anchors)   becomes   DETECT_BEST(boxes, REDUCE_MAX(scores), ARG_MAX(scores), anchors)
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Tensor, constant
from ...ops import OPS
from ...ops.detection import POSTPROCESS, detection_options
from .rewriting import fresh


def split_detection(graph: Graph) -> Graph:
    if OPS[POSTPROCESS].registered or not any(node.op == POSTPROCESS for node in graph.nodes):
        return graph
    made = graph.producers()
    return graph.with_nodes([part for node in graph.nodes for part in _split(node, made)])


def _split(node: Node, made: dict[Tensor, Node]) -> list[Node]:
    # Scores that are an input of the graph are on the host already.
    if node.op != POSTPROCESS or node.input(1) not in made or not node.input(1).size:
        return [node]
    options = detection_options(bytes(node.attrs["custom_options"]))
    if options.use_regular_nms or options.max_classes_per_detection > 1:
        return [node]
    encodings, logits, anchors = node.present_inputs
    scores, best = fresh(logits, (*logits.shape[:2], options.num_classes)), fresh(logits, logits.shape[:2])
    labels = best.like(dtype=np.dtype(np.int32))
    # A background class comes first.
    begin, axis = constant([0, 0, logits.shape[2] - options.num_classes], np.int32), constant([2], np.int32)
    return [
        Node("SLICE", [logits, begin, constant(scores.shape, np.int32)], [scores]),
        Node("REDUCE_MAX", [scores, axis], [best], {"keep_dims": False}),
        Node("ARG_MAX", [scores, axis], [labels], {"output_type": labels.dtype}),
        node.like(op="DETECT_BEST", inputs=[encodings, best, labels, anchors]),
    ]
