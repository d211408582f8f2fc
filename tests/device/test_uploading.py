"""Constants are packed and sent in blocks, by several threads."""

import threading

import numpy as np
import pytest

from litegpu import parallel
from litegpu.device import uploading
from litegpu.graph import Constant
from litegpu.graph.values import copy_into
from litegpu.kernels.product.winograd import winograd_filters

RNG = np.random.default_rng(0)


def numbers(*shape, dtype=np.float32):
    return Constant.of(RNG.integers(-100, 100, shape).astype(dtype))


VALUES = [
    numbers(),
    numbers(0, 3),
    numbers(3, dtype=np.int8),
    numbers(1001, 3, dtype=np.int8),
    numbers(7, 333, dtype=np.int8).transpose((1, 0)),
    numbers(3, 50, 70).transpose((0, 2, 1)),
    numbers(2, 3, 500).astype(np.float16),
    numbers(33, 45).transpose((1, 0)).pad_to(4, 4).astype(np.float16),
    numbers(5).broadcast((300, 5)),
    # The blocks' sizes cut it within a row, within a plane and between planes. Its sums are exact.
    Constant(winograd_filters, (16, 4, 20), np.float32, numbers(1, 20, 36).transpose((0, 2, 1)), 2),
]


@pytest.mark.parametrize("block_bytes", [64, 1000, 1 << 20])
def test_each_byte_is_sent_once_and_in_whole_words(monkeypatch, block_bytes):
    monkeypatch.setattr(uploading, "_BLOCK_BYTES", block_bytes)
    placed, want, sent = [], b"", []
    for value in VALUES:
        placed.append((len(want), value))
        want += value.array().tobytes() + bytes(16 - value.nbytes % 16)
    parallel.in_parallel(uploading.upload_tasks(placed, len(want), lambda at, data: sent.append((at, data.copy()))))
    sent.sort(key=lambda piece: piece[0])
    assert b"".join(data.tobytes() for _, data in sent) == want
    assert [start for start, _ in sent] == np.cumsum([0, *(len(data) for _, data in sent[:-1])]).tolist()
    assert all(start % 4 == 0 and len(data) <= 5 * block_bytes for start, data in sent)


@pytest.mark.parametrize("shape", [(600, 128), (1100, 3, 3, 128), (700, 100), (9000, 5)])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_a_transposition_in_strips_is_exact(shape, dtype):
    source = np.moveaxis(numbers(*shape, dtype=dtype).array(), 0, -1)
    for view in (source, source[1:4], source[::-1]):
        copy_into(target := np.empty(view.shape, np.float16), view)
        assert np.array_equal(target, view)


@pytest.fixture
def helpers(monkeypatch):
    monkeypatch.setattr(parallel, "_HELPERS", max(parallel._HELPERS, 1))


@pytest.mark.usefixtures("helpers")
def test_an_interrupted_caller_waits_for_the_task_in_hand_and_starts_no_other():
    started, interrupted, log = threading.Event(), threading.Event(), []

    def task():
        log.append("start")
        started.set()
        interrupted.wait(10)
        threading.Event().wait(0.05)
        log.append("end")

    def interrupt():
        assert started.wait(10)
        interrupted.set()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        parallel.in_parallel([task] * 100, interrupt)
    assert 0 < log.count("start") == log.count("end") < 100


@pytest.mark.usefixtures("helpers")
def test_a_helpers_failure_reaches_the_caller():
    taken = threading.Event()

    def fail():
        taken.set()
        raise OSError("cut short")

    with pytest.raises(OSError, match="cut short"):
        parallel.in_parallel([fail, int], lambda: taken.wait(10))


def test_with_one_thread_the_caller_does_all():
    threads = []
    parallel.in_parallel([lambda: threads.append(threading.get_ident())] * 50, threads=1)
    assert threads == [threading.get_ident()] * 50
