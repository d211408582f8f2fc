"""`get_tensor` of intermediate tensors, without `experimental_preserve_all_tensors`."""

import numpy as np
import pytest
from delegated import one_backend
from reference import LiteRT
from support.models import add_to_total, expected, layer, sample

import litegpu
from litegpu.runtime.engine import Engine
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.tflite import read_model, write_model


def opened(data, backend):
    it = litegpu.Interpreter(model_content=data, options=litegpu.Options(backend=backend))
    it.allocate_tensors()
    return it


def index_of(data, name):
    return next(tensor.index for tensor in read_model(data).subgraphs[0].tensors if tensor.name == name)


def named(tensor, name):
    tensor.name = name
    return tensor


def call(it, x):
    it.set_tensor(it.get_input_details()[0]["index"], x)
    it.invoke()
    return it.get_tensor(it.get_output_details()[0]["index"])


def chain():
    b = GraphBuilder()
    y = named(layer(b, b.input(sample(), signature=(-1, 16))), "embedding")
    for _ in range(6):
        y = b.op("TANH", b.op("ADD", y, 0.5))
    return b.build(y)


@pytest.fixture
def compilations(monkeypatch):
    seen, plain = [], Engine.compile
    monkeypatch.setattr(Engine, "compile", lambda *args: seen.append(args) or plain(*args))
    return seen


def test_it_then_costs_only_that_tensor(backend, compilations):
    data = chain()
    it, index = opened(data, backend), index_of(data, "embedding")
    for seed in range(4):
        assert_close(call(it, sample(seed)), LiteRT(data)([sample(seed)])[0])
        assert_close(it.get_tensor(index), expected(sample(seed)))
    (replay,) = it._main.runner.latest.replays
    assert len(replay.job.downloads) == 2 and it.report.dispatches <= 2
    # The model, what leads to the tensor, and the model that keeps it.
    assert len(compilations) == 3

    it.resize_tensor_input(0, [5, 16])
    it.allocate_tensors()
    call(it, sample(batch=5))
    assert_close(it.tensor(index)(), expected(sample(batch=5)))


@one_backend
@pytest.mark.parametrize("through_view", [False, True])
def test_it_is_of_the_last_call_though_the_input_has_changed(backend, through_view):
    data = chain()
    it = opened(data, backend)
    for seed in range(3):
        call(it, sample(seed))
    for seed in (7, 8):
        if through_view:
            it.tensor(0)()[0] = sample(seed)[0]
        else:
            it.set_tensor(0, sample(seed))
    assert_close(it.get_tensor(index_of(data, "embedding")), expected(sample(2)))
    assert_close(it.get_tensor(0), np.stack([sample(8)[0], sample(2 if through_view else 8)[1]]))


@one_backend
def test_reading_every_tensor_compiles_little(backend, compilations):
    data = chain()
    it = opened(data, backend)
    details = it.get_tensor_details()
    assert [it.get_tensor(each["index"]).shape for each in details] == [tuple(each["shape"]) for each in details]
    call(it, sample())
    assert len(compilations) == 1
    model = read_model(data)
    model.subgraphs[0].outputs = made = [node.output for node in model.subgraphs[0].nodes]
    assert_close([it.get_tensor(tensor.index) for tensor in made], LiteRT(write_model(model))([sample()]))
    assert len(compilations) == 4


def totals():
    b = GraphBuilder()
    x = named(b.op("NEG", b.input(sample())), "before")
    return b.build(b.op("NEG", named(add_to_total(b, x), "total")))


def lstm_outputs():
    model = read_model(CASES["lstm_sequence"].make()[0])
    graph = model.subgraphs[0]
    result = named(graph.outputs[0], "total").like(name="negated")
    graph.nodes.append(type(graph.nodes[0])("NEG", graph.outputs, [result]))
    graph.outputs = [result]
    return write_model(model)


@one_backend
@pytest.mark.parametrize("make", [totals, lstm_outputs])
@pytest.mark.parametrize("first_read", [-1, 0, 1])
def test_state_is_not_disturbed(backend, make, first_read):
    data = make()
    it, judge, index = opened(data, backend), LiteRT(data), index_of(data, "total")
    if first_read < 0:
        it.get_tensor(index)
    for step in range(4):
        x = GraphBuilder(step).random(*it.get_input_details()[0]["shape"])
        (want,) = judge([x])
        assert_close(call(it, x), want)
        if step == first_read == 1:
            with pytest.raises(ValueError, match=r"overwritten.*kept from the next invoke"):
                it.get_tensor(index)
        elif step >= first_read:
            assert_close(it.get_tensor(index), -want)


@one_backend
def test_what_comes_before_the_state_is_always_there(backend):
    data = totals()
    it, judge = opened(data, backend), LiteRT(data)
    for step in range(4):
        assert_close(call(it, sample(step)), judge([sample(step)])[0])
        if step >= 2:
            assert_close(it.get_tensor(index_of(data, "before")), -sample(step))
