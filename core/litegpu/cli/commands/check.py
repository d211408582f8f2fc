"""`litegpu check`"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ...api import inspection
from ...api.conversion import TensorSpec
from ...api.model import Function, Model, load
from ...backend import choice
from ...errors import InputError
from ...options import Options
from ...runtime.replay import DispatchInfo
from ...runtime.report import Report, combine
from ...verify.subject import Subject, device_json, device_text
from .. import arguments, terminal
from ..files import check_targets, write_text
from ..inputs import blaming_noise
from ..sampling import NothingToJudge, parse_shapes, require_results, sample_calls
from ..tensor_table import show_tensors

_MOST_NUMBERS_LISTED = 8
_LONGEST_FILE_STEM = 60


@dataclass
class _Part:
    """The main graph, or a signature."""

    key: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    report: Report
    kernels: list[DispatchInfo]
    notes: list[str]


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
    shape: arguments.Shapes = None,
    overwrite: arguments.Overwrite = False,
    as_json: arguments.Json = False,
) -> None:
    """Is my model on the GPU? Shows what runs where, and why.

    It covers every signature, unless one is named. Inputs matter only where the model's shapes depend on them.
    """
    subject = Subject(model, signature, parse_shapes(shape))
    signatures = subject.definition.signatures
    main_key = signature or next((key for key, each in signatures.items() if each.graph is subject.graph), "")
    others = [] if signature else [key for key, each in signatures.items() if each.graph is not subject.graph]
    with terminal.progress() as steps:
        steps.begin(f"compiling {model}")
        with load(subject.data, Options(backend=backend, device=device, precision_loss_allowed=fp16)) as loaded:
            parts = [_compile(main_key, loaded, lambda: subject, inputs, cpu_fallback, bool(shape))]
            for key in others:
                steps.begin(f"compiling {key}")
                parts.append(_compile(key, loaded.signature(key), partial(Subject, model, key), None, cpu_fallback))
            why = _why(loaded)
    report = combine(parts[0].report.device, [part.report for part in parts])
    notes = list(dict.fromkeys(note for part in parts for note in part.notes)) + report.notes
    kernels = [kernel for part in parts for kernel in part.kernels]
    dumped = _dump(kernels, dump_kernels, overwrite) if dump_kernels else []
    if as_json:
        terminal.print_json(
            {
                "model": str(model),
                **_part_json(replace(parts[0], report=report)),
                "signatures": subject.signature_keys,
                "by_signature": {part.key: _part_json(part) for part in parts if part.key},
                "device": device_json(report.device),
                "device_reason": why,
                "weight_bytes": report.weight_bytes,
                "notes": notes,
                "kernel_files": [str(path) for path in dumped],
            }
        )
    else:
        for part in parts:
            if others:
                terminal.say(_heading(part), "bold")
            show_tensors(part.inputs, part.outputs)
        _show_operators(report)
        _show_summary(report, why)
        for note in notes:
            terminal.say(f"Note: {note}")
        if dump_kernels:
            terminal.say(f"Wrote {terminal.counted(len(dumped), 'kernel')} to {dump_kernels}.")
    terminal.finish(cpu_fallback or not report.cpu_ops)


def _compile(
    key: str,
    function: Function,
    subject_of: Callable[[], Subject],
    inputs: list[Path] | None,
    may_be_partial: bool,
    resized: bool = False,
) -> _Part:
    """Calls it where only that shows what it compiles to."""
    notes, is_open = [], any(-1 in spec.shape for spec in function.inputs)
    if inputs or is_open or resized or not inspection.is_complete(function):
        subject = subject_of()
        try:
            arrays = sample_calls(subject, inputs, 1)[0]
            with blaming_noise(not inputs):
                results = function(*arrays)
        except InputError as error:
            if inputs or isinstance(error, NothingToJudge) or not (may_be_partial or inspection.is_complete(function)):
                raise
            notes.append(f"this may cover only part of the model: {error}")
        else:
            require_results(subject, arrays, [results])
            if not inputs and not inspection.is_complete(function):
                notes.append("the model's shapes depend on its inputs, and this is for made-up ones")
            elif not inputs and is_open:
                shapes = ", ".join(str(list(array.shape)) for array in arrays)
                notes.append(f"sizes marked -1 are open, and this is for inputs of {shapes}; --shape gives others")
    outputs = function.outputs
    if (known := inspection.output_shapes(function)) is not None:
        # A file need not know the shapes of its outputs.
        pairs = zip(outputs, known, strict=True)
        outputs = tuple(spec if is_open and -1 in spec.shape else replace(spec, shape=shape) for spec, shape in pairs)
    return _Part(key, function.inputs, outputs, function.report, inspection.dispatches(function), notes)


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


def _part_json(part: _Part) -> dict[str, Any]:
    return {
        "inputs": [_spec_json(spec) for spec in part.inputs],
        "outputs": [_spec_json(spec) for spec in part.outputs],
        "gpu_ops": [asdict(op) for op in part.report.gpu_ops],
        "cpu_ops": [asdict(op) for op in part.report.cpu_ops],
        "dispatches": part.report.dispatches,
        "arena_bytes": part.report.arena_bytes,
    }


def _heading(part: _Part) -> str:
    report, name = part.report, f"Signature {part.key}" if part.key else "Main graph"
    places = f"{terminal.counted(len(report.gpu_ops), 'operator')} on the GPU, {len(report.cpu_ops)} on the CPU"
    return f"{name}: {places}, {terminal.counted(report.dispatches, 'dispatch')}"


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
