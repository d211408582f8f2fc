"""Everything that is timed, as a function from NumPy inputs to NumPy outputs.

A contender is a backend of litegpu or a rival, followed by its settings: vk+fp16+tuned, or torch+fp16+compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import litegpu
from litegpu.backend.interfaces import Dispatch, ProgramSource
from litegpu.backend.shader import Shader
from litegpu.device.landings import LARGE, Landings
from litegpu.passes import lower, specialize
from litegpu.runtime.executable import Executable
from litegpu.tflite import read_model

Run = Callable[[list[np.ndarray]], list[np.ndarray]]

# Each rival's settings, of which the quickest counts for each model.
RIVALS = {
    "litert": ("litert", "litert+fp16", "litert+waits", "litert+fp16+waits"),
    "xnnpack": ("xnnpack+4", "xnnpack+8", "xnnpack+16"),
    "torch": ("torch+fp16", "torch+fp16+compiled", "torch+fp16+compiled+tuned"),
    "ncnn": ("ncnn", "ncnn+fp16", "ncnn+fp16+arithmetic", "ncnn+fp16+arithmetic+direct"),
}


@dataclass
class Loaded:
    run: Run
    row: dict[str, Any] = field(default_factory=dict)
    # Other things to time, by their key in the row.
    extras: dict[str, Callable[[], object]] = field(default_factory=dict)
    # Puts inputs in the layout that `run` takes.
    arrange: Run = list


def rival_of(contender: str) -> str | None:
    return name if (name := contender.partition("+")[0]) in RIVALS else None


def load(contender: str, data: bytes, inputs: list[np.ndarray]) -> Loaded:
    name, *traits = contender.split("+")
    if name == "litert":
        return Loaded(litert_gpu(data, "fp16" in traits, "waits" in traits))
    if name == "xnnpack":
        return Loaded(interpreter(data, num_threads=int(traits[0]) if traits else 8)[0])
    if name == "torch":
        from rival_torch import pytorch

        return Loaded(pytorch(data, "compiled" in traits, "tuned" in traits))
    if name == "ncnn":
        from rival_ncnn import channels_first, ncnn_vulkan

        run = ncnn_vulkan(data, "fp16" in traits, "arithmetic" in traits, "direct" not in traits)
        return Loaded(run, arrange=channels_first)
    model = litegpu.load(data, options_for(contender))
    if "delegate" in traits:
        run, invoke = interpreter(data, experimental_delegates=[litegpu.Delegate(options_for(contender))])
        return Loaded(run, extras={"invoke_ms": invoke, "alone_ms": partial(model, *inputs)})
    report = model.report
    row: dict[str, Any] = {"dispatches": report.dispatches, "device": report.device and report.device.name}
    row["cpu_ops"] = [op.op for op in report.cpu_ops]
    floor = floor_of(model) if contender == "vk" else None
    return Loaded(lambda inputs: model(*inputs), row, {"floor_ms": floor} if floor else {})


def options_for(contender: str) -> litegpu.Options:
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


def litert_gpu(data: bytes, fp16: bool, waits: bool) -> Run:
    from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

    accelerators = HardwareAccelerator.GPU | HardwareAccelerator.CPU
    settings = GpuOptions(enforce_f32=not fp16, hint_waiting_for_completion=waits)
    model = CompiledModel.from_buffer(data, options=Options(accelerators, gpu_options=settings))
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
    outputs = [
        Landings(holdings, (view.size,), np.dtype(np.uint8)).take()
        if view.size in LARGE
        else np.ones(view.size, np.uint8)
        for view in job.downloads
    ]
    return partial(recording.run, inputs, outputs)
