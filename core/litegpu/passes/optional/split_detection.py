"""Turns an SSD's post-processing into operators that the device runs, if it has one class a box and one suppression.

PostProcess(boxes, scores, anchors)   becomes
SUPPRESS_BOXES(DECODE_BOXES(boxes, anchors), REDUCE_MAX(scores), ARG_MAX(scores))
"""

from __future__ import annotations

import numpy as np

from ...graph import Graph, Node, Shape, Tensor, constant
from ...ops import OPS
from ...ops.detection import POSTPROCESS, detection_options
from .rewriting import fresh

_INT = np.dtype(np.int32)


def split_detection(graph: Graph) -> Graph:
    if OPS[POSTPROCESS].registered or not any(node.op == POSTPROCESS for node in graph.nodes):
        return graph
    return graph.with_nodes([part for node in graph.nodes for part in _split(node)])


def _split(node: Node) -> list[Node]:
    if node.op != POSTPROCESS or not node.input(1).size or not node.output.size:
        return [node]
    options = detection_options(bytes(node.attrs["custom_options"]))
    if options.use_regular_nms or options.max_classes_per_detection > 1:
        return [node]
    encodings, logits, anchors = node.present_inputs
    count, nodes = anchors.shape[0], []

    def add(op: str, inputs: list[Tensor], outputs: list[Tensor], **attrs: object) -> Tensor:
        nodes.append(Node(op, list(inputs), outputs, attrs, origins=node.origins))
        return outputs[0]

    def columns(source: Tensor, first: int, width: int) -> Tensor:
        rows = add("RESHAPE", [source, _ints(source.shape[1:])], [fresh(source, source.shape[1:])])
        return add("SLICE", [rows, _ints((0, first)), _ints((count, width))], [fresh(source, (count, width))])

    # A background class comes first.
    scores = columns(logits, logits.shape[2] - options.num_classes, options.num_classes)
    best = add("REDUCE_MAX", [scores, _ints((1,))], [fresh(logits, (count,))], keep_dims=False)
    labels = add("ARG_MAX", [scores, _ints((1,))], [best.like(dtype=_INT)], output_type=_INT)
    scales = (options.y_scale, options.x_scale, options.h_scale, options.w_scale)
    boxes = fresh(encodings, (count, 4))
    add("DECODE_BOXES", [columns(encodings, 0, 4), anchors], [boxes], scales=scales, exponential=True)
    found = [fresh(tensor, tensor.shape[1:] or (1,)) for tensor in node.outputs]
    limits = {"most": options.slots, "threshold": options.nms_score_threshold, "overlap": options.nms_iou_threshold}
    add("SUPPRESS_BOXES", [boxes, best, labels], found, weighted=False, by_class=False, **limits)
    for source, output in zip(found, node.outputs, strict=True):
        add("RESHAPE", [source, _ints(output.shape)], [output])
    return nodes


def _ints(values: Shape) -> Tensor:
    return constant(values, _INT)
