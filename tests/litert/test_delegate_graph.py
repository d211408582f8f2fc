"""The delegate reads from LiteRT's structs the Graph that the reader makes of the file."""

import ctypes

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ops.test_host_models import files

from litegpu.graph import ModelDef
from litegpu.kernels.toolkit.registry import CPU_ONLY
from litegpu.litert import abi, callbacks
from litegpu.litert.graph_reader import COMPOSITE, KEPT_BY_LITERT, read_subgraph
from litegpu.litert.layout_check import LayoutMismatch, check_context, check_node
from litegpu.ops import OPS
from litegpu.testing import GraphBuilder
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model, write_model
from litegpu.tflite.attributes import OPTIONS, default_attrs
from litegpu.tflite.schema import ENUMS, OPERATORS, TABLES

# What they compute is in a subgraph, so the delegate leaves them to LiteRT.
WITH_REGION = ("STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER")


class Spy:
    """A delegate that takes nothing, and gives each subgraph to `look`."""

    def __init__(self, look):
        self.look, self.results = look, []
        self._address = callbacks.register(self)

    def _get_native_delegate_pointer(self):
        return self._address

    def _take(self, subgraph):
        self.results.append(self.look(subgraph))
        return {}


def spy_on(data, look):
    """The interpreter is returned too, since it owns the constants."""
    spy = Spy(look)
    return Interpreter(model_content=data, experimental_delegates=[spy]), spy.results


def facts(tensor):
    if tensor is None:
        return None
    quant = tensor.quant and (
        tensor.quant.scale.tolist(),
        tensor.quant.zero_point.tolist(),
        tensor.quant.axis,
        tensor.quant.block_size,
    )
    # LiteRT does not tell an empty constant from an input.
    data = tensor.data if tensor.size else None
    data = None if data is None else (data.dtype, data.shape, data.tolist() if data.dtype == object else data.tobytes())
    form = (tensor.shape, tensor.shape_signature, tensor.dtype, tensor.is_variable)
    return tensor.index, tensor.name, form, quant, data


def options(node):
    attrs = {} if node.op in KEPT_BY_LITERT + WITH_REGION else dict(node.attrs)
    # Older releases lack it, so it is never read.
    attrs.pop("quantized_bias_type", None)
    attrs["intermediates"] = [facts(tensor) for tensor in attrs.get("intermediates", ())]
    return {name: (type(value), value) for name, value in attrs.items()}


def assert_same_nodes(graph, want):
    for node, wanted in zip(graph.nodes, want.nodes, strict=True):
        assert (node.op, node.origins, options(node)) == (wanted.op, wanted.origins, options(wanted))
        pairs = [(node, wanted)]
        if node.op == COMPOSITE:
            pairs.append((*node.subgraphs, *wanted.subgraphs))
            assert_same_nodes(*pairs[-1])
        for ours, theirs in pairs:
            assert list(map(facts, ours.inputs)) == list(map(facts, theirs.inputs))
            assert list(map(facts, ours.outputs)) == list(map(facts, theirs.outputs))


def assert_same_graphs(data):
    interpreter, reads = spy_on(data, lambda subgraph: read_subgraph(subgraph, subgraph.locate()[0]))
    for read, want in zip(reads, read_model(data).subgraphs, strict=True):
        assert all(node.op in WITH_REGION for node in read.unreadable)
        assert_same_nodes(read.graph, want)
        used, made = want.readers(), want.producers()
        assert {t.index for t in read.graph.inputs if t.size} == {t.index for t in want.inputs if t.size and t in used}
        assert {t.index for t in read.graph.outputs} == {t.index for t in want.outputs if t in made}
    del interpreter


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    assert_same_graphs(CASES[name].make()[0])


@pytest.mark.parametrize("path", files("models/published", "models/converted"))
def test_model(path, shared):
    assert_same_graphs((shared / path).read_bytes())


def unusual_values(field, position):
    """Values other than the default, and unlike those of the table's other fields."""
    if field.target == "TensorType":
        return [np.dtype(np.int64), np.dtype(np.int32)][position % 2 :]
    if field.kind == "enum":
        return [name for name in ENUMS[field.target] if name != field.default]
    if field.kind == "vector":
        return {"i": [(3, -1, 2)], "f": [(0.5, 1.5, 4.0)]}.get(field.code, [])
    return [{"?": not field.default, "i": position + 2, "f": position + 0.25}[field.code]]


# LiteRT refuses StableHLO's options one at a time; the operator cases have those of gather and pad.
WITH_OPTIONS = [
    op
    for op in OPERATORS
    if op in OPS and default_attrs(op) and op not in (*KEPT_BY_LITERT, *CPU_ONLY) and "STABLEHLO" not in op
]


@pytest.mark.parametrize("op", WITH_OPTIONS)
def test_each_option_alone(op):
    b = GraphBuilder()
    x = b.input(b.random(2))
    outputs = [
        b.op(op, x, shape=(2,), **{field.name: value})
        for position, field in enumerate(TABLES[OPTIONS[op]])
        for value in unusual_values(field, position)
    ]
    assert outputs
    assert_same_graphs(write_model(ModelDef([b.graph(*outputs)])))


def small_model():
    b = GraphBuilder()
    return b.build(b.op("ADD", b.op("ABS", b.input(b.random(2, 3))), b.random(3)))


def moved(struct, at, by):
    """A copy of `struct` from a LiteRT that has a new field of `by` bytes at the offset `at`."""
    raw = bytes(struct)
    return type(struct).from_buffer_copy(raw[:at] + bytes(by) + raw[at:])


def refusal(check, *args):
    try:
        check(*args)
    except LayoutMismatch as error:
        return str(error)
    return "accepted"


@pytest.mark.parametrize("field", [name for name, _ in abi.Context._fields_])
def test_a_shifted_context_is_refused(field):
    offset = getattr(abi.Context, field).offset
    _, (message,) = spy_on(small_model(), lambda s: refusal(check_context, moved(s.context, offset, 8)))
    assert "TfLiteContext" in message and "litegpu.Interpreter" in message


@pytest.mark.parametrize("field", ["type", "dims", "bytes", "name", "quantization", "dims_signature"])
def test_a_longer_tensor_is_refused(field):
    def look(subgraph):
        at = getattr(abi.Tensor, field).offset
        tensors = [bytes(subgraph.tensor(i)) for i in range(subgraph.context.tensors_size)]
        longer = ctypes.create_string_buffer(b"".join(raw[:at] + bytes(8) + raw[at:] for raw in tensors))
        context = abi.Context.from_buffer_copy(subgraph.context)
        context.tensors = ctypes.addressof(longer)
        return refusal(check_context, context)

    assert "TfLiteTensor" in spy_on(small_model(), look)[1][0]


def test_a_shifted_node_is_refused():
    def look(subgraph):
        node, registration = subgraph.node(0)
        return refusal(check_node, moved(node, 8, 8), registration, 9)

    assert "TfLiteNode" in spy_on(small_model(), look)[1][0]


def test_a_mismatch_reaches_the_caller(monkeypatch):
    class Longer(ctypes.Structure):
        _fields_ = (*abi.Tensor._fields_[:3], ("new", ctypes.c_size_t), *abi.Tensor._fields_[3:])

    monkeypatch.setattr(abi, "Tensor", Longer)
    with pytest.raises(RuntimeError, match="litegpu: this LiteRT lays out TfLiteTensor differently"):
        spy_on(small_model(), pytest.fail)


def test_a_newer_schema_does_not_lengthen_the_structs_of_options():
    """A new field would be read past the end of an older LiteRT's struct, so it must be left out by name."""
    from litegpu.litert import builtin_options

    assert sum(len(builtin_options._struct(table)._fields_) for table in builtin_options._MEMBERS) == 141
