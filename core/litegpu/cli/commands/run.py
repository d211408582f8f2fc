"""`litegpu run`"""

import contextlib
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from ...api.model import load
from ...errors import InputError
from ...runtime.report import Report
from ...verify.subject import Subject, device_json, device_text
from .. import arguments, terminal
from ..files import check_targets, created
from ..inputs import Arrays, Call, Reader, find_calls
from ..labels import Labels, parse_labels, read_labels
from ..metadata import packed_labels
from ..pictures import parse_scaling
from ..results import best_classes, summary


def run(
    model: arguments.ModelPath,
    inputs: Annotated[
        list[Path] | None, Argument(metavar="INPUT...", help="Pictures, .npy or .npz files, or folders of them.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "--out", "-o", metavar="PATH", help="Save the outputs: a .npz or .npy file, or a folder."),
    ] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Class names, one on each line.")] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many classes to show.")] = 5,
    mean: arguments.Mean = None,
    scale: arguments.Scale = None,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    fp16: arguments.Half = False,
    cpu_fallback: Annotated[bool, Option(help="Let the CPU run what the GPU cannot.")] = True,
    signature: arguments.Signature = None,
    overwrite: arguments.Overwrite = False,
    as_json: arguments.Json = False,
) -> None:
    """Run a model on pictures or arrays.

    Goes on past a file that it cannot use, lists those at the end, and then exits with 1.
    """
    subject = Subject(model, signature)
    reader = Reader(subject, parse_scaling(mean, scale))
    names = read_labels(labels) if labels else _own_labels(subject)
    calls = find_calls(subject, inputs or [], output)
    alone = len(calls) == 1 and not any(path.is_dir() for path in inputs or [])
    targets = _targets(subject, calls, output)
    check_targets(targets.values(), overwrite)

    results: list[dict[str, Any]] = []
    failed = []
    with terminal.progress() as steps:
        steps.begin(f"loading {model}")
        loaded = load(
            subject.data, backend=backend, device=device, precision_loss_allowed=fp16, cpu_fallback=cpu_fallback
        )
    with loaded, terminal.progress(len(calls)) as steps:
        has_state = subject.has_state
        for call in calls:
            steps.begin(str(call))
            try:
                arrays = reader.read(call)
                if has_state:
                    loaded.reset()
                start = time.perf_counter()
                outputs = loaded(*arrays)
            except InputError as error:
                if alone:
                    raise
                failed.append({"input": str(call), "error": str(error)})
                continue
            result: dict[str, Any] = {"input": str(call), "ms": (time.perf_counter() - start) * 1e3}
            result["outputs"] = [summary(*pair) for pair in zip(outputs, subject.outputs, strict=True)]
            result["top"] = best_classes(subject, outputs, names, top, labels is not None) if names else []
            result["saved"] = _save(targets[call], outputs, overwrite) if targets else None
            results.append(result)
        report = loaded.report

    scaling = reader.scaling_text if any(call.has_picture for call in calls) else None
    if as_json:
        where = {"device": device_json(report.device), "gpu_ops": len(report.gpu_ops), "cpu_ops": len(report.cpu_ops)}
        terminal.print_json({"model": str(model), **where, "pictures": scaling, "results": results, "failed": failed})
    else:
        if alone:
            _show_one(results[0])
        elif results:
            _show_many(results)
        if scaling:
            terminal.say(f"Pictures went in as {scaling}; --mean and --scale change that.")
        if output and results:
            terminal.say(f"Saved to {results[0]['saved'] if alone else output}.")
        if results:
            terminal.say(_closing_line(report, [result["ms"] for result in results]))
    if failed:
        terminal.complain(f"{len(failed)} of {terminal.counted(len(calls), 'file')} could not be used")
        for each in failed:
            terminal.warn(each["error"] if each["input"] in each["error"] else f"{each['input']}: {each['error']}")
    terminal.finish(not failed)


def _closing_line(report: Report, times: list[float]) -> str:
    where = device_text(report.device)
    if report.device and report.cpu_ops:
        where += f", with {terminal.counted(len(report.cpu_ops), 'operator')} on the CPU"
    if len(times) == 1:
        return f"Ran on {where}, in {times[0]:.2f} ms. A first call is slow; `litegpu bench` times later ones."
    # The first call also warms the driver up.
    return f"Ran {len(times)} files on {where}, in {np.median(times[1:]):.2f} ms each."


def _own_labels(subject: Subject) -> Labels | None:
    with contextlib.suppress(InputError):
        return parse_labels(packed_labels(subject.data) or "", "the model's labels")
    return None


def _targets(subject: Subject, calls: list[Call], output: Path | None) -> dict[Call, Path]:
    if output is None:
        return {}
    suffix = "" if output.is_dir() else output.suffix.lower()
    if suffix not in (".npy", ".npz"):
        # The input's own suffix stays, so that cat.png and cat.jpg do not meet.
        return {call: output / f"{call.name}.npz" for call in calls}
    if len(calls) > 1:
        raise InputError(f"{output} can hold the results of one input, not of {len(calls)}; name a folder")
    if suffix == ".npy" and len(subject.outputs) != 1:
        raise InputError(f"a .npy file holds one array, but the model has {len(subject.outputs)} outputs; use .npz")
    return {calls[0]: output}


def _save(path: Path, outputs: Arrays, overwrite: bool) -> str:
    # As bytes, strings can be read back without unpickling.
    arrays = [array.astype(bytes) if array.dtype.kind == "O" else array for array in outputs]
    with created(path, overwrite) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, arrays[0])
        else:
            named: dict[str, Any] = {f"output_{position}": array for position, array in enumerate(arrays)}
            np.savez(file, **named)
    return str(path)


def _numbers(output: dict[str, Any]) -> list[str]:
    return [f"{output[key]:.4g}" if key in output else "" for key in ("min", "max", "mean")]


def _show_one(result: dict[str, Any]) -> None:
    rows = [
        [position, each["name"], each["dtype"], each["shape"], *_numbers(each), each.get("argmax", "")]
        for position, each in enumerate(result["outputs"])
    ]
    figures = ["min", "max", "mean", "argmax"]
    terminal.table(["output", "name", "type", "shape", *figures], rows, right=figures)
    if result["top"]:
        headers = ["class", "label", "score"]
        rows = [[each["class"], each["label"], f"{each['score']:.3f}"] for each in result["top"]]
        if "box" in result["top"][0]:
            headers.append("top, left, bottom, right")
            for row, each in zip(rows, result["top"], strict=True):
                row.append(", ".join(f"{edge:.2f}" for edge in each["box"]))
        terminal.table(headers, rows, right=["class", "score"])


def _show_many(results: list[dict[str, Any]]) -> None:
    if any(result["top"] for result in results):
        rows = [
            [result["input"], "; ".join(f"{each['label']} {each['score']:.3f}" for each in result["top"])]
            for result in results
        ]
        terminal.table(["input", "best classes"], rows)
    else:
        rows = [
            [result["input"] if position == 0 else "", position, *_numbers(each), each.get("argmax", "")]
            for result in results
            for position, each in enumerate(result["outputs"])
        ]
        figures = ["output", "min", "max", "mean", "argmax"]
        terminal.table(["input", *figures], rows, right=figures)
