""".tflite bytes -> ModelDef."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ..errors import UnsupportedError
from ..graph import CUSTOM, Graph, ModelDef, Node, Origin, Signature, Tensor
from ..graph.scores import possible_scores
from .attributes import read_attrs, subgraph_indices
from .checks import check_calls, check_dataflow, sets_first_state
from .flatbuffer import Record, damaged, decode
from .limits import MAX_TENSOR_BYTES
from .schema import OPERATORS, VERSION
from .sniff import check_is_tflite
from .tensors import TensorReader, check_declared_size

T = TypeVar("T")


def read_model(file: bytes | bytearray | memoryview) -> ModelDef:
    """Reads and checks a whole file. Constants refer to its bytes, and unpack nothing yet.

    Raises ModelError for a bad file and UnsupportedError for one past `limits` or with a tensor that
    litegpu cannot represent. Unknown operators are left for the caller to report.
    """
    # A mutable buffer is copied, so that no constant can change later.
    data = file if isinstance(file, memoryview) and file.readonly else memoryview(bytes(file))
    check_is_tflite(bytes(data[:256]))
    model = decode(data)
    if model["version"] != VERSION:
        raise UnsupportedError(f"the file has schema version {model['version']}; only {VERSION} is known")
    if not model["subgraphs"]:
        raise damaged("it has no subgraph")

    tensors = TensorReader(data, model)
    # Old files fill in only the deprecated field, which stops at 127.
    codes = model["operator_codes"] or []
    names = [operator_name(max(c["builtin_code"], c["deprecated_builtin_code"]), c["custom_code"]) for c in codes]
    graphs = [_subgraph(record, index, names, tensors) for index, record in enumerate(model["subgraphs"])]
    for graph in graphs:
        for node in graph.nodes:
            if indices := subgraph_indices(node.op, node.attrs):
                node.subgraphs = tuple(_pick(graphs, index, "subgraph") for index in indices)
    check_calls(graphs)

    ends = [{"inputs": set(graph.inputs), "outputs": set(graph.outputs)} for graph in graphs]
    signatures = {}
    for record in model["signature_defs"] or []:
        index = record["subgraph_index"]
        graph = _pick(graphs, index, "subgraph")
        signatures[record["signature_key"] or ""] = _signature(record, graph, ends[index])
    metadata = {}
    for record in model["metadata"] or []:
        raw = tensors.buffer(record["buffer"])
        tensors.charge(raw.size)
        metadata[record["name"] or ""] = raw.tobytes()
    return ModelDef(graphs, signatures, metadata)


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise damaged(f"{what} {index} is named, but there are only {len(items)}")
    return items[index]


def _tensors(tensors: list[Tensor], indices: np.ndarray | None) -> list[Tensor]:
    return [] if indices is None else [_pick(tensors, index, "tensor") for index in indices.tolist()]


def operator_name(code: int, custom: str | None) -> str:
    if code < 0:
        raise damaged(f"{code} is no operator code")
    if code >= len(OPERATORS):
        return f"BUILTIN_{code}"
    return CUSTOM + (custom or "") if OPERATORS[code] == "CUSTOM" else OPERATORS[code]


def _subgraph(record: Record, index: int, names: list[str], reader: TensorReader) -> Graph:
    tensors = reader.read(record["tensors"] or [])
    nodes = []
    for position, operator in enumerate(record["operators"] or []):
        op = _pick(names, operator["opcode_index"], "operator code")
        nodes.append(_node(operator, Origin(index, position, op), tensors, reader))
    inputs, outputs = _tensors(tensors, record["inputs"]), _tensors(tensors, record["outputs"])
    graph = Graph([node for node in nodes if not _clears_state(node)], inputs, outputs, record["name"] or "", tensors)
    check_dataflow(graph)
    scores = possible_scores(graph)
    for tensor in tensors:
        if tensor not in scores:
            check_declared_size(tensor, MAX_TENSOR_BYTES)
    return graph


def _clears_state(node: Node) -> bool:
    """A variable tensor starts from zeros anyway."""
    if not sets_first_state(node):
        return False
    if np.any(node.input(0).known.array()):
        raise UnsupportedError(
            f"the variable tensor {node.output.name!r} starts from other values than zeros; "
            "pass litegpu.Delegate to LiteRT's interpreter, or make the first state an input"
        )
    return True


def _node(record: Record, origin: Origin, tensors: list[Tensor], reader: TensorReader) -> Node:
    attrs = read_attrs(origin.op, record)
    if origin.op.startswith(CUSTOM):
        attrs["custom_options"] = _custom_options(record, reader)
    if intermediates := _tensors(tensors, record["intermediates"]):
        attrs["intermediates"] = tuple(intermediates)
    indices = [] if record["inputs"] is None else record["inputs"].tolist()
    inputs = [None if index == -1 else _pick(tensors, index, "tensor") for index in indices]
    return Node(origin.op, inputs, _tensors(tensors, record["outputs"]), attrs, origins=(origin,))


def _custom_options(record: Record, reader: TensorReader) -> bytes:
    raw = record["custom_options"]
    offset, size = record["large_custom_options_offset"], record["large_custom_options_size"]
    if offset > 1:
        raw = reader.span(offset, size, "an operator's options")
        reader.charge(size)
    return b"" if raw is None else raw.tobytes()


def _signature(record: Record, graph: Graph, ends: dict[str, set[Tensor]]) -> Signature:
    def by_name(side: str) -> dict[str, Tensor]:
        entries = record[side] or []
        found = {e["name"] or "": _pick(graph.tensors, e["tensor_index"], "tensor") for e in entries}
        if not ends[side].issuperset(found.values()):
            raise damaged(f"signature {record['signature_key']!r} names {side} that its subgraph lacks")
        return found

    return Signature(graph, by_name("inputs"), by_name("outputs"))
