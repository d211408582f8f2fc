"""OpenGL buffers, and jobs that are recorded and replayed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from support.gl_bench import NBYTES, X, raw, run

from litegpu_gl import enums as GL


def test_buffers_keep_bytes_at_any_offset(bench):
    buffer, data = bench.keep(bench.device.allocate(1000)), np.arange(1000).astype(np.uint8)
    buffer.write(0, data)
    buffer.write(13, data[:7])
    out = np.empty(20, np.uint8)
    buffer.read(5, out)
    assert out.tolist() == [*range(5, 13), *range(7), *range(20, 25)]


def test_dependent_dispatches_replay(bench):
    recording = bench.chain(33)
    for shift in range(3):
        np.testing.assert_array_equal(run(recording, X + shift), X + shift + 33)


def test_empty_jobs_and_short_arrays(bench):
    bench.record([], [], []).run([], [])
    views = [bench.view(), bench.view()]
    inputs, outputs = [raw(X)[:-3], raw(X + 1)], [np.empty(NBYTES - 3, np.uint8), np.empty(5, np.uint8)]
    bench.record(views, [], views).run(inputs, outputs)
    np.testing.assert_array_equal(outputs[0], inputs[0])
    np.testing.assert_array_equal(outputs[1], inputs[1][:5])


def test_recordings_in_flight_keep_their_own_results(bench):
    src, dst, program = bench.view(), bench.view(), bench.program("x + 1.0f")
    recordings, x = [bench.record([src], [(program, src, dst)], [dst]) for _ in range(2)], X.copy()
    for recording in recordings:
        recording.submit([raw(x)])
        x += 100
    for shift, recording in zip((1, 101), recordings, strict=True):
        recording.collect([raw(x)])
        np.testing.assert_array_equal(x, X + shift)


def test_profile_times_each_dispatch(bench):
    times = bench.chain(3).profile()
    assert len(times) == 3 and all(time > 0 for time in times)


def test_timer_queries_are_used_again(bench, monkeypatch):
    monkeypatch.setattr(bench.gl, "timers", bench.gl.has("EXT_disjoint_timer_query") or not bench.gl.es)
    recording, pool = bench.chain(3), bench.device.context.mgl.extra
    assert len(recording.profile()) == 3
    made = set(pool)
    assert len(recording.profile()) == 3 and set(pool) == made and len(made) >= 3 * bench.gl.timers


def test_shared_memory_is_not_staged_unless_the_job_is_long(bench, monkeypatch):
    monkeypatch.setattr(bench.device, "info", replace(bench.device.info, kind="integrated"))
    copies, mgl = [], bench.device.context.mgl
    copy, wait = mgl.copy_buffer, bench.gl.ClientWaitSync
    monkeypatch.setattr(mgl, "copy_buffer", lambda *args: copies.append(copy(*args)))
    recording = bench.chain(2)
    monkeypatch.setattr(bench.gl, "ClientWaitSync", lambda sync, *_: wait(sync, 0, 10**10))
    np.testing.assert_array_equal(run(recording), X + 2)
    assert not copies
    monkeypatch.setattr(bench.gl, "ClientWaitSync", lambda *args: wait(*args) if copies else GL.TIMEOUT_EXPIRED)
    np.testing.assert_array_equal(run(recording, X + 1), X + 3)
    assert len(copies) == 1


def test_many_threads_at_once(bench):
    program = bench.program("x + 1.0f")

    def work(length):
        recording = bench.chain(length, program)
        return all(np.array_equal(run(recording, X + i), X + i + length) for i in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(1, 9)))
