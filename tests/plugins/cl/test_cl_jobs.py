"""OpenCL buffers, and jobs that are recorded and replayed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.cl_bench import VALUES, chain, raw, run

from litegpu.plugin import (
    Job,
)


def test_buffers_copy_at_offsets(device, keep):
    memory, out = keep(device.allocate(64)), np.zeros(6, np.uint8)
    memory.write(0, np.arange(64, dtype=np.uint8))
    memory.write(9, np.array([200, 201], np.uint8))
    memory.write(64, np.zeros(0, np.uint8))
    memory.read(7, out)
    assert out.tolist() == [7, 8, 200, 201, 11, 12]


def test_dependent_dispatches_replay(device, keep, increment):
    recording = keep(device.record(chain(device, keep, increment)))
    for shift in range(3):
        np.testing.assert_array_equal(run(recording, VALUES + shift), VALUES + shift + 3)
    times = recording.profile()
    assert len(times) == 3 and all(time >= 0 for time in times)


def test_two_recordings_of_one_job_keep_their_own_results(device, keep, increment):
    job = chain(device, keep, increment)
    recordings = [keep(device.record(job)) for _ in range(2)]
    values = VALUES.copy()
    for recording in recordings:
        recording.submit([raw(values)])
        values += 100
    for shift, recording in zip((103, 3), reversed(recordings), strict=True):
        recording.collect([raw(values)])
        np.testing.assert_array_equal(values, VALUES + shift)


def test_empty_jobs_and_short_arrays(device, keep):
    empty = keep(device.record(Job((), (), ())))
    empty.run([], [])
    assert empty.profile() == []
    view, out = keep(device.allocate(8)).view(0, 8), np.zeros(5, np.uint8)
    keep(device.record(Job((view,), (), ()))).run([np.arange(5, dtype=np.uint8)], [])
    keep(device.record(Job((), (), (view,)))).run([], [out])
    assert out.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("pinned", [False, True])
def test_small_downloads_that_lie_near_each_other_share_a_copy(device, keep, monkeypatch, pinned):
    from litegpu_cl import dispatch

    data = np.random.default_rng(0).integers(0, 256, (2, 1 << 20), np.uint8)
    buffers = [keep(device.allocate(len(each))) for each in data]
    for buffer, each in zip(buffers, data, strict=True):
        buffer.write(0, each)
    near = [(0, 1024, 252), (0, 256, 4), (0, 1024, 8), (0, 9216, 64)]
    places = [*near[:2], (0, 1 << 19, 4), (1, 512, 16), (0, 16384, 1 << 18), *near[2:]]
    outputs = [np.zeros(size, np.uint8) for *_, size in places]
    copies, real = [], dispatch._copies
    monkeypatch.setattr(dispatch, "_copies", lambda *args: copies.append(len(args[1])) or real(*args))
    monkeypatch.setattr(dispatch, "is_pinned", lambda *_: pinned)
    recording = keep(device.record(Job((), (), tuple(buffers[n].view(at, size) for n, at, size in places))))
    recording.stream([], outputs)
    recording.collect(outputs)
    assert copies[-1] == 4
    for got, (number, at, size) in zip(outputs, places, strict=True):
        np.testing.assert_array_equal(got, data[number, at : at + size])


def test_submissions_from_threads_do_not_interleave(device, keep, increment):
    job = chain(device, keep, increment)
    recordings = [keep(device.record(job)) for _ in range(8)]

    def work(shift):
        return all((run(recordings[shift], VALUES + shift) == VALUES + shift + 3).all() for _ in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_shared_memory_is_staged_only_for_jobs_left_in_flight(device, keep, increment, monkeypatch):
    from litegpu_cl import dispatch

    staged, staging = [], dispatch.Staging
    monkeypatch.setattr(dispatch, "Staging", lambda *args: staged.append(args) or staging(*args))
    recording, out = keep(device.record(chain(device, keep, increment))), np.zeros_like(VALUES)
    np.testing.assert_array_equal(run(recording), VALUES + 3)
    assert len(staged) == (device.info.kind != "integrated")
    recording.submit([raw(VALUES + 1)])
    recording.collect([raw(out)])
    np.testing.assert_array_equal(out, VALUES + 4)
    assert len(staged) == 1


def test_a_command_buffer_replaces_the_launches_between_flushes(device, keep, increment, monkeypatch):
    if not device._recorder:
        pytest.skip("the driver has no command buffers")
    statuses, enqueue = [], device._recorder._enqueue
    monkeypatch.setattr(device._recorder, "_enqueue", lambda *args: statuses.append(enqueue(*args)) or statuses[-1])
    job = chain(device, keep, increment, 9)
    dispatches = tuple(replace(each, flush=at == 4) for at, each in enumerate(job.dispatches))
    recording = keep(device.record(replace(job, dispatches=dispatches)))
    for shift in range(200):
        np.testing.assert_array_equal(run(recording, VALUES + shift), VALUES + shift + 9)
    assert len(statuses) == 2 * 200 and statuses[:2] == [0, 0]


@pytest.mark.parametrize("step", ["_add", "_enqueue"])
def test_kernels_that_a_command_buffer_refuses_are_launched_one_by_one(device, keep, increment, monkeypatch, step):
    if device._recorder:
        monkeypatch.setattr(device._recorder, step, lambda *args: -59)
    np.testing.assert_array_equal(run(keep(device.record(chain(device, keep, increment)))), VALUES + 3)
