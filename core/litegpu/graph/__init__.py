"""The model as litegpu sees it: tensors, nodes and graphs."""

from .dequantized import Dequantized
from .graph import CUSTOM, Graph, ModelDef, Node, Origin, Signature
from .tensor import Quantization, Tensor, constant
from .values import Constant, Shape, recipe

__all__ = [
    "CUSTOM",
    "Constant",
    "Dequantized",
    "Graph",
    "ModelDef",
    "Node",
    "Origin",
    "Quantization",
    "Shape",
    "Signature",
    "Tensor",
    "constant",
    "recipe",
]
