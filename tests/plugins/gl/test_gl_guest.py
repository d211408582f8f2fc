"""The OpenGL plugin beside and inside a caller's context."""

import gc
import shutil

import numpy as np
import pytest
from support.gl_bench import (
    NBYTES,
    Bench,
    X,
    moderngl,
    on_thread,
    open_device,
    run,
    run_script,
)

from litegpu.plugin import DeviceError
from litegpu_gl import enums as GL
from litegpu_gl.current import find_current
from litegpu_gl.plugin import litegpu_adapters


def test_profile_works_inside_the_callers_timer(caller, guest):
    guest.gl.timers = True
    with caller.query(time=True):
        assert len(guest.chain(2).profile()) == 2
    assert caller.error == "GL_NO_ERROR"


def test_buffers_and_textures_are_moderngls(guest):
    own = Bench(open_device())
    with own.stack:
        for bench in (own, guest):
            assert isinstance(bench.view().buffer.held, moderngl.Buffer)
            assert isinstance(bench.keep(bench.device.create_texture(X.reshape(1, -1, 4))).held, moderngl.Texture)
            assert bench.gl.compiles_in_parallel or isinstance(bench.program("x").held, moderngl.ComputeShader)
    own.device.release()


@pytest.mark.parametrize("mode", ["auto", "context_gc"])
def test_the_callers_gc_mode_does_not_reach_our_objects(caller, mode):
    caller.gc_mode = mode
    bench = Bench(open_device(caller))
    with bench.stack:
        np.testing.assert_array_equal(run(bench.with_constants()), X * 16)
    bench.device.release()
    del bench
    gc.collect()
    assert caller.gc() == 0 and caller.buffer(X).read() == X.tobytes()
    caller.gc_mode = None


def test_the_callers_context_stays_current_and_default(caller):
    current, buffer = find_current(), caller.buffer(X)
    bench = Bench(open_device())
    with bench.stack:
        np.testing.assert_array_equal(run(bench.chain()), X + 1)
    bench.device.release()
    assert find_current() == current and moderngl.get_context() is caller
    assert buffer.read() == X.tobytes() and caller.error == "GL_NO_ERROR"


DOUBLE = """#version 430
layout(local_size_x = 64) in;
layout(std430, binding = 0) buffer B { float v[]; };
void main() { v[gl_LocalInvocationID.x] *= 2.0; }
"""


def test_shared_buffers_are_ordered_with_the_callers_shaders(caller, guest):
    assert guest.device.info.shares_gl_buffers
    double, buffers = caller.compute_shader(DOUBLE), [caller.buffer(X), caller.buffer(reserve=NBYTES)]
    imported = [guest.device.import_gl_buffer(buffer.glo) for buffer in buffers]
    assert [buffer.size for buffer in imported] == [NBYTES, NBYTES]
    views = [buffer.view(0, NBYTES) for buffer in imported]
    recording = guest.record([], [(guest.program("x + 1.0f"), *views)], [])
    buffers[0].bind_to_storage_buffer(0)
    double.run()
    recording.run([], [])
    buffers[1].bind_to_storage_buffer(0)
    double.run()
    out = np.empty_like(X)
    imported[1].read(0, out)
    np.testing.assert_array_equal(out, (X * 2 + 1) * 2)
    imported[0].write(0, X + 5)
    imported[0].release()
    assert buffers[0].read() == (X + 5).tobytes() and caller.error == "GL_NO_ERROR"


def test_the_callers_state_is_restored(caller, guest):
    gl = guest.gl

    def state():
        names = [GL.CURRENT_PROGRAM, GL.ACTIVE_TEXTURE, GL.COPY_READ_BUFFER, GL.COPY_WRITE_BUFFER]
        names += [GL.SHADER_STORAGE_BUFFER_BINDING, GL.UNIFORM_BUFFER_BINDING, GL.PIXEL_UNPACK_BUFFER_BINDING]
        names += [GL.TEXTURE_BINDING_2D, GL.SAMPLER_BINDING, GL.UNPACK_SKIP_PIXELS, GL.ARRAY_BUFFER_BINDING]
        names += GL.PIXEL_ALIGNMENTS
        indexed = [GL.SHADER_STORAGE_BUFFER_BINDING, GL.SHADER_STORAGE_BUFFER_START]
        indexed += [GL.SHADER_STORAGE_BUFFER_SIZE, GL.UNIFORM_BUFFER_BINDING, GL.UNIFORM_BUFFER_SIZE]
        return [*map(gl.integer, names), *(gl.integer(name, i) for name in indexed for i in range(4))]

    buffer, double = caller.buffer(reserve=1024), caller.compute_shader(DOUBLE)
    buffer.bind_to_storage_buffer(0, offset=256, size=512)
    gl.BindBufferBase(GL.SHADER_STORAGE_BUFFER, 1, buffer.glo)
    buffer.bind_to_uniform_block(0)
    double.run()
    last = caller.texture((2, 2), 4, alignment=8)
    caller.texture((2, 2), 4, alignment=8).use(0)
    last.use(caller.default_texture_unit)
    gl.ActiveTexture(GL.TEXTURE0)
    caller.sampler().use(0)
    for target in (GL.COPY_READ_BUFFER, GL.COPY_WRITE_BUFFER, GL.PIXEL_UNPACK_BUFFER):
        gl.BindBuffer(target, buffer.glo)
    gl.PixelStorei(GL.UNPACK_SKIP_PIXELS, 1)
    before = state()
    recording = guest.with_constants()
    np.testing.assert_array_equal(run(recording), X * 16)
    assert len(recording.profile()) == 1
    assert state() == before
    gl.ActiveTexture(GL.TEXTURE0 + caller.default_texture_unit)
    assert gl.integer(GL.TEXTURE_BINDING_2D) == last.glo

    double.release()
    buffer.release()
    np.testing.assert_array_equal(run(recording), X * 16)
    assert caller.error == "GL_NO_ERROR"


def test_bad_shared_buffers_are_clear_errors(caller, guest):
    for name in (0, -1, 12345, 2**32 + 1):
        with pytest.raises(DeviceError, match="not the name of a buffer"):
            guest.device.import_gl_buffer(name)
    buffer = caller.buffer(X)
    view = guest.device.import_gl_buffer(buffer.glo).view(0, NBYTES)
    recording = guest.record([], [(guest.program("x"), view, guest.view())], [])
    buffer.orphan(16)
    with pytest.raises(DeviceError, match="shrunk"):
        recording.run([], [])
    buffer.release()
    with pytest.raises(DeviceError, match="not the name of a buffer"):
        recording.run([], [])
    with pytest.raises(DeviceError, match=r"moderngl\.Context"):
        litegpu_adapters("a window")
    assert caller.error == "GL_NO_ERROR"


def test_a_context_in_use_elsewhere_is_an_error_and_release_waits(caller, guest):
    recording, buffer = guest.chain(), guest.device.allocate(16)
    name = buffer.name
    for attempt in (lambda: run(recording), lambda: litegpu_adapters(caller)):
        with pytest.raises(DeviceError, match="not current on this thread"):
            on_thread(attempt)
    on_thread(buffer.release)
    assert guest.gl.IsBuffer(name)
    np.testing.assert_array_equal(run(recording), X + 1)
    assert not guest.gl.IsBuffer(name)

    find_current().leave()
    np.testing.assert_array_equal(on_thread(run, recording), X + 1)


def test_a_context_that_is_not_current_is_entered_and_left(caller):
    buffer = caller.buffer(X)
    other = moderngl.create_context(standalone=True, backend="egl", require=430)
    other.buffer(X + 7)
    current, out = find_current(), np.empty_like(X)
    device = open_device(caller)
    device.import_gl_buffer(buffer.glo).read(0, out)
    np.testing.assert_array_equal(out, X)
    assert find_current() == current
    other.release()
    caller.release()
    with pytest.raises(DeviceError, match="released"):
        device.allocate(4)
    device.release()


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs xvfb-run")
def test_beside_and_inside_a_glx_context(caller):
    body = """
        caller = moderngl.create_context(standalone=True, require=430)
        current, buffer = find_current(), caller.buffer(X)
        assert (run(Bench(open_device()).chain()) == X + 1).all()
        borrowed = Bench(open_device(caller)).chain()
        assert (run(borrowed) == X + 1).all()
        with pytest.raises(DeviceError, match="not current"):
            on_thread(run, borrowed)
        assert find_current() == current and buffer.read() == X.tobytes()
        with pytest.raises(DeviceError, match="not current"):
            on_thread(litegpu_adapters, caller)
        assert (run(borrowed) == X + 1).all()
        print("done")
    """
    run_script(body, "xvfb-run", "-a")
