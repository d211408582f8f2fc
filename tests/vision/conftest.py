import contextlib
import os

import pytest

import litegpu
from litegpu import vision


def _loader(backend):
    with contextlib.ExitStack() as stack:
        yield lambda model, **keywords: stack.enter_context(
            vision.load(model, backend=backend, **{"cpu_fallback": False} | keywords)
        )


@pytest.fixture
def load_on_each(backend):
    yield from _loader(backend)


@pytest.fixture
def load():
    """For what is the same on every backend."""
    allowed = os.environ.get("LITEGPU_TEST_BACKENDS", "gl,cl,vk").split(",")
    found = [device.backend for device in litegpu.devices() if device.backend in allowed]
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no device")
    yield from _loader(found[0])
