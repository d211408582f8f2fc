"""Scatters that change little of a tensor: right for any indices, and in place where the caller allows."""

import numpy as np
import pytest

import litegpu
from litegpu.api.inspection import dispatches
from litegpu.passes import lower, specialize
from litegpu.passes.optional import optimize
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder
from litegpu.testing.cases.stablehlo import scatter
from litegpu.tflite import read_model

SHAPE = (64, 4, 6)
# Two are for the same row.
INDICES = np.int32([[9, 1], [63, 3], [9, 1], [0, 0]])


def spread(b, at, values):
    return b.op("SCATTER_ND", at, values, SHAPE)


def ones(like, dtype=None):
    return np.ones(like.shape, dtype or like.dtype)


def blended(b, x, at, new):
    kept = b.op("SUB", ones(x), spread(b, at, ones(new)))
    return b.op("ADD", b.op("MUL", kept, x), spread(b, at, new))


def selected(b, x, at, new):
    return b.op("SELECT_V2", b.op("CAST", spread(b, at, ones(new)), dtype=bool), spread(b, at, new), x, dtype=x.dtype)


def stablehlo(op):
    return lambda b, x, at, new: scatter(b, op, [x, at, new], 1, (0, 1), (0, 1), (1,))


FORMS = {
    "add": lambda b, x, at, new: b.op("ADD", spread(b, at, new), x),
    "subtract": lambda b, x, at, new: b.op("SUB", x, spread(b, at, new)),
    "blend": blended,
    "select": selected,
    "twice": lambda b, x, at, new: blended(b, b.op("ADD", x, spread(b, at, new)), at, new),
    "stablehlo": stablehlo(None),
    "stablehlo add": stablehlo("STABLEHLO_ADD"),
}
NOT_UPDATES = {
    "reversed": lambda b, x, at, new: b.op("SUB", spread(b, at, new), x),
    "other marks": lambda b, x, at, new: b.op(
        "ADD", b.op("MUL", x, b.op("SUB", ones(x), spread(b, at, 2 * ones(new)))), spread(b, at, new)
    ),
    "other rows": lambda b, x, at, new: b.op(
        "SELECT_V2",
        spread(b, b.op("REVERSE_V2", b.op("MINIMUM", at, 2), [1]), ones(new, bool)),
        spread(b, at, new),
        x,
        dtype=x.dtype,
    ),
}


def built(define, dtype=np.float32):
    rng, b = np.random.default_rng(0), GraphBuilder()
    inputs = [rng.integers(-99, 99, SHAPE).astype(dtype), INDICES, rng.integers(-9, 9, (4, 6)).astype(dtype)]
    if dtype == np.float32:
        inputs[0][[0, 1, 63], [0, 0, 3], 0] = np.inf, np.inf, np.nan
    return b.build(define(b, *map(b.input, inputs))), inputs


def as_written(data, inputs):
    """In NumPy, operator by operator. LiteRT's sums turn infinities into the largest float."""
    return run_graph(lower(read_model(data).subgraphs[0]), inputs, {})[0]


def assert_updates_in_place(data, inputs, want, backend):
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        np.testing.assert_array_equal(model(*inputs)[0], want, strict=True)
        x = litegpu.to_device(inputs[0], backend=backend)
        np.testing.assert_array_equal(model.on_device(x, *inputs[1:])[0].numpy(), want)
        model.on_device(x, *inputs[1:], out=x)
        np.testing.assert_array_equal(x.numpy(), want)
        assert all(each.groups == 1 for each in dispatches(model))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("form", FORMS)
def test_only_the_rows_that_change_are_touched(backend, form, dtype):
    data, inputs = built(FORMS[form], dtype)
    graph = lower(read_model(data).subgraphs[0])
    (want,) = run_graph(graph, inputs, {})
    assert_updates_in_place(data, inputs, want, backend)
    with litegpu.load(data, backend=backend) as model:
        optimized = optimize(specialize(graph, [x.shape for x in inputs], {}), model.report.device.info)
    np.testing.assert_array_equal(run_graph(optimized, inputs, {})[0], want)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("op", [None, "STABLEHLO_MAXIMUM", "STABLEHLO_MULTIPLY"])
def test_windows_may_overlap_and_stick_out(backend, op, dtype):
    rng, b = np.random.default_rng(0), GraphBuilder()
    starts = np.int32([[-1, 0, 1, 38, 2**31 - 1, -(2**31), 1], [-2, 0, 1, 28, 0, 0, 1]])
    inputs = [rng.integers(-9, 9, (40, 30)).astype(dtype), starts, rng.integers(-9, 9, (3, 7, 3)).astype(dtype)]
    data = b.build(scatter(b, op, [*map(b.input, inputs)], 0, (0, 1), (), (0, 2)))
    want = as_written(data, inputs)
    assert_updates_in_place(data, inputs, want, backend)


@pytest.mark.parametrize("form", NOT_UPDATES)
def test_what_only_looks_like_an_update_keeps_its_meaning(backend, form):
    data, inputs = built(NOT_UPDATES[form])
    with litegpu.load(data, backend=backend) as model:
        np.testing.assert_array_equal(model(*inputs)[0], as_written(data, inputs))


@pytest.mark.parametrize("form", ["blend", "stablehlo"])
def test_the_old_values_stay_for_their_other_readers(backend, form):
    data, inputs = built(lambda b, x, at, new: b.op("CONCATENATION", FORMS[form](b, x, at, new), x, axis=0))
    with litegpu.load(data, backend=backend) as model:
        np.testing.assert_array_equal(model(*inputs)[0], as_written(data, inputs))


def test_an_index_out_of_range_changes_no_row(backend):
    data, (before, _, new) = built(blended)
    with litegpu.load(data, backend=backend) as model:
        x = litegpu.to_device(before, backend=backend)
        with pytest.raises(litegpu.InputError, match="SCATTER_ND: an index is outside"):
            model.on_device(x, INDICES + np.int32([1, 0]), new, out=x)[0].numpy()
        np.testing.assert_array_equal(x.numpy(), before)
