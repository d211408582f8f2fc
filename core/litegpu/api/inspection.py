"""What a loaded model was compiled to. Other packages look inside a Model only through this."""

from __future__ import annotations

import numpy as np

from ..compiler.plan import Block
from ..device.arrays import DeviceArray, upload
from ..graph import CUSTOM, Origin, Shape
from ..runtime.executable import Executable
from ..runtime.replay import DispatchInfo, Replay
from ..runtime.runner import Runner
from ..runtime.stages import Staged
from .model import Function, Model


def _executables(model: Function) -> list[Executable]:
    """For the shapes that were used last."""
    latest = model._runner.latest
    parts = latest.parts if isinstance(latest, Staged) else [latest]
    return [part for part in parts if isinstance(part, Executable)]


def is_complete(model: Function) -> bool:
    """False while there may be parts that only a call would compile."""
    return isinstance(model._runner.latest, Executable)


def rounds_through_floats(model: Model) -> bool:
    """Whether its device's plugin may have quantised operators computed in floats."""
    return model._engine.settings().may_round_through_floats


def output_shapes(model: Function) -> list[Shape] | None:
    latest = model._runner.latest
    return [tensor.shape for tensor in latest.graph.outputs] if isinstance(latest, Executable) else None


def _replays(model: Function) -> list[Replay]:
    return [replay for part in _executables(model) for replay in part.replays if replay.dispatches]


def dispatches(model: Function) -> list[DispatchInfo]:
    return [dispatch for replay in _replays(model) for dispatch in replay.dispatches]


def device_seconds(model: Function) -> list[float]:
    """Runs each of `dispatches` once, alone."""
    return [seconds for replay in _replays(model) for seconds in replay.recording.profile()]


def memory_plan(model: Function) -> list[Block]:
    """The parts of a staged model follow each other, each with buffers of its own."""
    blocks: list[Block] = []
    for part in _executables(model):
        buffers = max((block.buffer + 1 for block in blocks), default=0)
        steps = max((block.last + 1 for block in blocks), default=0)
        for name, buffer, offset, size, first, last in part.blocks:
            blocks.append(Block(name, buffers + buffer, offset, size, steps + first, steps + last))
    return blocks


def operator_text(origin: Origin) -> str:
    where = f" of subgraph {origin.subgraph}" if origin.subgraph else ""
    return f"{origin.op.removeprefix(CUSTOM)} #{origin.position}{where}"


def operator_json(origin: Origin) -> dict[str, object]:
    return {"op": origin.op.removeprefix(CUSTOM), "index": origin.position, "subgraph": origin.subgraph}


def runner_of(function: Function) -> Runner:
    return function._runner


def functions(model: Model) -> dict[str, Function]:
    """The signatures by key, without compiling any."""
    return model._functions


def zeros_on_device(function: Function, position: int) -> DeviceArray:
    """For an input of fixed shape, stored the way its kernels read it."""
    spec, context, compiled = function.inputs[position], function._engine.context, function._runner.latest
    halves = isinstance(compiled, Executable) and any(
        transfer.tensor is compiled.graph.inputs[position] and transfer.wire == np.float16
        for batch in dict(compiled.batches)
        for transfer in batch.uploads
    )
    contents = upload(context, np.zeros(spec.shape, np.float16 if halves else spec.dtype), halves)
    return DeviceArray(context, spec.shape, spec.dtype, contents)


def traffic(function: Function) -> tuple[int, int]:
    """The last call's bytes up and down, sooner than its report gives them."""
    return function._runner.moved[:2]
