"""Large transfers on Vulkan: on queues of their own, and into the caller's memory."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.vk_bench import assert_adds, raw

from litegpu.device.landings import aligned_memory
from litegpu.plugin import UnsupportedError

LENGTH = 64 * 2500


def pinned(bench):
    if not bench.device._context.physical.host_alignment:
        pytest.skip("the device cannot write to the caller's memory")
    memory = aligned_memory(4 * LENGTH)
    bench.keep(bench.device.pin(memory))
    return memory[: 4 * LENGTH].view(np.float32)


def assert_streams(recording, value, out):
    recording.stream([raw(np.full(LENGTH, value, np.float32))], [raw(out)])
    recording.collect([raw(out)])
    assert (out == value + 3).all()


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("spare", [0, 1, 2])
def test_streams_take_the_queues_that_there_are(bench, monkeypatch, spare, flush):
    context, job = bench.device._context, bench.chain(3, LENGTH)
    monkeypatch.setattr(context.physical, "queues", context.physical.queues[: 1 + spare])
    monkeypatch.setattr("litegpu_vk.routes.upload_memory", lambda *_: [6])
    job = replace(job, dispatches=tuple(replace(each, flush=flush) for each in job.dispatches))
    recordings, outs = [bench.keep(bench.device.record(job)) for _ in range(2)], np.zeros((2, LENGTH), np.float32)
    queues, submit = set(), context.submit
    monkeypatch.setattr(context, "submit", lambda all, fence: queues.update(b.queue for b in all) or submit(all, fence))
    for trip in range(3):
        for at, recording in enumerate(recordings):
            recording.stream([raw(np.full(LENGTH, 10 * trip + at, np.float32))], [raw(outs[at])])
        for at, recording in enumerate(recordings):
            recording.collect([raw(outs[at])])
            assert (outs[at] == 10 * trip + at + 3).all()
    assert queues == set(range(len(context.physical.queues))) or context.physical.info.kind == "integrated"
    assert_adds(recordings[0], 3, LENGTH)


def test_the_host_copies_nothing_to_pinned_memory(bench, monkeypatch):
    out, recording, copied = pinned(bench), bench.keep(bench.device.record(bench.chain(3, LENGTH))), []
    monkeypatch.setattr("litegpu_vk.dispatch.copy_bytes", lambda dst, src: copied.append(np.copyto(dst, src)))
    assert_streams(recording, 1, out)
    assert len(copied) == 1
    assert_streams(recording, 2, out.copy())
    assert len(copied) == 3


def test_memory_off_a_page_is_not_pinned(bench):
    with pytest.raises(UnsupportedError):
        bench.device.pin(aligned_memory(4 * LENGTH)[4:])


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_a_stream_may_be_interrupted_between_its_queues(bench, inject, monkeypatch, allowed):
    from litegpu_vk.api import vk

    recording, out, calls = bench.keep(bench.device.record(bench.chain(3, LENGTH))), np.zeros(LENGTH, np.float32), []

    def submit(*args):
        calls.append(args)
        if len(calls) > allowed or args[-1]:
            raise KeyboardInterrupt
        return vk.vkQueueSubmit(*args)

    inject("vkQueueSubmit", submit)
    with pytest.raises(KeyboardInterrupt):
        assert_streams(recording, 1, out)
    monkeypatch.undo()
    assert_streams(recording, 2, out)


@pytest.mark.parametrize(
    ("families", "queues"),
    [
        pytest.param([(15, 16), (12, 2), (14, 8), (44, 7)], [(1, 0), (1, 1)], id="NVIDIA"),
        pytest.param([(15, 1), (14, 4), (44, 1), (4, 1)], [(3, 0)], id="one, after a video decoder's"),
        pytest.param([(7, 1), (6, 4), (8, 1)], [], id="none"),
    ],
)
def test_only_queues_that_do_nothing_else_count(adapter, families, queues):
    from litegpu_vk.physical import _transfer_queues

    assert _transfer_queues([SimpleNamespace(queueFlags=flags, queueCount=n) for flags, n in families]) == queues
