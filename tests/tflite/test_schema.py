import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

import litegpu.tflite
from litegpu.testing import GraphBuilder
from litegpu.tflite import read_model
from litegpu.tflite.attributes import OPTIONS, SUBGRAPH_ATTRS
from litegpu.tflite.schema import ENUMS, TABLES


def test_table_is_what_litert_declares():
    derive = runpy.run_path(str(Path(__file__).with_name("derive_schema.py")))["derive"]
    assert json.loads(Path(litegpu.tflite.__file__).with_name("schema.json").read_text()) == derive()


def test_every_options_table_has_an_operator():
    assert set(OPTIONS.values()) == {*ENUMS["BuiltinOptions"], *ENUMS["BuiltinOptions2"]} - {"NONE"}


def unusual(field):
    """A value other than the default: as an attribute, and as LiteRT's bindings give it."""
    if field.target == "TensorType":
        return np.dtype(np.int64), generated.TensorType.INT64
    if field.kind == "enum":
        return ENUMS[field.target][-1], len(ENUMS[field.target]) - 1
    if field.kind == "string":
        return "text", b"text"
    if field.kind == "vector":
        return (b"\1\0" if field.code == "B" else (1, 0)), [1, 0]
    value = not field.default if field.code == "?" else field.slot + 2
    return value, value


@pytest.mark.parametrize("union", ["BuiltinOptions", "BuiltinOptions2"])
def test_options_are_written_and_read_as_litert_does(union):
    ops = [op for op, table in OPTIONS.items() if table in ENUMS[union] and not SUBGRAPH_ATTRS[op]]
    attrs = [{field.name: unusual(field)[0] for field in TABLES[OPTIONS[op]]} for op in ops]
    b = GraphBuilder()
    data = b.build(*(b.op(op, shape=(), **given) for op, given in zip(ops, attrs, strict=True)))

    assert [node.attrs for node in read_model(data).subgraphs[0].nodes] == attrs
    theirs = generated.ModelT.InitFromPackedBuf(data).subgraphs[0].operators
    for op, operator in zip(ops, theirs, strict=True):
        options = operator.builtinOptions or operator.builtinOptions2
        assert type(options).__name__ == OPTIONS[op] + "T"
        found = [np.asarray(value).tolist() for value in vars(options).values()]
        assert found == [unusual(field)[1] for field in TABLES[OPTIONS[op]]]


def test_litert_is_not_imported():
    code = "import sys, litegpu.tflite, litegpu.testing; sys.exit('ai_edge_litert' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
