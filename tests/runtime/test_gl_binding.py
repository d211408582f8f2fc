"""Inputs and outputs in the caller's GL buffers."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import BACKENDS
from reference import run_litert

import litegpu
from litegpu.testing import GraphBuilder, assert_close

moderngl = pytest.importorskip("moderngl")
pytestmark = pytest.mark.skipif("gl" not in BACKENDS, reason="GL buffers are reached through the gl plugin")

ROOT = Path(__file__).resolve().parents[2]
FORMS = list(itertools.product(["float16", "float32"], ["BHWC", "DHWC4"]))
GUARD = b"\xa5" * 18


@pytest.fixture(scope="module")
def gl():
    from litegpu_gl.current import find_current

    litegpu.devices()
    context = moderngl.create_context(standalone=True, backend="egl", require=430)
    yield context
    if current := find_current():
        current.leave()
    context.release()


def laid_out(values, dtype, layout, padding=0.0):
    """Element by element, from the documented formula."""
    if layout == "BHWC":
        return values.astype(dtype).ravel()
    batch, *rest = values.shape or (1,)
    values = values.reshape(batch, *[1] * (3 - len(rest)), *rest)
    _, height, width, channels = values.shape
    flat = np.full(batch * height * width * -(-channels // 4) * 4, padding, dtype)
    for (b, y, x, c), value in np.ndenumerate(values):
        flat[(((c // 4 * height + y) * width + x) * batch + b) * 4 + c % 4] = value
    return flat


def halves(b, *shape):
    return b.random(*shape).astype(np.float16).astype(np.float32)


def convolution(shape=(2, 3, 5, 3), channels=3):
    b = GraphBuilder()
    x = b.input(halves(b, *shape))
    return b.build(b.op("CONV_2D", x, b.random(channels, 3, 3, shape[-1]), b.random(channels))), b.samples[0]


def interpreter_for(data, gl, **fields):
    interpreter = litegpu.Interpreter(model_content=data, options=litegpu.Options(gl_context=gl, **fields))
    return interpreter, [detail["index"] for detail in interpreter.get_output_details()]


def bind_input(interpreter, gl, values, dtype="float32", layout="BHWC", index=0):
    buffer = gl.buffer(laid_out(values, dtype, layout, padding=np.nan))
    interpreter.bind_gl_buffer(buffer, index, dtype, layout)
    return buffer


def bind_output(interpreter, gl, index, want, dtype="float32", layout="BHWC", guard=GUARD):
    """Returns a function that holds the buffer to `want`, padding and the bytes after it included."""
    flat = laid_out(want, dtype, layout)
    buffer = gl.buffer(np.full_like(flat, np.nan).tobytes() + guard)
    interpreter.bind_gl_buffer(buffer.glo, index, np.dtype(dtype), layout)

    def check(tolerance=1e-3 if dtype == "float16" else 1e-5):
        raw = buffer.read()
        got = np.frombuffer(raw[: flat.nbytes], dtype)
        assert_close(got, flat, tolerance)
        assert not got[laid_out(np.ones_like(want), dtype, layout) == 0].any()
        assert raw[flat.nbytes :] == guard

    return check


def run(interpreter):
    interpreter.allocate_tensors()
    interpreter.invoke()


@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_bound_input(gl, backend, dtype, layout):
    data, x = convolution()
    interpreter, (output,) = interpreter_for(data, gl, backend=backend)
    buffer = bind_input(interpreter, gl, x, dtype, layout)
    interpreter.allocate_tensors()
    for values in (x, -x):
        buffer.write(laid_out(values, dtype, layout, padding=np.nan))
        interpreter.set_tensor(0, np.full_like(x, np.nan))
        interpreter.invoke()
        assert_close(interpreter.get_tensor(output), run_litert(data, [values])[0])
    assert_close(interpreter.get_tensor(0), -x, 0)
    assert [f"GL buffer {buffer.glo}" in note for note in interpreter.report.notes] == [True] * (backend != "gl")


@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_bound_output(gl, backend, dtype, layout):
    data, x = convolution()
    (want,) = run_litert(data, [x])
    interpreter, (output,) = interpreter_for(data, gl, backend=backend)
    check = bind_output(interpreter, gl, output, want, dtype, layout)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    check()
    assert_close(interpreter.get_tensor(output), want, 1e-3)
    assert ["through the host" in note for note in interpreter.report.notes] == [True] * (backend != "gl")


@pytest.mark.parametrize(("dtype", "layout"), FORMS)
@pytest.mark.parametrize(
    ("shape", "channels", "half"), [((1, 3, 3, 5), 7, False), ((2, 2, 3, 8), 8, False), ((2, 2, 3, 8), 8, True)]
)
def test_gl_is_chosen_and_nothing_touches_the_host(gl, monkeypatch, shape, channels, half, dtype, layout):
    from litegpu_gl.buffers import GlBuffer, ImportedBuffer

    data, x = convolution(shape, channels)
    interpreter, (output,) = interpreter_for(data, gl, precision_loss_allowed=half)
    stored = laid_out(x, dtype, layout, padding=np.nan).tobytes()
    interpreter.bind_gl_buffer(gl.buffer(stored + b"\xff" * (-len(stored) % 4)), 0, dtype, layout)
    check = bind_output(interpreter, gl, output, run_litert(data, [x])[0], dtype, layout)
    interpreter.allocate_tensors()
    transfers = []
    for owner, method in itertools.product((GlBuffer, ImportedBuffer), ("read", "write", "store")):
        monkeypatch.setattr(owner, method, lambda *args: transfers.append(args))
    interpreter.invoke()
    for replay in interpreter._main.runner.latest.replays:
        transfers += replay.job.uploads + replay.job.downloads
    assert interpreter.report.device.backend == "gl" and not transfers and not interpreter.report.notes
    check(2e-3) if half else check()


@pytest.mark.parametrize("backend_name", sorted({"gl", BACKENDS[-1]}))
@pytest.mark.parametrize("shape", [(), (5,), (2, 6), (2, 3, 5)])
def test_lower_ranks(gl, backend_name, shape):
    b = GraphBuilder()
    interpreter, (output,) = interpreter_for(b.build(b.op("NEG", b.input(halves(b, *shape)))), gl, backend=backend_name)
    bind_input(interpreter, gl, b.samples[0], "float32", "DHWC4")
    check = bind_output(interpreter, gl, output, -b.samples[0], "float16", "DHWC4")
    run(interpreter)
    check()


def test_outputs_that_are_inputs_constants_or_each_other(gl):
    b = GraphBuilder()
    x, fixed = b.input(halves(b, 2, 2, 2, 4)), b.random(2, 3)
    same = [b.op("RESHAPE", x, [2, 2, 2, 4]) for _ in range(2)]
    twins = [b.op("ABS", x) for _ in range(3)]
    data = b.build(*same, *twins, b.op("NEG", fixed), b.op("TRANSPOSE", x, [3, 1, 2, 0]), x)
    wanted = run_litert(data, b.samples)
    interpreter, outputs = interpreter_for(data, gl)
    bind_input(interpreter, gl, b.samples[0], "float16")
    forms = {0: FORMS[2], 2: FORMS[1], 3: FORMS[2], 5: FORMS[0], 6: FORMS[3]}
    checks = [bind_output(interpreter, gl, outputs[i], wanted[i], *form) for i, form in forms.items()]
    run(interpreter)
    for check in checks:
        check()
    assert_close([interpreter.get_tensor(index) for index in outputs], wanted, 1e-3)


def test_cpu_operators_beside_bound_tensors(gl):
    b = GraphBuilder()
    x = b.input(halves(b, 2, 2, 2, 3))
    data = b.build(b.op("CAST", b.op("NEG", b.op("CAST", x, dtype=np.float64), shape=x.shape), dtype=np.float32))
    interpreter, (output,) = interpreter_for(data, gl)
    bind_input(interpreter, gl, b.samples[0], "float16")
    check = bind_output(interpreter, gl, output, -b.samples[0], "float16", "DHWC4")
    run(interpreter)
    check()
    assert interpreter.report.cpu_ops


def test_what_a_shader_cannot_do_is_copied_and_noted(gl):
    b = GraphBuilder()
    x = b.input(halves(b, 1, 1, 1, 5))
    data = b.build(b.op("REVERSE_V2", x, [3]))
    reverse = b.samples[0][..., ::-1]

    interpreter, (output,) = interpreter_for(data, gl)
    bind_input(interpreter, gl, b.samples[0], "float16")
    check = bind_output(interpreter, gl, output, reverse, "float16", guard=b"")
    run(interpreter)
    check()
    assert ["multiple of 4" in note for note in interpreter.report.notes] == [True, True]

    interpreter, (output,) = interpreter_for(data, gl)
    buffer = bind_input(interpreter, gl, b.samples[0])
    interpreter.bind_gl_buffer(buffer, output)
    run(interpreter)
    assert buffer.read() == reverse.tobytes() and "both" in interpreter.report.notes[0]


def test_shapes_that_depend_on_the_data(gl):
    b = GraphBuilder()
    x = b.input(np.float32([1, 2, 1, 3]))
    values, _ = b.op("UNIQUE", x, dtype=[np.float32, np.int32], shape=[(1,), (4,)], idx_out_type=np.int32)
    interpreter, (output,) = interpreter_for(b.build(values), gl)
    bind_input(interpreter, gl, b.samples[0])
    check = bind_output(interpreter, gl, output, np.float32([1, 2, 3]))
    run(interpreter)
    check()
    assert interpreter.get_tensor(output).tolist() == [1, 2, 3] and len(interpreter.report.notes) == 2


def test_a_resize_may_use_more_of_the_buffers(gl):
    data, x = convolution()
    larger = np.concatenate([x, -x])
    interpreter, (output,) = interpreter_for(data, gl)
    bind_input(interpreter, gl, larger)
    check = bind_output(interpreter, gl, output, run_litert(data, [larger])[0])
    run(interpreter)
    interpreter.resize_tensor_input(0, larger.shape)
    run(interpreter)
    check()
    interpreter.resize_tensor_input(0, (5, *x.shape[1:]))
    with pytest.raises(litegpu.InputError, match="too small"):
        interpreter.allocate_tensors()


def test_the_callers_state_is_left_alone(gl, backend):
    counter = gl.buffer(np.int32([0]))
    count = gl.compute_shader(
        "#version 430\nlayout(local_size_x = 1) in; layout(binding = 0) buffer B { int n; }; void main() { n += 1; }"
    )
    counter.bind_to_storage_buffer(0)
    data, x = convolution()
    interpreter, (output,) = interpreter_for(data, gl, backend=backend)
    bind_input(interpreter, gl, x)
    check = bind_output(interpreter, gl, output, run_litert(data, [x])[0])
    for step in (interpreter.allocate_tensors, interpreter.invoke, interpreter.close):
        step()
        count.run()
        gl.memory_barrier()
    check()
    assert np.frombuffer(counter.read(), np.int32) == 3 and gl.error == "GL_NO_ERROR"


def test_errors(gl):
    data, x = convolution()
    interpreter, (output,) = interpreter_for(data, gl)
    buffer, released = gl.buffer(x), gl.buffer(x)
    released.release()
    for arguments, message in [
        ((buffer, 1), "no input or output"),
        ((buffer, 99), "no input or output"),
        ((buffer, "x"), "must be an int"),
        ((buffer, 0, "int8"), "'float16' or 'float32'"),
        ((buffer, 0, float), "'float16' or 'float32'"),
        ((buffer, 0, "float32", "NCHW"), "'BHWC' or 'DHWC4'"),
        ((x, 0), "moderngl.Buffer or"),
        ((released, 0), "released"),
        ((987654, 0), "not the name of a buffer"),
    ]:
        with pytest.raises(litegpu.InputError, match=message):
            interpreter.bind_gl_buffer(*arguments)

    interpreter.bind_gl_buffer(buffer, 0, layout="DHWC4")
    with pytest.raises(litegpu.InputError, match=r"too small: it has 360 bytes.* needs 480"):
        interpreter.allocate_tensors()
    interpreter.bind_gl_buffer(buffer, 0)
    run(interpreter)
    with pytest.raises(litegpu.InputError, match="too late"):
        interpreter.bind_gl_buffer(buffer, output)
    with pytest.raises(litegpu.InputError, match="GL buffer"):
        interpreter.tensor(0)()
    buffer.release()
    with pytest.raises(litegpu.DeviceError, match="released"):
        interpreter.invoke()

    with pytest.raises(litegpu.InputError, match="gl_context"):
        interpreter_for(data, None, backend="gl")[0].bind_gl_buffer(gl.buffer(x), 0)


def test_tensors_that_no_buffer_can_hold(gl):
    b = GraphBuilder()
    whole, deep = b.input(np.int32([1, 2])), b.input(b.random(1, 1, 1, 1, 2))
    data = b.build(whole, b.op("NEG", deep), b.op("ABS", deep))
    interpreter, outputs = interpreter_for(data, gl)
    buffer = gl.buffer(reserve=64)
    with pytest.raises(litegpu.InputError, match="int32 and not float"):
        interpreter.bind_gl_buffer(buffer, 0)
    interpreter.bind_gl_buffer(buffer, outputs[1], layout="DHWC4")
    with pytest.raises(litegpu.InputError, match="5 axes"):
        interpreter.allocate_tensors()
    interpreter.bind_gl_buffer(buffer, outputs[2])
    with pytest.raises(litegpu.InputError, match="share GL buffer"):
        interpreter.allocate_tensors()


def test_the_example(tmp_path):
    command = [sys.executable, "-W", "ignore", ROOT / "examples" / "gl_frame.py", tmp_path / "frame.png"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "gl:0" in printed and "through the host" not in printed

    from PIL import Image

    # The model finds the outline of a disc.
    row = np.asarray(Image.open(tmp_path / "frame.png").convert("L"))[128]
    assert row[128] < 10 and row[20] < 10 and row[40:128].max() > 100 and row[128:220].max() > 100
