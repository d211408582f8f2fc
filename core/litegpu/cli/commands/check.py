"""`litegpu check`"""

import re
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ...api import inspection
from ...api.conversion import TensorSpec
from ...api.model import Model, load
from ...backend import choice
from ...errors import InputError
from ...runtime.replay import DispatchInfo
from ...runtime.report import Report
from ...verify.subject import Subject, device_json, device_text
from .. import arguments, terminal
from ..files import check_targets, write_text
from ..inputs import Reader, samples

_MOST_NUMBERS_LISTED = 8
_LONGEST_FILE_STEM = 60


def check(
    model: arguments.ModelPath,
    inputs: arguments.SampleInputs = None,
    dump_kernels: Annotated[Path | None, Option(metavar="DIR", help="Write each dispatch's source here.")] = None,
    cpu_fallback: Annotated[
        bool, Option(help="With --no-cpu-fallback, exit with 1 if anything runs on the CPU.")
    ] = True,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    fp16: arguments.Half = False,
    signature: arguments.Signature = None,
    overwrite: arguments.Overwrite = False,
    as_json: arguments.Json = False,
) -> None:
    """Is my model on the GPU? Shows what runs where, and why.

    Inputs matter only where the model's shapes depend on them.
    """
    subject = Subject(model, signature)
    with terminal.progress() as steps:
        steps.begin(f"compiling {model}")
        with load(subject.data, backend=backend, device=device, precision_loss_allowed=fp16) as loaded:
            notes = _compile_the_rest(subject, loaded, inputs)
            report, kernels, why = loaded.report, inspection.dispatches(loaded), _why(loaded)
            shapes = inspection.output_shapes(loaded)
    if shapes is not None:
        # A file need not know the shapes of its outputs.
        pairs = zip(subject.outputs, shapes, strict=True)
        subject.outputs = [spec if -1 in spec.shape else replace(spec, shape=shape) for spec, shape in pairs]
    notes += report.notes
    dumped = _dump(kernels, dump_kernels, overwrite) if dump_kernels else []
    if as_json:
        terminal.print_json(
            {
                "model": str(model),
                "inputs": [_spec_json(spec) for spec in subject.inputs],
                "outputs": [_spec_json(spec) for spec in subject.outputs],
                "signatures": list(subject.definition.signatures),
                "device": device_json(report.device),
                "device_reason": why,
                "gpu_ops": [asdict(op) for op in report.gpu_ops],
                "cpu_ops": [asdict(op) for op in report.cpu_ops],
                "dispatches": report.dispatches,
                "arena_bytes": report.arena_bytes,
                "weight_bytes": report.weight_bytes,
                "notes": notes,
                "kernel_files": [str(path) for path in dumped],
            }
        )
    else:
        _show_tensors(subject)
        _show_operators(report)
        _show_summary(report, why)
        for note in notes:
            terminal.say(f"Note: {note}")
        if dump_kernels:
            terminal.say(f"Wrote {terminal.counted(len(dumped), 'kernel')} to {dump_kernels}.")
    terminal.finish(cpu_fallback or not report.cpu_ops)


def _compile_the_rest(subject: Subject, loaded: Model, inputs: list[Path] | None) -> list[str]:
    if inputs:
        loaded(*samples(subject, Reader(subject), inputs, 1)[0])
    elif not inspection.is_complete(loaded):
        try:
            loaded(*Reader(subject).made_up(1)[0])
        except InputError as error:
            return [f"this covers only part of the model, which refuses made-up inputs ({error}); pass real ones"]
        return ["the model's shapes depend on its inputs, and this is for made-up ones"]
    return []


def _why(loaded: Model) -> str:
    entry = loaded.report.device
    if entry is None:
        return "no device can be used; `litegpu devices` says why"
    backend, device = choice.named_choice(loaded.options)
    if device is not None:
        return "you chose it"
    ranked = [each.id for each in choice.devices() if backend in (None, each.backend)]
    among = terminal.counted(len(ranked), "device") + (f" of {backend}, which you chose" if backend else "")
    ahead = ranked[: ranked.index(entry.id)]
    if ahead:
        return f"{', '.join(ahead)} failed to start or had too little memory; next came this: {choice.explain(entry)}"
    return f"first of {among}: {choice.explain(entry)}"


def _dump(kernels: list[DispatchInfo], folder: Path, overwrite: bool) -> list[Path]:
    paths = []
    for number, kernel in enumerate(kernels):
        stem = re.sub(r"[^A-Za-z0-9_+]", "_", kernel.name)[:_LONGEST_FILE_STEM]
        suffix = "comp" if "#version" in kernel.source else "cl" if "__kernel" in kernel.source else "txt"
        paths.append(folder / f"{number:04}_{stem}.{suffix}")
    check_targets(paths, overwrite)
    for path, kernel in zip(paths, kernels, strict=True):
        write_text(path, kernel.source, overwrite)
    return paths


def _spec_json(spec: TensorSpec) -> dict[str, Any]:
    return asdict(spec) | {"dtype": spec.dtype.name}


def _show_tensors(subject: Subject) -> None:
    rows = []
    for role, specs in (("input", subject.inputs), ("output", subject.outputs)):
        for position, spec in enumerate(specs):
            quantization = "" if spec.scale is None else f"scale {spec.scale:.6g}, zero point {spec.zero_point}"
            rows.append([f"{role} {position}", spec.name, spec.dtype.name, list(spec.shape), quantization])
    terminal.table(["tensor", "name", "type", "shape", "quantisation"], rows)
    if len(subject.definition.signatures) > 1:
        terminal.say(f"Signatures, for --signature: {', '.join(subject.definition.signatures)}")
        terminal.say()


def _show_operators(report: Report) -> None:
    rows = [[op, count, "GPU", ""] for op, count in Counter(op.op for op in report.gpu_ops).most_common()]
    refused = defaultdict(list)
    for op in report.cpu_ops:
        refused[op.op, op.reason].append(f"#{op.index}" + (f" of subgraph {op.subgraph}" if op.subgraph else ""))
    for (name, reason), numbers in refused.items():
        listed = ", ".join(numbers[:_MOST_NUMBERS_LISTED]) + (", ..." if len(numbers) > _MOST_NUMBERS_LISTED else "")
        rows.append([name, len(numbers), "CPU", f"{reason} ({listed})"])
    if rows:
        terminal.table(["operator", "count", "runs on", "why not on the GPU"], rows, right=["count"])


def _show_summary(report: Report, why: str) -> None:
    on_gpu, on_cpu = len(report.gpu_ops), len(report.cpu_ops)
    arena, weights = terminal.size_text(report.arena_bytes), terminal.size_text(report.weight_bytes)
    terminal.say(f"Device      {device_text(report.device)}")
    terminal.say(f"Why         {why}")
    terminal.say(f"Operators   {on_gpu} on the GPU, {on_cpu} on the CPU", "yellow" if on_cpu else "green")
    terminal.say(f"Dispatches  {report.dispatches}")
    terminal.say(f"Memory      {arena} of arena, {weights} of weights")
