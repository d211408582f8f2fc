"""Finding an OpenCL device, its failures, and leaving it."""

import os
import shutil

import numpy as np
import pytest
from support.child import python
from support.cl_bench import VALUES, chain, run

import litegpu
from litegpu.backend import discovery
from litegpu.plugin import (
    DeviceError,
)
from litegpu.runtime.engine import start_device
from litegpu_cl.plugin import litegpu_adapters


def test_importing_the_plugin_loads_no_binding():
    assert python("-c", "import sys, litegpu_cl.plugin; print('pyopencl' in sys.modules)").stdout == "False\n"


def test_one_bad_device_does_not_hide_the_others(device, monkeypatch):
    import pyopencl as cl

    class Garbled:
        available = compiler_available = endian_little = True
        opencl_c_version, name = "", "Garbled"

        def get_devices(self):
            return [self]

    platforms, first = cl.get_platforms(), litegpu_adapters()[0].info
    monkeypatch.setattr(cl, "get_platforms", lambda: [Garbled(), *platforms])
    assert litegpu_adapters()[0].info == first
    assert device.info.max_buffer_bytes < 2**31


@pytest.mark.parametrize("fault", ["no platform", "no devices", "an error"])
def test_a_driver_that_does_not_start_is_named(device, fault, monkeypatch, tmp_path):
    import pyopencl as cl

    class Failing:
        name = "Card's OpenCL"

        def get_devices(self):
            if fault == "an error":
                raise cl.LogicError("OUT_OF_HOST_MEMORY")
            return []

    software = [each for each in cl.get_platforms() if each.get_devices(cl.device_type.CPU)][:1]
    if not software:
        pytest.skip("no software driver to land on")
    monkeypatch.setattr(cl, "get_platforms", lambda: software + [Failing()] * (fault != "no platform"))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    (tmp_path / "pocl.icd").touch()
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libcard.so")
    plugin = discovery.plugins()["cl"]
    monkeypatch.setattr(plugin, "skipped", [])
    monkeypatch.setattr(plugin, "_devices", None)
    with pytest.warns(litegpu.errors.FallbackWarning, match="OUT_OF_HOST" if fault == "an error" else "libcard"):
        start_device(litegpu.Options(backend="cl"))


def test_out_of_memory_is_a_device_error(device, monkeypatch):
    from litegpu_cl.api import lib

    # A driver that allocates lazily says so at the first use.
    monkeypatch.setattr(lib, "clEnqueueWriteBuffer", lambda *args: -4)
    with pytest.raises(DeviceError, match="allocate 64 bytes: out of memory"):
        device.allocate(64)


def never_done(event, name, size, status, _):
    status._obj.value = 1
    return 0


def lost(event, name, size, status, _):
    status._obj.value = -5
    return 0


def interrupted(*args):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (never_done, DeviceError, "did not finish"),
        (lost, DeviceError, "lost"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_a_failed_wait_leaves_the_recording_usable(device, keep, increment, monkeypatch, fault, error, message):
    from litegpu_cl.api import lib

    recording = keep(device.record(chain(device, keep, increment)))
    with monkeypatch.context() as patch:
        patch.setattr(lib, "clGetEventInfo", fault)
        patch.setattr(device._queue, "patience", 0.01)
        with pytest.raises(error, match=message):
            run(recording)
    np.testing.assert_array_equal(run(recording, -VALUES), 3 - VALUES)


@pytest.mark.parametrize("ending", ["recording.submit(inputs)", "os.fork() and sys.exit(os.wait()[1] != 0)"])
def test_exit_is_quiet_with_work_in_flight_and_in_a_forked_child(device, ending):
    script = f"""
import os, sys
from litegpu_cl.plugin import litegpu_adapters
from support import cl_bench as t
device = litegpu_adapters()[0].open()
[program] = device.compile([t.source(device, t.INCREMENT)])
recording = device.record(t.chain(device, lambda kept: kept, program, 200))
inputs = [t.raw(t.VALUES)]
{ending}
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_clean_under_oclgrind(device, tmp_path):
    log = tmp_path / "log"
    chosen = "replay or every_kind or reserves or offsets or empty"
    arguments = os.path.dirname(__file__), "-q", "-s", "-p", "no:cacheprovider", "-k", chosen
    checker = "oclgrind", "--data-races", "--check-api", "--log", str(log)
    result = python("-m", "pytest", *arguments, through=checker)
    assert result.returncode == 0, result.stdout
    assert result.stderr + log.read_text() == ""
