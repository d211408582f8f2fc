"""What the Vulkan plugin does when a driver fails, or its caller leaves."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from support.child import python
from support.vk_bench import Bench, assert_adds

from litegpu.plugin import (
    DeviceError,
)


def test_out_of_memory(bench, inject):
    job = bench.chain(1)
    inject("vkAllocateMemory", lambda *_: -2)
    texels = np.zeros((1, 4, 4), np.float32)
    device = bench.device

    def start(job):
        bench.keep(device.record(job)).submit([np.zeros(1024, np.uint8)])

    for make, argument in [(device.allocate, 64), (start, job), (device.create_texture, texels)]:
        with pytest.raises(DeviceError, match="out of device memory"):
            make(argument)


def test_uploads_fall_back_when_the_card_shows_no_more_memory(bench, inject, monkeypatch):
    from litegpu_vk.api import vk

    job, physical, answers = bench.chain(1), bench.device._context.physical, [-2]
    monkeypatch.setattr(physical, "info", replace(physical.info, kind="discrete"))
    inject("vkAllocateMemory", lambda *args: answers.pop() if answers else vk.vkAllocateMemory(*args))
    assert_adds(bench.keep(bench.device.record(job)), 1)
    assert not answers


def test_lost_device(bench, inject, monkeypatch):
    job = bench.chain(1)
    recording = bench.keep(bench.device.record(job))
    inject("vkQueueSubmit", lambda *_: -4)
    with pytest.raises(DeviceError, match="lost"):
        assert_adds(recording, 1)
    with pytest.raises(DeviceError, match="lost"):
        bench.filled(np.zeros(4))
    recording.release()
    monkeypatch.undo()
    assert_adds(bench.keep(bench.device.record(job)), 1)


def test_wait_is_bounded(bench, inject, monkeypatch):
    recording = bench.keep(bench.device.record(bench.chain(1)))
    monkeypatch.setattr(bench.device._context, "wait_seconds", 0.02)
    inject("vkQueueSubmit", lambda *_: 0)
    with pytest.raises(DeviceError, match="did not finish"):
        assert_adds(recording, 1)
    monkeypatch.undo()
    assert_adds(recording, 1)


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_interrupt_leaves_the_recording_usable(bench, inject, monkeypatch, function):
    def interrupt(*_):
        raise KeyboardInterrupt

    recording = bench.keep(bench.device.record(bench.chain(5)))
    inject(function, interrupt)
    with pytest.raises(KeyboardInterrupt):
        assert_adds(recording, 5)
    monkeypatch.undo()
    assert_adds(recording, 5)


def test_objects_may_outlive_their_device(adapter):
    device = adapter.open()
    with ExitStack() as cleanup:
        bench = Bench(device, cleanup)
        recording = bench.keep(device.record(bench.chain(1)))
        recording.submit([np.zeros(1024, np.uint8)])
        device.release()
        device.release()
        assert not device._context.owners
        for use in (lambda: device.allocate(4), lambda: assert_adds(recording, 1)):
            with pytest.raises(DeviceError, match="closed"):
                use()


def test_quiet_from_import_to_exit_with_work_in_flight(adapter):
    script = """
import sys
from contextlib import ExitStack
import numpy as np
from support.vk_bench import Bench
from litegpu_vk.plugin import litegpu_adapters
assert "litegpu_vk.api" not in sys.modules
bench = Bench(litegpu_adapters()[0].open(), ExitStack())
bench.device.record(bench.chain(20, 1 << 18)).submit([np.zeros(1 << 20, np.uint8)])
"""
    done = python("-c", script, PYTHONWARNINGS="")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
