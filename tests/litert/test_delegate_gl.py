"""The delegate with inputs and outputs in the caller's GL buffers."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from delegated import only_in_litert
from reference import run_litert
from runtime import test_gl_binding
from runtime.test_gl_binding import FORMS, bind_input, bind_output, convolution, halves, laid_out, run

import litegpu
from litegpu.testing import GraphBuilder, assert_close
from litegpu.tflite import read_model

gl, pytestmark = test_gl_binding.gl, test_gl_binding.pytestmark


def outputs_of(data):
    return [tensor.index for tensor in read_model(data).subgraphs[0].outputs]


def started(data, delegate):
    interpreter = Interpreter(model_content=data, experimental_delegates=[delegate])
    run(interpreter)
    return interpreter


@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_bound_input(gl, backend, dtype, layout):
    data, x = convolution()
    delegate = litegpu.Delegate(gl_context=gl, backend=backend)
    buffer = bind_input(delegate, gl, x, dtype, layout)
    interpreter = started(data, delegate)
    for values in (x, -x):
        buffer.write(laid_out(values, dtype, layout))
        interpreter.invoke()
        assert_close(interpreter.get_tensor(*outputs_of(data)), run_litert(data, [values])[0])
    assert len(delegate.report.notes) == (backend != "gl")


@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_bound_output(gl, backend, dtype, layout):
    data, x = convolution()
    delegate = litegpu.Delegate(gl_context=gl, backend=backend)
    check = bind_output(delegate, gl, *outputs_of(data), run_litert(data, [x])[0], dtype, layout)
    interpreter = started(data, delegate)
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    check()
    assert np.isnan(interpreter.get_tensor(*outputs_of(data))).all()


def test_several_partitions_read_a_bound_input(gl):
    b = GraphBuilder()
    x = b.input(halves(b, 2, 2, 2, 3))
    data = b.build(b.op("ADD", only_in_litert(b, b.op("ABS", x)), x))
    delegate = litegpu.Delegate(gl_context=gl)
    bind_input(delegate, gl, b.samples[0], "float16", "DHWC4")
    check = bind_output(delegate, gl, *outputs_of(data), run_litert(data, b.samples)[0])
    started(data, delegate)
    check()
    assert delegate.report.device.backend == "gl" and not delegate.report.notes


def test_a_bound_output_whose_shape_depends_on_the_data(gl):
    b = GraphBuilder()
    data = b.build(b.op("PAD", b.input(halves(b, 3)), b.input([[1, 2]]), shape=(1,)))
    delegate = litegpu.Delegate(gl_context=gl)
    check = bind_output(delegate, gl, *outputs_of(data), np.pad(b.samples[0], (1, 2)))
    interpreter = Interpreter(model_content=data, experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    for detail, sample in zip(interpreter.get_input_details(), b.samples, strict=True):
        interpreter.set_tensor(detail["index"], sample)
    interpreter.invoke()
    check()
    assert np.isnan(interpreter.get_tensor(*outputs_of(data))).tolist() == [True] * 6


def test_a_bound_tensor_that_litert_would_touch_is_refused(gl):
    b = GraphBuilder()
    x = b.input(b.random(2, 4))
    swapped, read_by_litert, read_later = only_in_litert(b, x), b.op("ABS", x), b.op("NEG", x)
    data = b.build(swapped, read_by_litert, read_later, b.op("ADD", only_in_litert(b, read_by_litert), read_later))
    messages = [*["HASHTABLE_LOOKUP .* uses it on the CPU"] * 3, "an operator reads it after others have run"]
    for index, message in zip([0, *outputs_of(data)[:3]], messages, strict=True):
        delegate = litegpu.Delegate(gl_context=gl)
        delegate.bind_gl_buffer(gl.buffer(reserve=32), index)
        with pytest.raises(RuntimeError, match=f"cannot be bound to tensor {index}: {message}"):
            started(data, delegate)


def test_errors(gl):
    data, x = convolution()
    for index, size, message in [(1, x.nbytes, "no input or output"), (0, 16, "too small")]:
        delegate = litegpu.Delegate(gl_context=gl)
        delegate.bind_gl_buffer(gl.buffer(reserve=size), index)
        with pytest.raises(RuntimeError, match=message):
            started(data, delegate)
    with pytest.raises(litegpu.InputError, match="too late"):
        delegate.bind_gl_buffer(gl.buffer(x), 0)
    with pytest.raises(litegpu.InputError, match="gl_context"):
        litegpu.Delegate().bind_gl_buffer(gl.buffer(x), 0)
