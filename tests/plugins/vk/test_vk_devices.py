"""Finding and describing Vulkan's devices."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from support.vk_bench import Bench, assert_adds, physical_of

from litegpu.codegen import spirv
from litegpu.plugin import (
    DeviceError,
)
from litegpu_vk.plugin import litegpu_adapters


def test_info(device):
    info = device.info
    assert info.name and info.driver_version and info.memory_bytes and info.replays_recording
    assert 1 << 27 <= info.max_buffer_bytes < 1 << 31
    assert len(info.uuid) in (0, 32)
    assert info.max_loop_trips == (65535 if "llvmpipe" in info.name else 0)


def test_a_device_without_memory_of_its_own(adapter, inject):
    from litegpu_vk.api import vk

    def without_local(handle, memory):
        vk.vkGetPhysicalDeviceMemoryProperties(handle, memory)
        for heap in memory.memoryHeaps:
            heap.flags &= ~vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
        for kind in memory.memoryTypes:
            kind.propertyFlags &= ~vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT

    inject("vkGetPhysicalDeviceMemoryProperties", without_local)
    found = next(each for each in litegpu_adapters() if each.info.name == adapter.info.name)
    assert found.info.memory_bytes > 0
    with ExitStack() as cleanup:
        bench = Bench(found.open(), cleanup)
        bench.keep(bench.device)
        bench.keep(bench.device.create_texture(np.zeros((1, 4, 4), np.float32)))
        assert_adds(bench.keep(bench.device.record(bench.chain(2))), 2)


@pytest.mark.parametrize(
    ("vendor", "device_id", "narrowest", "mixed_dots", "emulated"),
    [
        pytest.param("Intel", 0x9A49, 8, True, True, id="Iris Xe"),
        pytest.param("Intel", 0x7D55, 8, True, True, id="Meteor Lake"),
        pytest.param("Intel", 0x56A0, 8, True, False, id="Arc A770"),
        pytest.param("Intel", 0x64A0, 16, True, False, id="Lunar Lake"),
        pytest.param("AMD", 0x73BF, 32, False, True, id="RDNA 2"),
        pytest.param("AMD", 0x744C, 32, True, False, id="RDNA 3"),
        pytest.param("NVIDIA", 0x2330, 32, False, False, id="H100"),
    ],
)
def test_emulated_matrices_are_told_from_real_ones(adapter, vendor, device_id, narrowest, mixed_dots, emulated):
    physical = copy.copy(physical_of(adapter))
    answers = SimpleNamespace(
        minSubgroupSize=narrowest, integerDotProduct4x8BitPackedMixedSignednessAccelerated=mixed_dots
    )
    physical._vendor, physical._properties = vendor, SimpleNamespace(deviceID=device_id)
    physical._query = lambda name: answers
    assert physical._emulates_matrices() == emulated


def test_one_bad_device_hides_no_other(adapter, inject):
    from litegpu_vk.api import NULL, vk

    good = [found.info for found in litegpu_adapters()]
    answers = [-3]

    def first_twice(instance, count, handles):
        vk.vkEnumeratePhysicalDevices(instance, count, handles)
        if handles != NULL:
            handles[count[0]] = handles[0]
        count[0] += 1

    def extensions(*args):
        return answers.pop() if answers else vk.vkEnumerateDeviceExtensionProperties(*args)

    inject("vkEnumeratePhysicalDevices", first_twice)
    inject("vkEnumerateDeviceExtensionProperties", extensions)
    assert [found.info for found in litegpu_adapters()] == good[1:] + good[:1]
    assert not answers


def test_no_device_is_offered_without_a_glsl_compiler(adapter, monkeypatch):
    monkeypatch.setattr(spirv, "_load_glslang", lambda: None)
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DeviceError, match="no GLSL compiler"):
        litegpu_adapters()
