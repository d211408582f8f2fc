"""The model as litegpu sees it: tensors, nodes and graphs."""

from .graph import CUSTOM, Graph, ModelDef, Node, Origin, Signature
from .tensor import Quantization, Shape, Tensor, constant

__all__ = [
    "CUSTOM",
    "Graph",
    "ModelDef",
    "Node",
    "Origin",
    "Quantization",
    "Shape",
    "Signature",
    "Tensor",
    "constant",
]
