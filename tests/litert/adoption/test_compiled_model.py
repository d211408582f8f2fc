"""The same scripts run on LiteRT's CompiledModel and on its stand-in."""

import numpy as np
import pytest
from ai_edge_litert import compiled_model as real
from litert.test_interpreter import assert_same, attempt, two_signatures
from support.models import dense, expected, sample

from litegpu.litert.adoption import compiled_model as ours
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES

pytestmark = pytest.mark.usefixtures("settings")


def compare(script):
    assert_same(list(script(ours)), list(script(real)), "step")


def read(buffer):
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])


@pytest.mark.parametrize("data", [two_signatures(), dense(), CASES["detection_fast"].make()[0]], ids=len)
def test_every_signature_by_index_and_by_name(data):
    def script(api):
        with api.CompiledModel.from_buffer(data, api.HardwareAccelerator.CPU) as model:
            yield model.get_signature_list(), model.get_num_signatures(), model.get_signature_index("other")
            for index, (key, names) in enumerate(model.get_signature_list().items()):
                yield model.get_signature_by_index(index), model.get_signature_index(key)
                yield model.get_input_tensor_details(key), model.get_output_tensor_details(key)
                yield model.get_input_buffer_requirements(0, index), model.get_output_buffer_requirements(0, index)
                inputs, outputs, b = (
                    model.create_input_buffers(index),
                    model.create_output_buffers(index),
                    GraphBuilder(),
                )
                for buffer in inputs:
                    buffer.write(b.random(*buffer.get_tensor_details()["shape"]))
                model.run_by_index(index, inputs, outputs)
                yield list(map(read, outputs))
                named = {name: model.create_output_buffer_by_name(key, name) for name in names["outputs"]}
                given = {name: model.create_input_buffer_by_name(key, name) for name in names["inputs"]}
                for name, buffer in zip(names["inputs"], inputs, strict=True):
                    given[name].write(read(buffer) / 2)
                model.run_by_name(key, given, named)
                yield {name: read(buffer) for name, buffer in named.items()}

    compare(script)


def test_mistakes():
    def script(api):
        yield attempt(api.CompiledModel.from_file, "missing"), attempt(api.CompiledModel.from_buffer, b"no model")
        yield attempt(api.CompiledModel.from_file, "model.tflite", api.HardwareAccelerator.CPU, options=api.Options())
        model = api.CompiledModel.from_file("model.tflite")
        (source,), outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        yield [attempt(source.write, value) for value in (np.zeros(3), [1.0], np.zeros(99, np.float32))]
        yield attempt(source.read, 99, np.float32), attempt(model.run_by_index, 0, [], outputs)
        yield attempt(model.run_by_name, "<placeholder signature>", {}, {})
        yield attempt(model.resize_input_tensor, 0, [3, 16])
        source.destroy()
        yield attempt(model.run_by_index, 0, [source], outputs)

    compare(script)


def test_ultralytics_calls():
    """It asks for Intel's NPU, and reads by the details' shapes."""
    vendor = ours.IntelOpenVinoOptions(graph_backend=ours.IntelOpenVinoOptions.GRAPH_BACKEND.NPU)
    wanted = ours.HardwareAccelerator.NPU | ours.HardwareAccelerator.CPU
    options = ours.Options(hardware_accelerators=wanted, intel_openvino_options=vendor)
    model = ours.CompiledModel.from_file("model.tflite", options=options)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    (details,) = model.get_output_tensor_details(next(iter(model.get_signature_list()))).values()
    details["dtype"] = np.dtype(details["dtype"])
    inputs[0].write(sample())
    model.run_by_index(0, inputs, outputs)
    got = outputs[0].read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])
    assert_close(got, expected(sample()))
    assert model.is_fully_accelerated()


def test_a_resize_and_the_callers_own_memory():
    model = ours.CompiledModel.from_buffer(dense(dynamic=True))
    earlier = model.create_output_buffers(0)
    model.resize_input_tensor_by_name("<placeholder signature>", "x", [5, 16])
    x, y = np.zeros((5, 16), np.float32), np.zeros((5, 16), np.float32)
    inputs, outputs = ([ours.TensorBuffer.create_from_host_memory(array)] for array in (x, y))
    x[...] = sample(batch=5)
    for buffers in (outputs, earlier):
        model.run_by_index(0, inputs, buffers)
    assert_close([y, read(earlier[0])], [expected(x)] * 2)
    with pytest.raises(RuntimeError, match="larger than the buffer"):
        model.run_by_index(0, [ours.TensorBuffer.create_from_host_memory(x[:2])], outputs)
