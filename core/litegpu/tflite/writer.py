"""ModelDef -> .tflite bytes that LiteRT runs."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from ..graph import CUSTOM, Graph, ModelDef, Node, Quantization, Signature, Tensor, constant
from ..graph.values import given
from .attributes import subgraph_attrs, write_attrs
from .flatbuffer import Record, encode
from .packing import pack_int4, pack_strings
from .schema import OPERATORS, VERSION, type_name

# LiteRT runs every variant of an operator under its lowest version, which is 1 but for these.
_LOWEST_VERSION = {"BROADCAST_TO": 2}
_LAST_DEPRECATED_CODE = 127
# A graph does not tell resource handles from strings, but their operators do.
_MAKE_HANDLES = ("VAR_HANDLE", "HASHTABLE")
_TAKE_HANDLES = ("READ_VARIABLE", "ASSIGN_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE")


def write_model(model: ModelDef, int4: Collection[Tensor] = ()) -> bytes:
    """Subgraphs that nodes call need not be listed in `model`. Tensors in `int4` are stored in four bits."""
    return encode(_Writer(model, set(int4)).model())


def _numbered(numbers: dict[Any, int], key: Any) -> int:
    return numbers.setdefault(key, len(numbers))


def _operator_code(op: str) -> Record:
    custom = op.removeprefix(CUSTOM) if op.startswith(CUSTOM) else None
    if op.startswith("BUILTIN_"):
        code = int(op.removeprefix("BUILTIN_"))
    else:
        code = OPERATORS.index(op if custom is None else "CUSTOM")
    return {
        "builtin_code": code,
        "deprecated_builtin_code": min(code, _LAST_DEPRECATED_CODE),
        "custom_code": custom,
        "version": _LOWEST_VERSION.get(op, 1),
    }


class _Writer:
    def __init__(self, model: ModelDef, int4: set[Tensor]) -> None:
        self.source = model
        self.int4 = int4
        self.graphs = {graph: index for index, graph in enumerate(model.subgraphs)}
        self.tensors: dict[Graph, dict[Tensor, int]] = {}
        self.codes: dict[str, int] = {}
        self.buffers: list[Record] = [{}]
        # By the identity of a constant's array, so that shared weights are stored once.
        self.stored: dict[tuple[int, str], int] = {}

    def model(self) -> Record:
        for signature in self.source.signatures.values():
            _numbered(self.graphs, signature.graph)
        for graph in list(self.graphs):
            for node in graph.walk():
                for subgraph in node.subgraphs:
                    _numbered(self.graphs, subgraph)
        subgraphs = [self.subgraph(graph) for graph in self.graphs]
        metadata = [
            {"name": name, "buffer": self.buffer(np.frombuffer(value, np.uint8))}
            for name, value in self.source.metadata.items()
        ]
        return {
            "version": VERSION,
            "description": "litegpu",
            "operator_codes": [_operator_code(op) for op in self.codes],
            "subgraphs": subgraphs,
            "signature_defs": [self.signature(*item) for item in self.source.signatures.items()],
            "metadata": metadata,
            "buffers": self.buffers,
        }

    def buffer(self, raw: np.ndarray) -> int:
        self.buffers.append({"data": raw})
        return len(self.buffers) - 1

    def subgraph(self, graph: Graph) -> Record:
        numbers = self.tensors[graph] = {tensor: index for index, tensor in enumerate(graph.tensors)}
        inputs = [_numbered(numbers, tensor) for tensor in graph.inputs]
        operators = [self.operator(node, numbers) for node in graph.nodes]
        outputs = [_numbered(numbers, tensor) for tensor in graph.outputs]
        handles = {tensor for node in graph.nodes if node.op in _MAKE_HANDLES for tensor in node.outputs}
        handles |= {t for node in graph.nodes if node.op in _TAKE_HANDLES for t in node.present_inputs[:1]}
        tensors = [self.tensor(tensor, numbers, tensor in handles) for tensor in list(numbers)]
        # Blockwise scales have been numbered meanwhile.
        tensors += [self.tensor(tensor, numbers, False) for tensor in list(numbers)[len(tensors) :]]
        return {
            "name": graph.name,
            "tensors": tensors,
            "inputs": inputs,
            "outputs": outputs,
            "operators": operators,
        }

    def operator(self, node: Node, numbers: dict[Tensor, int]) -> Record:
        attrs = node.attrs
        if node.subgraphs:
            attrs = attrs | subgraph_attrs(node.op, [self.graphs[graph] for graph in node.subgraphs])
        record = {
            "opcode_index": _numbered(self.codes, node.op),
            "inputs": [-1 if tensor is None else _numbered(numbers, tensor) for tensor in node.inputs],
            "outputs": [_numbered(numbers, tensor) for tensor in node.outputs],
            "intermediates": [_numbered(numbers, t) for t in attrs.get("intermediates", ())] or None,
        }
        if attrs.get("custom_options"):
            record["custom_options"] = np.frombuffer(bytes(attrs["custom_options"]), np.uint8)
        return record | write_attrs(node.op, attrs)

    def tensor(self, tensor: Tensor, numbers: dict[Tensor, int], is_handle: bool) -> Record:
        stored_type = "RESOURCE" if is_handle else "INT4" if tensor in self.int4 else type_name(tensor.dtype)
        return {
            "name": tensor.name,
            "shape": tensor.shape,
            "shape_signature": tensor.shape_signature,
            "has_rank": True,
            "type": stored_type,
            "buffer": self.value(tensor, stored_type),
            "is_variable": tensor.is_variable,
            "quantization": tensor.quant and _quantization(tensor.quant, tensor.name, numbers),
        }

    def value(self, tensor: Tensor, stored_type: str) -> int:
        value = tensor.value
        if value is None:
            return 0
        # Tensors share a buffer if they were given one array, or were read from one buffer.
        key = (id(value.args[0] if value.function is given else value), stored_type)
        if key not in self.stored:
            if stored_type == "STRING":
                raw = pack_strings(value.array())
            elif stored_type == "INT4":
                raw = pack_int4(value.array())
            else:
                raw = np.ascontiguousarray(value.array(), tensor.dtype).ravel().view(np.uint8)
            self.stored[key] = self.buffer(raw)
        return self.stored[key]

    def signature(self, key: str, signature: Signature) -> Record:
        numbers = self.tensors[signature.graph]

        def entries(tensors: dict[str, Tensor]) -> list[Record]:
            return [{"name": name, "tensor_index": numbers[tensor]} for name, tensor in tensors.items()]

        return {
            "signature_key": key,
            "subgraph_index": self.graphs[signature.graph],
            "inputs": entries(signature.inputs),
            "outputs": entries(signature.outputs),
        }


def _quantization(quant: Quantization, name: str, numbers: dict[Tensor, int]) -> Record:
    if not quant.block_size:
        return {"scale": quant.scale, "zero_point": quant.zero_point, "quantized_dimension": quant.axis}
    # LiteRT takes blockwise scales in half precision only.
    details = {
        "block_size": quant.block_size,
        "scales": _numbered(numbers, constant(quant.scale, np.float16, f"{name}_scales")),
        "zero_points": -1,
    }
    if quant.zero_point.any():
        details["zero_points"] = _numbered(numbers, constant(quant.zero_point, np.int32, f"{name}_zeros"))
    return {"details": ("BlockwiseQuantization", details)}
