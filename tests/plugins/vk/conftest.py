"""The Vulkan device, as it is and as other kinds."""

import copy
import os
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support.vk_bench import Bench, physical_of

from litegpu.plugin import (
    DeviceError,
)
from litegpu_vk.plugin import litegpu_adapters


@pytest.fixture(scope="module")
def adapter():
    try:
        found = litegpu_adapters()
        return sorted(found, key=lambda each: each.info.kind == "software")[0]
    except (DeviceError, ImportError, IndexError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no Vulkan device: {error}")


@pytest.fixture(scope="module", params=["as it is", "integrated", "transfer queues"])
def device(adapter, request):
    physical = copy.copy(physical_of(adapter))
    if request.param == "integrated":
        physical.info = replace(physical.info, kind="integrated")
    if request.param == "transfer queues":
        # The kernels' queue plays any that the device lacks.
        physical.queues = (physical.queues + physical.queues[-1:] * 2)[:3]
    device = adapter.open.func(physical)
    yield device
    device.release()


@pytest.fixture
def bench(device):
    before = set(device._context.owners)
    with ExitStack() as cleanup:
        yield Bench(device, cleanup)
    assert set(device._context.owners) == before, "driver objects leaked"


@pytest.fixture
def inject(monkeypatch):
    """Replaces a Vulkan function throughout the plugin, until `monkeypatch.undo()`."""
    from litegpu_vk.api import vk

    class Library:
        def __getattr__(self, name):
            return getattr(vk, name)

    library = Library()

    def inject(name, function):
        setattr(library, name, function)
        for module in ("buffers", "commands", "context", "descriptors", "dispatch", "physical", "pinning", "programs"):
            monkeypatch.setattr(f"litegpu_vk.{module}.vk", library)

    return inject
