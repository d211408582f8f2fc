"""Whole models, through the CPU path, against LiteRT."""

from pathlib import Path

import numpy as np
import pytest
from accuracy import check_model, expose_state
from ai_edge_litert.interpreter import Interpreter
from conftest import SHARED

from litegpu import UnsupportedError
from litegpu.passes import lower, specialize
from litegpu.runtime.steps import run_graph
from litegpu.testing import assert_close
from litegpu.tflite import read_model


def files(*folders):
    """Paths within the shared folder. Without it there is one, for the `shared` fixture to skip."""
    found = [path for folder in folders for path in sorted((SHARED / folder).glob("*.tflite"))]
    return [str(path.relative_to(SHARED)) for path in found] or ["absent"]


def on_host(graph):
    """A function that runs `graph` at its inputs' shapes, and keeps its state."""
    lowered, variables = lower(graph), {}

    def run(inputs):
        return run_graph(specialize(lowered, [x.shape for x in inputs], {}), inputs, variables)

    return run


def check(name, data, shared, shapes=None):
    check_model(name, data, on_host(read_model(data).subgraphs[0]), shared, shapes=shapes)


@pytest.mark.parametrize("path", files("models/published", "models/converted"))
def test_model(path, shared):
    check(path, (shared / path).read_bytes(), shared)


def test_streaming_state(shared):
    name = "models/published/mww_okay_nabu_int8.tflite"
    check(name, expose_state((shared / name).read_bytes()), shared)


@pytest.mark.parametrize("batch", [2, 3])
def test_dynamic_batch(batch, shared):
    name = "models/converted/keras_unet_dynamic_batch.tflite"
    data = (shared / name).read_bytes()
    (image,) = read_model(data).subgraphs[0].inputs
    check(name, data, shared, [(batch, *image.shape[1:])])


@pytest.mark.parametrize(
    "path", ["converted/keras_two_signatures", "published/lyra_quantizer", "published/toy_llm_kv_cache"]
)
def test_every_signature(path, shared):
    data = (shared / "models" / f"{path}.tflite").read_bytes()
    signatures, judge = read_model(data).signatures, Interpreter(model_content=data)
    assert len(signatures) == 2
    rng = np.random.default_rng(0)
    for key, signature in signatures.items():
        graph = signature.graph
        values = {
            t: np.asarray(rng.normal(size=t.shape) if t.dtype.kind == "f" else rng.integers(2, 16, t.shape), t.dtype)
            for t in graph.inputs
        }
        want = judge.get_signature_runner(key)(**{name: values[t] for name, t in signature.inputs.items()})
        got = dict(zip(graph.outputs, on_host(graph)(list(values.values())), strict=True))
        for name, tensor in signature.outputs.items():
            assert_close(got[tensor], want[name], name=f"{key}: {name}")


@pytest.mark.parametrize("path", files("cases"))
def test_reported_fault(path, shared):
    graph = read_model((shared / path).read_bytes()).subgraphs[0]
    with np.load(shared / Path(path).with_suffix(".npz")) as saved:
        inputs = [saved[f"input_{i}"] for i in range(len(graph.inputs))]
        want = [saved[f"expected_{i}"] for i in range(len(graph.outputs))]
    assert_close(on_host(graph)(inputs), want)


def test_refusal_lists_every_missing_operator(shared):
    graph = read_model((shared / "models/refused/keras_lstm_dynamic_batch_flex.tflite").read_bytes()).subgraphs[0]
    with pytest.raises(UnsupportedError) as refusal:
        lower(graph)
    words = ["FlexTensorListReserve", "FlexTensorListSetItem", "FlexTensorListStack", "Reconvert"]
    assert [word for word in words if word not in str(refusal.value)] == []
