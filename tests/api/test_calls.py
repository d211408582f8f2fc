"""Loading, and inputs and outputs as users pass them."""

import os
import warnings

import numpy as np
import pytest
from support import models
from support.models import dense, expected, is_right, sample

import litegpu
from litegpu.testing import GraphBuilder, quantization

X = sample()


class Foreign:
    """Like a tensor of PyTorch that takes part in autograd."""

    def detach(self):
        return OnlyDlpack()


class OnlyDlpack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


class OnAGpu:
    def __array__(self, *arguments, **options):
        raise TypeError("use .cpu() first")


def echo(value, **keywords):
    b = GraphBuilder()
    return b.build(b.input(value, **keywords))


def test_inputs_in_every_form_give_the_clean_result(backend):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    forms = [np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2], X[::-1].copy()[::-1], unaligned, X.astype(">f4")]
    forms += [X.astype(np.float64), X.tolist(), memoryview(X), np.ma.array(X), Foreign()]
    with litegpu.load(dense(), backend=backend) as model:
        (want,) = model(X)
        assert is_right([want], X)
        for form in forms:
            assert np.array_equal(model(form)[0], want)
        assert np.array_equal(model(x=X)[0], want) and np.array_equal(model({"x": X})[0], want)
        assert np.array_equal(model(np.broadcast_to(X[0], X.shape))[0], want[[0, 0]])


IMAGE = np.zeros((1, 4, 5, 3), np.float32)
STORED = {"quant": quantization(0.5, 3)}


@pytest.mark.parametrize(
    "data, value, mend",
    [
        (echo(IMAGE), IMAGE.astype(np.uint8), "/ 255"),
        (echo(IMAGE), IMAGE.astype(np.int64), "astype"),
        (echo(IMAGE), IMAGE[0], r"x\[None\]"),
        (echo(IMAGE), IMAGE.transpose(0, 3, 1, 2), "channels last"),
        (echo(IMAGE), IMAGE[:, :2], "resize"),
        (echo(IMAGE), IMAGE.astype(np.complex64), "must be float32"),
        (echo(IMAGE), None, "not NoneType"),
        (echo(IMAGE), "photo.png", "must be float32"),
        (echo(IMAGE), [[1], [1, 2]], "no array"),
        (echo(IMAGE), OnAGpu(), "cpu"),
        (echo(IMAGE.astype(np.int8), **STORED), IMAGE, r"x / 0.5 \+ 3"),
        (echo(IMAGE.astype(np.int8), **STORED), IMAGE.astype(np.uint8), "- 128"),
        (echo([1]), [2**31], "outside the range"),
        (echo([1]), [0.5], "astype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_input_is_told_its_mend(backend, data, value, mend):
    with litegpu.load(data, backend=backend) as model, pytest.raises(litegpu.InputError, match=mend):
        model(value)


def test_wrong_arguments(backend):
    with litegpu.load(dense(), backend=backend) as model:
        for arguments, named, problem in [([], {}, "takes 1"), ([X, X], {}, "takes 1"), ([X], {"x": X}, "twice")]:
            with pytest.raises(litegpu.InputError, match=problem):
                model(*arguments, **named)
        with pytest.raises(litegpu.InputError, match=r"no input named 'y'; its inputs are 'x'"):
            model(y=X)


def test_wrong_sources_and_options(tmp_path):
    for source, problem in [(tmp_path / "absent", "No such file"), (tmp_path, "directory"), (os.devnull, "device")]:
        with pytest.raises(litegpu.ModelError, match=problem):
            litegpu.load(source)
    for arguments, fields in [([3], {}), ([dense(), {}], {}), ([dense()], {"backened": "vk"})]:
        with pytest.raises(litegpu.InputError):
            litegpu.load(*arguments, **fields)


def test_nan_and_infinity_stay_in_their_item_and_call(backend):
    b = GraphBuilder()
    x = b.op("CONV_2D", b.input(b.random(3, 5, 5, 3)), b.random(6, 3, 3, 3), b.random(6))
    x = b.op("DEPTHWISE_CONV_2D", x, b.random(1, 3, 3, 6), b.random(6), depth_multiplier=1)
    x = b.op("FULLY_CONNECTED", b.op("MEAN", x, [1, 2]), b.random(5, 6) / 9, None)
    with litegpu.load(b.build(b.op("SOFTMAX", x)), backend=backend, cpu_fallback=False) as model:
        (clean,) = model(*b.samples)
        for poison in (np.nan, np.inf):
            image = b.samples[0].copy()
            image[1] = poison
            (got,) = model(image)
            assert np.array_equal(got[::2], clean[::2]) and np.isnan(got[1]).all()
            assert np.array_equal(model(*b.samples)[0], clean)


def awkward_outputs():
    b = GraphBuilder()
    x = b.input(X)
    y = models.layer(b, x)
    return b.build(y, x, y, b.constant(X))


def test_results_are_the_callers_alone(backend):
    with litegpu.load(awkward_outputs(), backend=backend) as model:
        x = X.copy()
        arrays = [x, *model(x), *model(x)]
        assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
        for array in arrays:
            array[...] = 0
        assert np.allclose(model(X), [expected(X), X, expected(X), X], atol=1e-4)


def test_out_is_filled_and_may_be_the_input(backend):
    for data, want in [(dense(), [expected(X)]), (awkward_outputs(), [expected(X), X, expected(X), X])]:
        with litegpu.load(data, backend=backend) as model:
            out = [X.copy() for _ in want]
            results = model(out[0], out=out)
            assert all(a is b for a, b in zip(results, out, strict=True)) and np.allclose(out, want, atol=1e-4)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [np.matrix, np.ma.array])
def test_out_may_be_a_subclass_of_ndarray(kind, backend):
    with litegpu.load(dense(), backend=backend) as model:
        out = kind(np.zeros_like(X))
        assert model(X, out=out)[0] is out and np.allclose(out, expected(X), atol=1e-4)


@pytest.mark.parametrize("value", [True, 0, b"folder"])
def test_a_cache_dir_that_is_no_path_is_refused(value):
    with pytest.raises(litegpu.InputError, match="cache_dir must be a folder's path"):
        litegpu.load(dense(), cache_dir=value)


def test_a_wrong_out_is_refused(backend):
    frozen = np.frombuffer(X.tobytes(), np.float32).reshape(X.shape)
    with litegpu.load(dense(), backend=backend) as model:
        for out in (5, [], [X, X], X[:1], X.astype(np.float64), np.asfortranarray(X), frozen):
            with pytest.raises(litegpu.InputError, match="out"):
                model(X, out=out)


def test_without_a_device_numpy_runs_with_one_warning(monkeypatch):
    monkeypatch.setenv("LITEGPU_DISABLE", ",".join(device.backend for device in litegpu.devices()))
    monkeypatch.delenv("LITEGPU_BACKEND", raising=False)
    monkeypatch.delenv("LITEGPU_DEVICE", raising=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = litegpu.load(models.accumulator())
        totals = [model(X)[0], *(results[0] for results in model.map([X, X]))]
        model.reset()
        totals.append(model(X, out=np.empty_like(X))[0])
    assert [warning.category for warning in caught] == [litegpu.FallbackWarning]
    assert np.allclose(totals, [1 + calls * expected(X) for calls in (1, 2, 3, 1)], atol=1e-4)
    assert model.report.device is None and model.report.cpu_ops and not model.report.gpu_ops
    with pytest.raises(litegpu.DeviceError, match="cpu_fallback is off"):
        litegpu.load(dense(), cpu_fallback=False)
