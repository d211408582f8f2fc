"""`outputs=` and `shapes=`."""

import pickle

import numpy as np
import pytest
from support import models
from support.models import dense, expected, sample

import litegpu
from litegpu.testing import GraphBuilder, assert_close
from litegpu.tflite import read_model

X = sample()


def three_layers(last=None):
    b = GraphBuilder()
    first = models.layer(b, b.input(X, name="x"))
    second = models.layer(b, first, 1)
    first.name, second.name = "embedding", "hidden"
    return b.build(b.op(last, second, shape=X.shape) if last else models.layer(b, second, 2))


def index_of(data, name):
    return next(tensor.index for tensor in read_model(data).subgraphs[0].tensors if tensor.name == name)


@pytest.mark.cached_plans
def test_only_the_chosen_outputs_are_computed_and_fetched(backend):
    data = three_layers()
    for _ in range(2):
        with litegpu.load(data, backend=backend, outputs="embedding") as model:
            assert_close(model(X), [expected(X)], 1e-5)
            assert (len(model.report.gpu_ops), model.report.bytes_down) == (1, X.nbytes)
        with litegpu.load(data, backend=backend, outputs=[np.int64(index_of(data, "hidden")), "x"]) as model:
            assert [spec.name for spec in model.outputs] == ["hidden", "x"]
            assert_close(model(X), [expected(expected(X), 1), X], 1e-5)


def test_what_comes_after_them_may_be_unknown(backend):
    with pytest.raises(litegpu.UnsupportedError):
        litegpu.load(three_layers("CUSTOM:Nobody"), backend=backend)
    with litegpu.load(three_layers("CUSTOM:Nobody"), backend=backend, outputs=["embedding"]) as model:
        assert_close(model(X), [expected(X)], 1e-5)


def test_a_signature_of_the_main_graph_follows_and_others_do_not(backend):
    data = models.with_signatures(a=models.layer, b=lambda b, x: models.layer(b, x, 1))
    with litegpu.load(data, backend=backend, outputs=["y", "y"], shapes={"x": (5, 16)}) as model:
        assert_close(model.signature("a")(x=sample(batch=5)), [expected(sample(batch=5))] * 2, 1e-5)
        assert_close(model.signature("b")(x=X), [expected(X, 1)], 1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_shapes_resize_the_model_and_travel_with_it(backend, dynamic):
    data, x = dense(dynamic=dynamic), sample(batch=7)
    for name in ("x", index_of(data, "x")):
        with litegpu.load(data, backend=backend, shapes={name: [7, 16]}, outputs=[index_of(data, "x"), 2]) as model:
            with pickle.loads(pickle.dumps(model)) as copy:
                assert [spec.shape for spec in copy.inputs + copy.outputs] == [(7, 16)] * 3
                assert_close(copy(x), [x, expected(x)], 1e-5)
            with pytest.raises(litegpu.InputError, match=r"must have shape \[7, 16\]"):
                model(X)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": ["embeding"]}, "did you mean 'embedding'"),
        ({"outputs": [99]}, "has 0 to"),
        ({"outputs": [-1]}, "has 0 to"),
        ({"outputs": []}, "is empty"),
        ({"outputs": [1.0]}, "not by float"),
        ({"outputs": {"x", "hidden"}}, "must be a list"),
        ({"shapes": [(1, 16)]}, "must map"),
        ({"shapes": {"hidden": (1, 16)}}, "inputs are 'x'"),
        ({"shapes": {"x": 3}}, "tuple of ints"),
        ({"shapes": {"x": (-1, 16)}}, "negative"),
        ({"shapes": {"x": (3, 5)}}, "cannot run on inputs of shapes"),
    ],
)
def test_a_bad_choice_is_refused(keywords, message):
    with pytest.raises(litegpu.InputError, match=message):
        litegpu.load(three_layers(), **keywords)
