"""Finding an OpenGL device, its failures, and leaving it."""

import numpy as np
import pytest
from support.gl_bench import Bench, X, moderngl, on_thread, open_device, run, run_script, source

from litegpu.plugin import DeviceError
from litegpu_gl import device as gl_device
from litegpu_gl import enums as GL
from litegpu_gl.info import kind_of
from litegpu_gl.plugin import litegpu_adapters


def test_info_is_plausible(device):
    info = device.info
    assert info.name and info.driver_version and len(info.uuid) in (0, 32)
    assert info.max_work_group_size >= 128 and info.max_work_groups >= 65535
    assert 2**27 <= info.max_buffer_bytes < 2**31
    assert info.max_storage_buffers >= 4 and info.max_textures >= 16 and info.max_constant_bytes >= 16384
    assert (info.max_loop_trips == 65535) == ("llvmpipe" in info.name)
    assert not info.shares_gl_buffers


@pytest.mark.parametrize(
    ("renderer", "kind"),
    [
        ("NVIDIA GeForce RTX 4090/PCIe/SSE2", "discrete"),
        ("NVIDIA Tegra Orin (nvgpu)/integrated", "integrated"),
        ("AMD Radeon RX 6800 XT (navi21, LLVM 15.0.6, DRM 3.49)", "discrete"),
        ("AMD Radeon Graphics (renoir, LLVM 15.0.6, DRM 3.49)", "integrated"),
        ("AMD Radeon Graphics (radeonsi, navi31, LLVM 19.1.7, DRM 3.61)", "discrete"),
        ("AMD Radeon Graphics (gfx1201, LLVM 19.1.7, DRM 3.61)", "discrete"),
        ("AMD Radeon Graphics (radeonsi, gfx1103_r1, LLVM 17.0.6, DRM 3.57)", "integrated"),
        ("AMD Radeon Vega 11 Graphics (radeonsi, raven, LLVM 15.0.6)", "integrated"),
        ("AMD Radeon(TM) Graphics", "integrated"),
        ("AMD Radeon 780M (radeonsi, phoenix, LLVM 18.1.8)", "integrated"),
        ("Mesa Intel(R) Arc(tm) A770 Graphics (DG2)", "discrete"),
        ("Mesa Intel(R) Arc(tm) Graphics (MTL)", "integrated"),
        ("V3D 7.1", "integrated"),
    ],
)
def test_kind_comes_from_the_name(renderer, kind):
    assert kind_of(renderer) == kind


def test_a_bad_device_hides_no_other(monkeypatch, caller):
    def broken():
        raise DeviceError("broken on purpose")

    makers, count = gl_device.context_makers(), len(litegpu_adapters(None))
    monkeypatch.setattr(gl_device, "context_makers", lambda: [broken, *makers])
    assert len(litegpu_adapters(None)) == count
    monkeypatch.setattr(gl_device, "context_makers", lambda: [broken])
    with pytest.raises(DeviceError, match="broken on purpose"):
        litegpu_adapters(None)


def test_unknown_api_is_refused(monkeypatch):
    monkeypatch.setenv("LITEGPU_GL_API", "metal")
    with pytest.raises(DeviceError, match="LITEGPU_GL_API"):
        litegpu_adapters(None)


def test_failures_are_clear_and_leak_nothing(bench, monkeypatch):
    view, before = bench.view(), bench.live_names()
    with pytest.raises(DeviceError, match="no_such_name"):
        bench.device.compile([source(bench.device, "x"), source(bench.device, "no_such_name")])
    # moderngl keeps the name of the empty program that it had made for the bad text.
    before[1] += isinstance(bench.device.context.mgl, moderngl.Context) and not bench.gl.compiles_in_parallel
    with pytest.raises(DeviceError, match="memory"):
        bench.device.allocate(1 << 40)
    for attempt in (lambda: bench.device.allocate(64), lambda: bench.record([view], [], [view])):
        errors = [GL.OUT_OF_MEMORY]
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match="out of memory"):
            patch.setattr(bench.gl, "GetError", lambda errors=errors: errors.pop() if errors else 0)
            attempt()
    assert bench.live_names() == before
    np.testing.assert_array_equal(run(bench.chain()), X + 1)


def test_release_frees_everything_from_any_thread(device):
    bench = Bench(device)
    before = bench.live_names()
    recording = bench.with_constants()
    run(recording)
    run(other := bench.chain())
    assert bench.live_names() != before
    on_thread(bench.stack.close)
    other.release()
    assert bench.live_names() == before


def test_a_lost_device_stays_an_error(monkeypatch):
    bench = Bench(open_device())
    recording = bench.chain()
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="lost"):
        patch.setattr(bench.gl, "GetError", lambda: GL.CONTEXT_LOST)
        run(recording)
    with pytest.raises(DeviceError, match="lost"):
        run(recording)
    bench.stack.close()
    bench.device.release()
    with pytest.raises(DeviceError, match="closed"):
        bench.device.allocate(4)


def test_a_recording_outlives_a_timeout_and_an_interrupt(bench, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    recording = bench.chain()
    run(recording)
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="hung"):
        patch.setattr(bench.gl, "ClientWaitSync", lambda *args: GL.TIMEOUT_EXPIRED)
        patch.setattr(bench.device.context, "patience", 0.05)
        run(recording)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bench.gl, "ClientWaitSync", interrupt)
        run(recording)
    np.testing.assert_array_equal(run(recording, X * 2), X * 2 + 1)


def test_exit_is_clean_with_work_in_flight(caller):
    run_script("""
        recording = Bench(open_device()).chain(200)
        moderngl.create_context(standalone=True, backend="egl", require=430)
        moderngl.init_context()
        borrowed = Bench(open_device(moderngl.get_context())).chain()
        assert (run(borrowed) == X + 1).all()
        recording.submit([raw(X)])
        print("done")
    """)
