"""The OpenGL plugin, driven through the Device interface."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from litegpu.codegen.kernel import Kernel
from litegpu.codegen.selectors import resolve
from litegpu.codegen.slots import parse
from litegpu.descriptors import (
    Access,
    DataType,
    LinearStorageType,
    MemoryType,
    Storage,
    TensorDescriptor,
    TensorLinearDescriptor,
    View,
)
from litegpu.plugin import DeviceError, Dispatch, Job, ProgramSource
from litegpu_gl import device as gl_device
from litegpu_gl import enums as GL
from litegpu_gl import stand_in
from litegpu_gl.current import find_current
from litegpu_gl.dialect import GlDialect
from litegpu_gl.info import kind_of
from litegpu_gl.plugin import litegpu_adapters

moderngl = pytest.importorskip("moderngl")

COUNT = 64
NBYTES = COUNT * 4
X = np.arange(COUNT, dtype=np.float32)


def open_device(gl_context=None):
    try:
        return litegpu_adapters(gl_context)[0].open()
    except (DeviceError, IndexError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no gl device: {error}")


def tensor(access, data_type=DataType.FLOAT32):
    view = View.whole(Storage("t", COUNT, data_type))
    return TensorDescriptor(view, (COUNT,), np.dtype(np.float32), "float", access)


def source(device, expression, threads=COUNT // 4, out=DataType.FLOAT32, **args):
    """A kernel that writes `expression` of the vec4 `x`."""
    code = f"int i = LOCAL_ID; vec4 x = args.src.Read4(i * 4); vec4 y = {expression}; args.dst.Write4(y, i * 4);"
    args = {"src": tensor(Access.READ), **args, "dst": tensor(Access.WRITE, out)}
    shader, _ = resolve(Kernel("test", parse(code), args, 1, threads), 65535)
    return ProgramSource(shader, device.dialect.program(shader))


def raw(array):
    return array.reshape(-1).view(np.uint8)


class Bench:
    """A device, and whatever a test made on it."""

    def __init__(self, device):
        self.device, self.gl, self.stack = device, device.context.gl, ExitStack()

    def keep(self, resource):
        self.stack.callback(resource.release)
        return resource

    def view(self, data=None):
        size = NBYTES if data is None else data.nbytes
        offset = self.device.info.offset_alignment
        buffer = self.keep(self.device.allocate(offset + size))
        if data is not None:
            buffer.write(offset, data)
        return buffer.view(offset, size)

    def program(self, *args, **kwargs):
        return self.keep(self.device.compile([source(self.device, *args, **kwargs)])[0])

    def record(self, uploads, launches, downloads):
        dispatches = tuple(Dispatch(program, views, (1, 1), True) for program, *views in launches)
        return self.keep(self.device.record(Job(tuple(uploads), dispatches, tuple(downloads))))

    def chain(self, length=1, program=None):
        """A recording that adds 1 so many times."""
        program, views = program or self.program("x + 1.0f"), [self.view(), self.view()]
        launches = [(program, views[i % 2], views[1 - i % 2]) for i in range(length)]
        return self.record([views[0]], launches, [views[length % 2]])

    def with_constants(self, element_type=DataType.FLOAT32):
        """A recording that adds 15 X, from two textures, a uniform block and a storage buffer."""
        kinds = {
            "a": (LinearStorageType.TEXTURE_2D, MemoryType.GLOBAL),
            "b": (LinearStorageType.BUFFER, MemoryType.CONSTANT),
            "c": (LinearStorageType.TEXTURE_2D, MemoryType.GLOBAL),
            "d": (LinearStorageType.BUFFER, MemoryType.GLOBAL),
        }
        args, bound = {}, []
        for power, (name, (storage, memory)) in enumerate(kinds.items()):
            args[name] = linear = TensorLinearDescriptor(storage, element_type, memory)
            linear.upload_linear_data(X * 2**power)
            if storage is LinearStorageType.BUFFER:
                bound.append(self.view(linear.data))
            else:
                bound.append(self.keep(self.device.create_texture(linear.data[None])))
        program = self.program("x + " + " + ".join(f"args.{name}.Read(i)" for name in args), **args)
        src, dst = self.view(), self.view()
        return self.record([src], [(program, src, *bound, dst)], [dst])

    def live_names(self):
        def count():
            return [sum(map(test, range(1, 500))) for test in (self.gl.IsBuffer, self.gl.IsProgram)]

        return self.device.context.call(count)


def run(recording, x=X, dtype=np.float32):
    out = np.full(COUNT, np.nan, dtype)
    recording.run([raw(x)], [raw(out)])
    return out


def on_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture(scope="module", params=["desktop", "es", "minimal", "integrated", "stand-in", "stand-in minimal"])
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITEGPU_GL_API", "desktop" if request.param == "desktop" else "es")
        if "stand-in" in request.param:
            patch.setitem(sys.modules, "moderngl", None)
        device = open_device()
    gl = device.context.gl
    assert gl.es == (request.param != "desktop")
    assert isinstance(device.context.mgl, stand_in.Context if "stand-in" in request.param else moderngl.Context)
    if "minimal" in request.param:
        gl.buffer_storage = gl.multi_bind = gl.timers = False
    if request.param == "integrated":
        device.info = replace(device.info, kind="integrated")
    yield device
    device.release()


@pytest.fixture
def bench(device):
    bench = Bench(device)
    with bench.stack:
        yield bench
    assert device.context.call(bench.gl.take_errors) == []


@pytest.fixture
def caller():
    """The caller's own context, current on this thread."""
    open_device().release()
    context = moderngl.create_context(standalone=True, backend="egl", require=430)
    yield context
    if current := find_current():
        current.leave()
    context.release()


@pytest.fixture
def guest(caller):
    bench = Bench(open_device(caller))
    with bench.stack:
        yield bench
    bench.device.release()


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


@pytest.mark.parametrize("element_type", [DataType.FLOAT32, DataType.FLOAT16])
def test_each_kind_of_binding_has_its_own_numbers(bench, element_type):
    np.testing.assert_array_equal(run(bench.with_constants(element_type)), X * 16)


def test_halves_are_written(bench):
    src, dst = bench.view(), bench.view(np.zeros(COUNT, np.float16))
    recording = bench.record([src], [(bench.program("x * 0.5f", out=DataType.FLOAT16), src, dst)], [dst])
    np.testing.assert_array_equal(run(recording, dtype=np.float16), X / 2)


def test_shuffle_is_offered_only_where_it_works(bench):
    expression = "vec4(shuffle_xor(x.x, 1))"
    if bench.device.info.subgroup_size:
        got = run(bench.chain(program=bench.program(expression)))
        np.testing.assert_array_equal(got, np.repeat((np.arange(COUNT // 4) ^ 1) * 4, 4))
    else:
        assert bench.gl.es or not bench.gl.nvidia


LOOPS = """
int t = LOCAL_ID; vec4 x = args.src.Read4(t * 4); vec4 y = vec4(0.0f);
vec4 a[6], b[2];
$repeat:i:6$ a[i] = x + float(i); $end$
$repeat:i:2$ if (i > 0) b[i] = b[i - 1] * 2.0f; else b[i] = x; $end$
UNROLL for (int kept = 0; kept < 3; kept++)
  $repeat:i:3$
    int base = 2 * i;
    $repeat:j:2$ y += a[base + j] * b[j] + float(kept); $end$
  $end$
UNROLL for (int kept = 0; kept < 6; kept++) { if (kept == 2) break; y += a[kept]; }
UNROLL for (int kept = 0; kept < t % 2; kept++) y += a[kept];
args.dst.Write4(y, t * 4);
"""


def test_loops_over_local_arrays_are_written_out(bench):
    args = {"src": tensor(Access.READ), "dst": tensor(Access.WRITE)}
    shader, _ = resolve(Kernel("loops", parse(LOOPS), args, 1, COUNT // 4), 65535)
    text = GlDialect(bench.gl.es, unrolls=True).program(shader)
    assert text.count("for (") == text.count("for (int kept") == 3
    program = bench.keep(bench.device.compile([ProgramSource(shader, text)])[0])
    products = sum((X + i) * X * (1 + i % 2) for i in range(6))
    want = 3 * products + 18 + (2 * X + 1) + X * (X // 4 % 2)
    np.testing.assert_array_equal(run(bench.chain(program=program)), want)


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


def test_binaries_load_and_bad_ones_fall_back(bench):
    text = source(bench.device, "x + 1.0f")
    first = bench.keep(bench.device.compile([text])[0])
    binary = first.binary()
    formats = bench.device.context.call(bench.gl.integer, GL.NUM_PROGRAM_BINARY_FORMATS)
    assert not first.from_binary and bool(binary) == bool(formats)
    binaries = [binary, b"foreign data", (binary or b"")[:4] + bytes(200)]
    programs = [bench.keep(p) for p in bench.device.compile([replace(text, binary=b) for b in binaries])]
    assert [program.from_binary for program in programs] == [bool(binary), False, False]
    for program in programs:
        np.testing.assert_array_equal(run(bench.chain(program=program)), X + 1)


def test_profile_times_each_dispatch(bench):
    times = bench.chain(3).profile()
    assert len(times) == 3 and all(time > 0 for time in times)


def test_timer_queries_are_used_again(bench, monkeypatch):
    monkeypatch.setattr(bench.gl, "timers", bench.gl.has("EXT_disjoint_timer_query") or not bench.gl.es)
    recording, pool = bench.chain(3), bench.device.context.mgl.extra
    assert len(recording.profile()) == 3
    made = set(pool)
    assert len(recording.profile()) == 3 and set(pool) == made and len(made) >= 3 * bench.gl.timers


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


def test_kernels_compile_in_the_background(bench, monkeypatch):
    monkeypatch.setattr(bench.gl, "compiles_in_parallel", True)
    before = bench.live_names()
    with pytest.raises(DeviceError, match="no_such_name"):
        bench.device.compile([source(bench.device, text) for text in ("x", "no_such_name", "-x")])
    assert bench.live_names() == before
    np.testing.assert_array_equal(run(bench.chain()), X + 1)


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


def test_many_threads_at_once(bench):
    program = bench.program("x + 1.0f")

    def work(length):
        recording = bench.chain(length, program)
        return all(np.array_equal(run(recording, X + i), X + i + length) for i in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(1, 9)))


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


def run_script(body, *launcher):
    script = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n{textwrap.dedent(body)}"
    result = subprocess.run([*launcher, sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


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
