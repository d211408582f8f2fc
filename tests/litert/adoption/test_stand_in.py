"""The interpreter that unedited programs get, and when it hands a model over to the real LiteRT."""

import ctypes.util
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import interpreter as real
from delegated import only_in_litert
from reference import LiteRT, run_litert
from support.models import accumulator, dense, expected, layer, sample, with_signatures

import litegpu
from litegpu.litert.adoption import race
from litegpu.litert.adoption.stand_in import Interpreter, OpResolverType, load_delegate
from litegpu.ops import OPS
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES

pytestmark = pytest.mark.usefixtures("settings")


@pytest.fixture(autouse=True)
def lacking_an_operator(monkeypatch):
    """LiteRT has hardly any that litegpu lacks."""
    monkeypatch.delitem(OPS, "HASHTABLE_LOOKUP")


def call(it, x):
    it.set_tensor(it.get_input_details()[0]["index"], x)
    it.invoke()
    return it.get_tensor(it.get_output_details()[0]["index"])


def partly_unknown(b, x):
    return layer(b, only_in_litert(b, x))


def lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("litegpu: ")]


def test_one_line_says_where_a_model_runs(capsys, settings):
    for _ in range(2):
        it = Interpreter(Path("model.tflite"))
        it.allocate_tensors()
        assert_close(call(it, sample()), expected(sample()))
    (line,) = lines(capsys)
    assert line.startswith(f"litegpu: model.tflite runs on {it.report.device.id} ({it.report.device.name}")
    Path("model.tflite").rename("a\x1b[2J\n.tflite")
    Interpreter("a\x1b[2J\n.tflite").allocate_tensors()
    assert r"a\x1b[2J\n.tflite runs" in lines(capsys)[0]
    settings(quiet=True)
    Interpreter(model_content=dense()).allocate_tensors()
    assert lines(capsys) == []


def test_what_litegpu_lacks_goes_to_litert_with_the_delegate(capsys):
    b = GraphBuilder()
    data = b.build(partly_unknown(b, b.input(sample())))
    it = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    result = it.tensor(it.get_output_details()[0]["index"])
    it.allocate_tensors()
    assert_close(call(it, sample()), run_litert(data, [sample()])[0])
    assert_close(result(), run_litert(data, [sample()])[0])
    assert ([op.op for op in it.report.gpu_ops], [op.op for op in it.report.cpu_ops]) == (
        ["FULLY_CONNECTED"],
        ["HASHTABLE_LOOKUP"],
    )
    (line,) = lines(capsys)
    assert "in LiteRT, with litegpu's delegate on" in line and "HASHTABLE_LOOKUP" in line


def test_a_resize_survives_the_hand_over():
    b = GraphBuilder()
    data = b.build(b.op("ABS", only_in_litert(b, b.input(sample()))))
    it = Interpreter(model_content=data)
    it.resize_tensor_input(0, [2, 5])
    it.allocate_tensors()
    assert_close(call(it, sample(width=5)), np.abs(sample(width=5)[::-1]))


def test_signature_runners_follow_the_hand_over():
    it = Interpreter(model_content=with_signatures(plain=layer, odd=partly_unknown))
    plain, odd = it.get_signature_runner("plain"), it.get_signature_runner("odd")
    for _ in range(2):
        assert_close(plain(x=sample())["y"], expected(sample()))
        assert_close(odd(x=sample())["y"], expected(sample()[::-1]))
    assert odd.get_input_details()["x"]["shape"].tolist() == [2, 16] and "delegate" in it.report.notes[-1]


def test_when_nothing_can_run_it_the_error_is_litegpus(settings):
    b = GraphBuilder()
    mystery = b.build(b.op("CUSTOM:Mystery", b.input(b.random(2)), shape=(2,)))
    with pytest.raises(RuntimeError, match=r"(?s)Mystery.*register_op.*LiteRT fails too"):
        Interpreter(model_content=mystery).allocate_tensors()
    with pytest.raises(ValueError, match="missing"):
        Interpreter("missing.tflite")
    settings(cpu_fallback=False)
    with pytest.raises(litegpu.UnsupportedError):
        Interpreter(model_content=with_signatures(odd=partly_unknown)).allocate_tensors()
    settings(litert=False)
    with pytest.raises(litegpu.UnsupportedError, match="LiteRT is not installed"):
        Interpreter(model_content=with_signatures(odd=partly_unknown)).allocate_tensors()


def test_a_named_device_is_not_replaced(settings):
    settings(device="vk:99")
    with pytest.raises(litegpu.DeviceError):
        Interpreter("model.tflite")


@pytest.mark.parametrize("litert", [True, False])
def test_without_a_gpu_litert_is_better_than_numpy(monkeypatch, capsys, settings, litert):
    monkeypatch.delenv("LITEGPU_BACKEND")
    monkeypatch.setenv("LITEGPU_DISABLE", ",".join(device.backend for device in litegpu.devices()))
    settings(litert=litert, only_if_faster=True)
    it = Interpreter("model.tflite")
    it.allocate_tensors()
    assert_close(call(it, sample()), expected(sample()))
    assert ("runs in LiteRT, on the CPU" if litert else "runs on the CPU, slowly") in lines(capsys)[0]


@pytest.mark.parametrize("litert", [True, False])
@pytest.mark.parametrize("caught", [OSError, ValueError])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_missing_accelerator_is_missing(settings, litert, caught):
    settings(litert=litert)
    for library in ("libedgetpu-absent.so.1.0", ctypes.util.find_library("m")):
        with pytest.raises(caught, match=library):
            load_delegate(library, {"device": "usb"})


def test_a_programs_own_delegate_is_honoured(settings):
    delegate = litegpu.Delegate()
    it = Interpreter("model.tflite", experimental_delegates=[delegate])
    it.allocate_tensors()
    assert_close(call(it, sample()), expected(sample()))
    assert delegate.report.gpu_ops and it._native_handle()


@pytest.fixture
def slow(monkeypatch, settings, folder):
    """Makes one of the two interpreters lose, and counts the models that are timed."""
    settings(only_if_faster=True, cache_dir=folder / "cache")
    timed, median = [], race._median_ms
    monkeypatch.setattr(race, "_SECONDS", 0)
    monkeypatch.setattr(race, "_median_ms", lambda each: timed.append(each) or median(each))

    def choose(loser):
        clock = iter(np.cumsum([1.0 + (loser == who) for who in ("litegpu", "LiteRT") for _ in range(8)]))
        monkeypatch.setattr(race, "time", type(time)("time"))
        race.time.perf_counter = lambda: next(clock)
        return timed

    return choose


@pytest.mark.parametrize("loser", ["litegpu", "LiteRT"])
def test_the_faster_runs_and_the_answer_is_cached(slow, loser, capsys):
    timed, data = slow(loser), accumulator()
    for _ in range(2):
        it, judge = Interpreter(model_content=data), LiteRT(data)
        source = it.tensor(0)
        it.allocate_tensors()
        for seed in range(3):
            source()[...] = sample(seed)
            it.invoke()
            # The trial runs have left the state alone.
            assert_close(it.get_tensor(it.get_output_details()[0]["index"]), judge([sample(seed)])[0])
        assert (it.report.device is None) == (loser == "litegpu")
    assert len(timed) == 2
    (line,) = lines(capsys)
    assert " ms on the CPU" in line and ("runs in LiteRT" in line) == (loser == "litegpu")


def test_the_race_is_run_at_the_shapes_of_the_first_call(slow):
    data = dense(dynamic=True)
    for count, batch in ((2, 3), (4, 5), (4, 3)):
        timed, it = slow("litegpu"), Interpreter(model_content=data)
        it.allocate_tensors()
        it.resize_tensor_input(0, [batch, 16])
        it.allocate_tensors()
        assert_close(call(it, sample(batch=batch)), expected(sample(batch=batch)))
        assert len(timed) == count


def test_an_intermediate_tensor_is_still_there_when_litert_wins(slow):
    slow("litegpu")
    b = GraphBuilder()
    it = Interpreter(model_content=b.build(b.op("ABS", layer(b, b.op("ABS", layer(b, b.input(sample())))))))
    index = it._get_op_details(0)["outputs"][0]
    it.allocate_tensors()
    for seed in range(2):
        call(it, sample(seed))
        assert_close(it.get_tensor(index), expected(sample(seed)))
    assert it.report.device is None


def test_a_signature_is_raced_too(slow):
    slow("litegpu")
    it = Interpreter(model_content=with_signatures(only=layer))
    assert_close(it.get_signature_runner()(x=sample())["y"], expected(sample()))
    assert it.report.device is None


def test_without_litert_there_is_no_race(settings, capsys):
    settings(only_if_faster=True, litert=False)
    it = Interpreter("model.tflite")
    it.allocate_tensors()
    assert_close(call(it, sample()), expected(sample()))
    assert it.report.gpu_ops and lines(capsys)[0].endswith("not timed, as LiteRT is not installed")


def test_frigates_calls():
    """It reads an SSD's outputs through views, which it drops before the next frame."""
    data, inputs = CASES["detection_fast"].make()

    def detector(kind):
        it = kind(model_content=data, num_threads=3)
        it.allocate_tensors()
        sources, results = it.get_input_details(), it.get_output_details()

        def detect(scale):
            for detail, array in zip(sources, inputs, strict=True):
                it.set_tensor(detail["index"], array * np.float32(scale))
            it.invoke()
            boxes, classes, scores, count = (it.tensor(detail["index"])()[0] for detail in results)
            return np.array([[classes[i], scores[i], *boxes[i]] for i in range(int(count))])

        return [detect(1), detect(0.9)]

    want = detector(real.Interpreter)
    assert len(want[0])
    assert_close(detector(Interpreter), want)


@pytest.mark.parametrize("case", ["conv_2d_int8", "conv_3x3"])
def test_ultralytics_calls(case):
    """Its files end in a zip of metadata. It feeds transposed views, looks types up in a set, and edits results."""
    Path("yolo.tflite").write_bytes(CASES[case].make()[0])
    with zipfile.ZipFile("yolo.tflite", "a") as archive:
        archive.writestr("metadata.json", "{}")

    def predict(kind):
        it = kind("yolo.tflite", num_threads=4)
        it.allocate_tensors()
        (source,), (result,) = it.get_input_details(), it.get_output_details()
        image = GraphBuilder().random(*source["shape"][[0, 3, 1, 2]]).transpose(0, 2, 3, 1)
        if source["dtype"] in {np.int8, np.int16}:
            scale, zero_point = source["quantization"]
            image = (image / scale + zero_point).clip(-128, 127).astype(source["dtype"])
        it.set_tensor(source["index"], image)
        it.invoke()
        it.get_tensor(result["index"])[:, [0]] *= 2
        return it.get_tensor(result["index"])

    assert_close(predict(Interpreter), predict(real.Interpreter), quantized=True)
