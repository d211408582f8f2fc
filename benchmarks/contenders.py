"""Everything that is timed, as a function from NumPy inputs to NumPy outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import litegpu
from litegpu.backend.interfaces import Dispatch, ProgramSource
from litegpu.backend.shader import Shader
from litegpu.passes import lower, specialize
from litegpu.runtime.executable import Executable
from litegpu.tflite import read_model

Run = Callable[[list[np.ndarray]], list[np.ndarray]]


def options_for(contender: str) -> litegpu.Options:
    """A contender is a backend's name, followed by any of +fp16, +tuned and +delegate."""
    backend, *traits = contender.split("+")
    priority = "min_latency" if "tuned" in traits else "auto"
    return litegpu.Options(backend=backend, precision_loss_allowed="fp16" in traits, inference_priority=priority)


def interpreter(data: bytes, **arguments: Any) -> tuple[Run, Callable[[], None]]:
    """A whole call of LiteRT's interpreter, and its invoke alone."""
    from ai_edge_litert.interpreter import Interpreter

    made = Interpreter(model_content=data, **arguments)
    made.allocate_tensors()
    sources = [detail["index"] for detail in made.get_input_details()]
    results = [detail["index"] for detail in made.get_output_details()]

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(sources, inputs, strict=True):
            made.set_tensor(index, array)
        made.invoke()
        return [made.get_tensor(index) for index in results]

    return run, made.invoke


def litert_gpu(data: bytes, fp16: bool) -> Run:
    from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

    accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
    model = CompiledModel.from_buffer(data, options=Options(accelerators, gpu_options=GpuOptions(enforce_f32=not fp16)))
    sources, results = model.create_input_buffers(0), model.create_output_buffers(0)
    definition = read_model(data)
    graph = definition.subgraphs[0]
    signature = next(iter(definition.signatures.values()), None)
    order = list(signature.outputs.values()) if signature else graph.outputs
    shaped = specialize(lower(graph), [tensor.shape for tensor in graph.inputs], {}).outputs
    wanted = [(results[order.index(tensor)], known) for tensor, known in zip(graph.outputs, shaped, strict=True)]

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for buffer, array in zip(sources, inputs, strict=True):
            buffer.write(array)
        model.run_by_index(0, sources, results)
        return [buffer.read(tensor.size, tensor.dtype).reshape(tensor.shape) for buffer, tensor in wanted]

    return run


def floor_of(model: litegpu.Model) -> Callable[[], None] | None:
    """The model's own transfers, dispatches and barriers, with kernels that do nothing."""
    executable = model._runner.latest
    if not isinstance(executable, Executable):
        return None
    holdings, job = executable.holdings, executable.replays[0].job
    device, empty = holdings.context.device, Shader((), (), "", "", 32)
    program = holdings.own(device.compile([ProgramSource(empty, device.dialect.program(empty))])[0])
    idle = tuple(Dispatch(program, (), (1, 1), dispatch.barrier) for dispatch in job.dispatches)
    recording = holdings.own(device.record(replace(job, dispatches=idle)))
    inputs = [np.ones(view.size, np.uint8) for view in job.uploads]
    return lambda: recording.run(inputs, [np.empty(view.size, np.uint8) for view in job.downloads])
