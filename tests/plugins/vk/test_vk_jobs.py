"""Vulkan's buffers and recordings."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from support.vk_bench import RNG, Bench, assert_adds, raw

from litegpu.plugin import (
    Job,
)


def test_buffer_round_trip_in_pieces(bench):
    data = RNG.integers(256, size=(9 << 20) + 3, dtype=np.uint8)
    view, out = bench.filled(data), np.zeros_like(data)
    view.buffer.read(view.offset, out)
    assert np.array_equal(out, data)
    with pytest.raises(ValueError, match="outside"):
        view.buffer.write(view.offset + 1, data)


@pytest.mark.parametrize(("steps", "length"), [(0, 256), (1, 64), (33, 256), (2, 64 * 50_001)])
def test_dependent_dispatches_replay(bench, steps, length):
    recording = bench.keep(bench.device.record(bench.chain(steps, length)))
    for _ in range(3):
        assert_adds(recording, steps, length)


def test_empty_job(bench):
    recording = bench.keep(bench.device.record(Job((), (), ())))
    recording.run([], [])
    assert recording.profile() == []


def test_transfers_keep_to_their_views(bench):
    whole = bench.filled(np.full(4096, 7, np.uint8))
    views = tuple(whole.buffer.view(whole.offset + 1024 * i, size) for i, size in enumerate([4, 20, 1000]))
    inputs = [RNG.integers(256, size=size, dtype=np.uint8) for size in (1, 20, 998)]
    outputs = [np.zeros_like(data) for data in inputs]
    bench.keep(bench.device.record(Job(views, (), views))).run(inputs, outputs)
    after = np.zeros((4, 1024), np.uint8)
    whole.buffer.read(whole.offset, after)
    for view, data, out, row in zip(views, inputs, outputs, after, strict=False):
        np.testing.assert_array_equal(out, data)
        assert (row[view.size :] == 7).all()


@pytest.mark.parametrize("length", [256, 64 * 50_001])
def test_two_recordings_in_flight(bench, length):
    job = bench.chain(4, length)
    recordings = [bench.keep(bench.device.record(job)) for _ in range(2)]
    data = np.empty(length, np.float32)
    for value, recording in enumerate(recordings):
        data[:] = 100 * value
        recording.submit([raw(data)])
    for value, recording in enumerate(recordings):
        recording.collect([raw(data)])
        assert (data == 100 * value + 4).all()


def test_profile(bench):
    times = bench.keep(bench.device.record(bench.chain(3, 1 << 16))).profile()
    assert len(times) == 3 and min(times) >= 0 and sum(times) > 0


def test_many_threads(bench):
    def work(steps):
        with ExitStack() as cleanup:
            own = Bench(bench.device, cleanup)
            recording = own.keep(own.device.record(own.chain(steps)))
            for _ in range(10):
                assert_adds(recording, steps)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_shared_memory_is_not_staged(bench, inject):
    from litegpu_vk.api import vk

    copies = []
    inject("vkCmdCopyBuffer", lambda *args: copies.append(vk.vkCmdCopyBuffer(*args)))
    job = bench.chain(2)
    buffer = job.uploads[0].buffer
    assert buffer.host_writes == (bench.device.info.kind == "integrated") or "llvmpipe" not in bench.device.info.name
    assert_adds(bench.keep(bench.device.record(job)), 2)
    buffer.write(0, np.zeros(4))
    assert len(copies) == 2 * (not buffer.host_writes) + (not buffer.host_reads)


def test_a_run_waits_for_what_is_in_flight(bench):
    length = 64 * 5001
    job, data = bench.chain(8, length), np.full(length, 100, np.float32)
    first, second = (bench.keep(bench.device.record(job)) for _ in range(2))
    first.submit([raw(data)])
    assert_adds(second, 8, length)
    first.collect([raw(data)])
    assert (data == 108).all()


def test_each_flush_starts_a_submission(bench, inject):
    from litegpu_vk.api import vk

    job, calls = bench.chain(5), []
    job = replace(job, dispatches=tuple(replace(each, flush=k in (0, 2, 4)) for k, each in enumerate(job.dispatches)))
    recording = bench.keep(bench.device.record(job))
    assert_adds(recording, 5)
    inject("vkQueueSubmit", lambda *args: calls.append(args) or vk.vkQueueSubmit(*args))
    assert_adds(recording, 5)
    assert len(calls) == 3
    assert len(recording.profile()) == 5 and len(calls) == 6
