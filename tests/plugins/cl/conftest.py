"""An OpenCL device in each form that the plugin tells apart."""

import os
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support.cl_bench import INCREMENT, source

from litegpu.plugin import (
    DeviceError,
)
from litegpu_cl.plugin import litegpu_adapters


@pytest.fixture(scope="module", params=["as it is", "integrated"])
def device(request):
    try:
        adapter = litegpu_adapters()[0]
    except (ImportError, DeviceError, IndexError):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no cl device")
    opened = adapter.open()
    if request.param == "integrated":
        opened.info = replace(opened.info, kind="integrated")
    yield opened
    opened.release()
    opened.release()


@pytest.fixture
def keep():
    """Releases what it is given after the test, twice over."""
    with ExitStack() as stack:

        def add(resource):
            stack.callback(resource.release)
            stack.callback(resource.release)
            return resource

        yield add


@pytest.fixture(scope="module")
def increment(device):
    [program] = device.compile([source(device, INCREMENT)])
    yield program
    program.release()
