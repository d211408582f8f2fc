"""The OpenCL plugin, driven through the plugin interfaces alone."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from litegpu.plugin import (
    Access,
    Binding,
    DataType,
    DeviceError,
    Dispatch,
    GPUBufferDescriptor,
    GPUImage2DDescriptor,
    Job,
    MemoryType,
    ProgramSource,
    Shader,
    SharedArray,
)
from litegpu_cl.plugin import litegpu_adapters


def buffer(name, dtype="float32", access=Access.READ, lanes=1, **fields):
    return Binding(name, GPUBufferDescriptor(DataType(dtype), access, lanes, **fields))


def shader(body, *bindings, threads=32, shared=(), functions=""):
    return Shader(bindings, shared, functions, body, threads)


def raw(array):
    return array.reshape(-1).view(np.uint8)


INCREMENT = shader(
    "int i = (GROUP_Y * 2 + GROUP_X) * 32 + LOCAL_ID; WRITE_BUFFER(dst, i, READ_BUFFER(src, i) + 1.0f);",
    buffer("src"),
    buffer("dst", access=Access.WRITE),
)
VALUES = np.arange(128, dtype=np.float32)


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


def source(device, code, binary=None):
    return ProgramSource(code, device.dialect.program(code), binary)


@pytest.fixture(scope="module")
def increment(device):
    [program] = device.compile([source(device, INCREMENT)])
    yield program
    program.release()


def chain(device, keep, program, steps=3):
    """A job that adds `steps` to VALUES, going to and fro between two parts of one buffer."""
    gap = max(device.info.offset_alignment, VALUES.nbytes)
    arena = keep(device.allocate(3 * gap))
    views = [arena.view(gap * (1 + step % 2), VALUES.nbytes) for step in range(steps + 1)]
    dispatches = [Dispatch(program, (views[i], views[i + 1]), (2, 2), True) for i in range(steps)]
    return Job((views[0],), tuple(dispatches), (views[-1],))


def run(recording, values=VALUES):
    out = np.full_like(values, np.nan)
    recording.run([raw(values)], [raw(out)])
    return out


def launch(device, keep, code, *arguments):
    """Runs one work group over arrays and textures. The last argument is the result, and is returned."""
    bindings = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            memory = keep(device.allocate(argument.nbytes))
            memory.write(0, argument)
            argument = memory.view(0, memory.size)
        bindings.append(argument)
    program = keep(device.compile([source(device, code)])[0])
    job = Job((), (Dispatch(program, tuple(bindings), (1, 1), False),), (bindings[-1],))
    keep(device.record(job)).run([], [raw(arguments[-1])])
    return arguments[-1]


def python(code, *prefix):
    return subprocess.run([*prefix, sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_importing_the_plugin_loads_no_binding():
    assert python("import sys, litegpu_cl.plugin; print('pyopencl' in sys.modules)").stdout == "False\n"


def test_one_bad_device_does_not_hide_the_others(device, monkeypatch):
    import pyopencl as cl

    class Garbled:
        available = compiler_available = endian_little = True
        opencl_c_version = ""

        def get_devices(self):
            return [self]

    platforms, first = cl.get_platforms(), litegpu_adapters()[0].info
    monkeypatch.setattr(cl, "get_platforms", lambda: [Garbled(), *platforms])
    assert litegpu_adapters()[0].info == first
    assert device.info.max_buffer_bytes < 2**31


def test_buffers_copy_at_offsets(device, keep):
    memory, out = keep(device.allocate(64)), np.zeros(6, np.uint8)
    memory.write(0, np.arange(64, dtype=np.uint8))
    memory.write(9, np.array([200, 201], np.uint8))
    memory.write(64, np.zeros(0, np.uint8))
    memory.read(7, out)
    assert out.tolist() == [7, 8, 200, 201, 11, 12]


def test_dependent_dispatches_replay(device, keep, increment):
    recording = keep(device.record(chain(device, keep, increment)))
    for shift in range(3):
        np.testing.assert_array_equal(run(recording, VALUES + shift), VALUES + shift + 3)
    times = recording.profile()
    assert len(times) == 3 and all(time >= 0 for time in times)


def test_two_recordings_of_one_job_keep_their_own_results(device, keep, increment):
    job = chain(device, keep, increment)
    recordings = [keep(device.record(job)) for _ in range(2)]
    values = VALUES.copy()
    for recording in recordings:
        recording.submit([raw(values)])
        values += 100
    for shift, recording in zip((103, 3), reversed(recordings), strict=True):
        recording.collect([raw(values)])
        np.testing.assert_array_equal(values, VALUES + shift)


def test_empty_jobs_and_short_arrays(device, keep):
    empty = keep(device.record(Job((), (), ())))
    empty.run([], [])
    assert empty.profile() == []
    view, out = keep(device.allocate(8)).view(0, 8), np.zeros(5, np.uint8)
    keep(device.record(Job((view,), (), ()))).run([np.arange(5, dtype=np.uint8)], [])
    keep(device.record(Job((), (), (view,)))).run([], [out])
    assert out.tolist() == [0, 1, 2, 3, 4]


def test_submissions_from_threads_do_not_interleave(device, keep, increment):
    job = chain(device, keep, increment)
    recordings = [keep(device.record(job)) for _ in range(8)]

    def work(shift):
        return all((run(recordings[shift], VALUES + shift) == VALUES + shift + 3).all() for _ in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_kind_of_binding(device, keep, dtype):
    data = np.random.default_rng(0).integers(-200, 200, (4, 32, 4)).astype(dtype) / 4
    code = shader(
        """
        int i = LOCAL_ID;
        vec4 sum = READ_BUFFER(wide, i) + vec4(READ_BUFFER(single, i)) + READ_BUFFER(fixed, i);
        WRITE_BUFFER(dst, i, sum + READ_IMAGE(image, i % 16, i / 16));
        """,
        buffer("wide", dtype, lanes=4),
        buffer("single", dtype),
        buffer("fixed", dtype, lanes=4, memory_type=MemoryType.CONSTANT, length=32),
        Binding("image", GPUImage2DDescriptor(DataType(dtype), Access.READ)),
        buffer("dst", dtype, Access.WRITE, 4),
    )
    texture = keep(device.create_texture(data[3].reshape(2, 16, 4)))
    got = launch(device, keep, code, *data[:3], texture, np.zeros((32, 4), dtype))
    np.testing.assert_array_equal(got, data[0] + data[1].reshape(-1, 1)[:32] + data[2] + data[3])


def test_the_kernel_language_with_names_that_opencl_reserves(device, keep):
    code = shader(
        """
        int local = LOCAL_ID;
        float half = READ_BUFFER(src, local);
        global[local] = half;
        BARRIER;
        float kernel = 0.0f;
        UNROLL for (int int2 = 0; int2 < 2; int2++) kernel += float(int2) * global[7 - local];
        float fabs = abs(roundEven(half)) + rotate(inversesqrt(4.0f));
        int constant = (isnan(half) ? 1 : 0) + (isinf(half) ? 2 : 0);
        WRITE_BUFFER(dst, local, ivec4(
            floatBitsToInt(kernel), floatBitsToInt(fabs), constant, int(pack_half2(1.0f, float(local)))));
        """,
        buffer("src"),
        buffer("dst", "int32", Access.WRITE, 4),
        threads=8,
        shared=(SharedArray("float", "global", 8),),
        functions="float rotate(float private) { return private * 2.0f; }",
    )
    values = np.array([-2.5, 3.5, np.nan, 0.4, 1, 2, 3, 4], np.float32)
    got = launch(device, keep, code, values, np.zeros((8, 4), np.int32))
    np.testing.assert_array_equal(got.view(np.float32)[:, 0], values[::-1])
    np.testing.assert_array_equal(got.view(np.float32)[:, 1], np.abs(np.rint(values)) + 1)
    np.testing.assert_array_equal(got[:, 2], np.isnan(values))
    np.testing.assert_array_equal(got.view(np.float16)[:, 6:], [[1, i] for i in range(8)])


def test_every_function_of_the_language_compiles_quietly(device, keep, capfd):
    x = np.array([0.3, 1.5, 2.5, 7.25], np.float32)
    unary = {"abs": abs, "roundEven": np.rint, "inversesqrt": lambda v: v**-0.5}
    unary |= {name: getattr(np, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "sin", "cos")}
    cases = {f"{name}(X)": function(x) for name, function in unary.items()}
    cases |= {"pow(X, X)": x**x, "atan2(X, X + 1.0f)": np.arctan2(x, x + 1)}
    cases |= {
        "min(X, 2.0f)": x.clip(0, 2),
        "max(X, X * X)": np.maximum(x, x * x),
        "clamp(X, 1.0f, 2.0f)": x.clip(1, 2),
    }
    values = [case.replace("X", "v") for case in cases] + [f"vec4({case.replace('X', 'v.y')})" for case in cases]
    values.append("vec4(dot(v, v), float(min(n, -3)), float(max(uint(n), 9u)), float(clamp(ivec4(n), 0, 5).w))")
    writes = "".join(f"WRITE_BUFFER(dst, {i}, {value});" for i, value in enumerate(values))
    body = f"vec4 v = READ_BUFFER(src, 0); int n = int(v.w); {writes}"
    code = shader(body, buffer("src", lanes=4), buffer("dst", access=Access.WRITE, lanes=4), threads=1)
    want = [*cases.values(), *([value[1]] * 4 for value in cases.values()), [x @ x, -3, 9, 5]]
    np.testing.assert_allclose(launch(device, keep, code, x, np.zeros((len(want), 4), np.float32)), want, 2e-6)
    assert capfd.readouterr().err == ""


def test_a_kernel_may_call_other_opencl_functions(device, keep):
    code = shader("WRITE_BUFFER(dst, 0, popcount(7));", buffer("dst", "int32", Access.WRITE), threads=1)
    assert launch(device, keep, code, np.zeros(1, np.int32)) == 3


def test_shuffles(device, keep):
    if not device.info.subgroup_size:
        pytest.skip("the device has no fixed subgroups")
    body = "WRITE_BUFFER(dst, LOCAL_ID, shuffle_xor(float(LOCAL_ID), 21));"
    code = shader(body, buffer("dst", access=Access.WRITE), threads=64)
    np.testing.assert_array_equal(launch(device, keep, code, np.zeros(64, np.float32)), np.arange(64) ^ 21)


def test_matrix_units(device, keep):
    if not device.info.matrix_shape:
        pytest.skip("the device has no matrix units")
    # Two subgroups each multiply 16 rows of A by B, over 32 values in rows padded to 40.
    code = shader(
        """
        for (int i = LOCAL_ID; i < 240; i += 64) tile[i] = READ_BUFFER(src, i);
        BARRIER;
        int row = LOCAL_ID / 32 * 16;
        MATRIX_A a; MATRIX_B b; MATRIX_C c[1];
        matrix_zero(c[0]);
        UNROLL for (int k = 0; k < 4; k += 2) {
          matrix_load_a(a, tile, row * 5 + k, 5);
          matrix_load_b(b, tile, 160 + k, 5);
          matrix_mad(c[0], a, b);
        }
        matrix_store(c[0], sums, row * 5, 5);
        BARRIER;
        for (int i = LOCAL_ID; i < 128; i += 64) WRITE_BUFFER(dst, i, sums[i / 4 * 5 + i % 4]);
        """,
        buffer("src", "uint32", lanes=4),
        buffer("dst", access=Access.WRITE, lanes=4),
        threads=64,
        shared=(SharedArray("vec4", "sums", 160), SharedArray("uvec4", "tile", 240)),
    )
    rows = np.random.default_rng(0).integers(-8, 8, (48, 40))
    got = launch(device, keep, code, rows.astype(np.float16), np.zeros((32, 16), np.float32))
    np.testing.assert_array_equal(got, rows[:32, :32] @ rows[32:, :32].T)


def test_binaries_are_used_and_refused_ones_fall_back_to_source(device, keep, increment):
    cached = source(device, INCREMENT, increment.binary())
    programs = [keep(p) for p in device.compile([cached, source(device, INCREMENT, b"no binary" * 9)])]
    assert [program.from_binary for program in programs] == [True, False]
    for program in programs:
        np.testing.assert_array_equal(run(keep(device.record(chain(device, keep, program)))), VALUES + 3)


def test_shared_memory_is_staged_only_for_jobs_left_in_flight(device, keep, increment, monkeypatch):
    from litegpu_cl import dispatch

    staged, staging = [], dispatch.Staging
    monkeypatch.setattr(dispatch, "Staging", lambda *args: staged.append(args) or staging(*args))
    recording, out = keep(device.record(chain(device, keep, increment))), np.zeros_like(VALUES)
    np.testing.assert_array_equal(run(recording), VALUES + 3)
    assert len(staged) == (device.info.kind != "integrated")
    recording.submit([raw(VALUES + 1)])
    recording.collect([raw(out)])
    np.testing.assert_array_equal(out, VALUES + 4)
    assert len(staged) == 1


def test_a_kernel_tells_its_own_limit_and_spills(device, keep, increment, monkeypatch):
    import pyopencl as cl

    from litegpu_cl import programs

    assert not increment.max_work_group_size and not increment.spills
    figures = {cl.kernel_work_group_info.WORK_GROUP_SIZE: 16, cl.kernel_work_group_info.PRIVATE_MEM_SIZE: 64}
    monkeypatch.setattr(programs, "query", lambda *args: figures[args[-1]].to_bytes(8, sys.byteorder))
    monkeypatch.setattr(programs, "spill_query", lambda device: cl.kernel_work_group_info.PRIVATE_MEM_SIZE)
    monkeypatch.setattr(programs, "nvidia_capability", lambda device: 0)
    program = keep(device.compile([source(device, INCREMENT)])[0])
    assert program.max_work_group_size == 16 and program.spills


def test_kernels_share_modules_and_their_binaries(device, keep, monkeypatch):
    from litegpu_cl.programs import Compiler

    # What a GPU gets, whatever the device.
    compiler = Compiler(device._queue.context, software=False)
    compiler.kernels_per_module = 2
    monkeypatch.setattr(device, "_compiler", compiler)
    body = INCREMENT.body.replace("1.0f", "step()")
    steps = [1, 2, 3, 2]
    codes = [replace(INCREMENT, body=body, functions=f"float step() {{ return {n}.0f; }}") for n in steps]
    first = [keep(program) for program in device.compile([source(device, code) for code in codes])]
    binaries = [program.binary() for program in first]
    assert len(set(binaries)) == 2
    # The last is given the binary of a module that lacks it.
    sources = [source(device, *pair) for pair in zip(codes, [*binaries[:3], binaries[0]], strict=True)]
    second = [keep(program) for program in device.compile(sources)]
    assert [program.from_binary for program in second] == [True, True, True, False]
    second[0].release()
    for program, step in zip(second[1:], steps[1:], strict=True):
        recording = keep(device.record(chain(device, keep, program, 1)))
        np.testing.assert_array_equal(run(recording), VALUES + step)


def test_nvidia_programs_can_share_a_module():
    from litegpu_cl.dialect import rename_definitions
    from litegpu_cl.nvidia import NvidiaDialect

    dialect = NvidiaDialect()
    names = [*dialect.helpers, "matrix_mad8", "matrix_mad16"]
    text = dialect.program(shader(" ".join(f"{name}();" for name in dialect.helpers)))
    renamed = rename_definitions(text, "_1")
    assert all(f"{name}_1(" in renamed and f"{name}(" not in renamed for name in names)
    assert re.findall('".*"', renamed) == re.findall('".*"', text)


def test_a_failed_compile_gives_the_log_and_releases_its_batch(device, monkeypatch):
    from litegpu_cl.api import lib

    made, released = [], []

    def spy(function):
        return lambda *args: made.append(function(*args)) or made[-1]

    for name in ("clCreateProgramWithSource", "clLinkProgram"):
        monkeypatch.setattr(lib, name, spy(getattr(lib, name)))
    retain, release = lib.clRetainProgram, lib.clReleaseProgram
    monkeypatch.setattr(lib, "clRetainProgram", lambda p: made.append(p.value) or retain(p))
    monkeypatch.setattr(lib, "clReleaseProgram", lambda p: released.append(p.value) or release(p))
    with pytest.raises(DeviceError, match="no_such_name"):
        device.compile([source(device, INCREMENT), source(device, shader("no_such_name = 1;"))])
    assert made and sorted(made) == sorted(released)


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
    result = python(f"""
import os, runpy, sys, types, warnings
warnings.filterwarnings("ignore", ".*fork")
t = types.SimpleNamespace(**runpy.run_path({__file__!r}))
device = t.litegpu_adapters()[0].open()
[program] = device.compile([t.source(device, t.INCREMENT)])
recording = device.record(t.chain(device, lambda kept: kept, program, 200))
inputs = [t.raw(t.VALUES)]
{ending}
""")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_clean_under_oclgrind(device, tmp_path):
    log = tmp_path / "log"
    arguments = [
        __file__,
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "replay or binding or reserves or offsets or empty",
    ]
    checker = "oclgrind", "--data-races", "--check-api", "--log", str(log)
    result = python(f"import pytest; raise SystemExit(pytest.main({[*arguments, '-s']!r}))", *checker)
    assert result.returncode == 0, result.stdout
    assert result.stderr + log.read_text() == ""
