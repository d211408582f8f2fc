"""`litegpu run`"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from ...errors import InputError
from ...options import Options
from ...runtime.report import Report
from ...verify.subject import device_json, device_text
from ...vision.label_lists import read_labels
from ...vision.settings import KINDS, Settings
from .. import arguments, terminal
from ..answering import Answerer
from ..inputs import find_calls
from ..pictures import parse_scaling
from ..records import recorded
from ..saving import Saver
from ..showing import show_many, show_one

_MOST_SKIPPED_NAMED = 5
_OUTPUT_HELP = "A picture or video to draw into, a .csv or .json table, or a .npz, .npy or folder for the arrays."


def run(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .tflite file or a .task bundle.", show_default=False)],
    inputs: Annotated[
        list[Path] | None, Argument(metavar="INPUT...", help="Pictures, videos, sound, .npy or .npz files, or folders.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "--out", "-o", metavar="PATH", help=_OUTPUT_HELP)] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Class names, one on each line.")] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many classes to show.")] = 5,
    mean: arguments.Mean = None,
    scale: arguments.Scale = None,
    kind: Annotated[str | None, Option("--kind", metavar="KIND", help=f"One of {', '.join(KINDS)}.")] = None,
    threshold: Annotated[float | None, Option(metavar="SCORE", help="The lowest score that counts.")] = None,
    max_results: Annotated[int | None, Option(min=1, metavar="N", help="The most objects or subjects a frame.")] = None,
    detector: Annotated[Path | None, Option(metavar="FILE", help="The detector for a landmark model.")] = None,
    sample_rate: Annotated[
        int | None, Option(min=1, metavar="HZ", help="The rate at which the model takes sound.")
    ] = None,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    fp16: arguments.Half = False,
    cpu_fallback: Annotated[bool, Option(help="Let the CPU run what the GPU cannot.")] = True,
    signature: arguments.Signature = None,
    overwrite: arguments.Overwrite = False,
    as_json: arguments.Json = False,
) -> None:
    """Run a model on pictures, videos, sound or arrays.

    Goes on past a file that it cannot use, lists those at the end, and then exits with 1.
    """
    names = read_labels(labels) if labels else None
    settings = Settings(kind, labels=names, max_results=max_results, threshold=threshold, detector=detector)
    answerer = Answerer(model, signature, parse_scaling(mean, scale), settings, top, sample_rate)
    saver = Saver(output, overwrite)
    skipped: list[Path] = []
    calls = find_calls(answerer.subject, inputs or [], output, answerer.suffixes, skipped)
    alone = len(calls) == 1 and not any(path.is_dir() for path in inputs or [])
    saver.plan(answerer.subject, calls)

    results: list[dict[str, Any]] = []
    failed = []
    with answerer:
        with terminal.progress() as steps:
            steps.begin(f"loading {model}")
            options = Options(backend=backend, device=device, precision_loss_allowed=fp16, cpu_fallback=cpu_fallback)
            answerer.open(calls, options, saver.wanted)
        with terminal.progress(sum(map(answerer.steps, calls))) as steps:
            for call in calls:
                record: dict[str, Any] = {"input": str(call)}
                try:
                    record["saved"] = saver.save(call, recorded(answerer, call, record, steps, names is not None))
                    results.append(record)
                except InputError as error:
                    if alone:
                        raise
                    failed.append({"input": str(call), "error": str(error)})
        report = answerer.report

    has_frames = any(call.media & {"picture", "video"} for call in calls)
    scaling = (answerer.reader.scaling_text or None) if answerer.reader and has_frames else None
    where = {"device": device_json(report.device), "gpu_ops": len(report.gpu_ops), "cpu_ops": len(report.cpu_ops)}
    document: dict[str, Any] = {
        "model": str(model),
        **where,
        "kind": answerer.task and answerer.task.kind,
        "pictures": scaling,
    }
    document |= {"results": results, "failed": failed, "skipped": list(map(str, skipped))}
    if results:
        saver.save_table(document)
    if as_json:
        terminal.print_json(document)
    elif results:
        answered = answerer.task is not None or any(result["top"] for result in results)
        show_one(results[0], answered) if alone else show_many(results, answered)
        if scaling:
            terminal.say(f"Pictures went in as {scaling}; --mean and --scale change that.")
        if output:
            terminal.say(f"Saved to {(alone and results[0]['saved']) or output}.")
        terminal.say(_closing_line(report, results))
    _list_unused(skipped, failed, len(calls))
    terminal.finish(not failed)


def _list_unused(skipped: list[Path], failed: list[dict[str, str]], count: int) -> None:
    if skipped:
        named = ", ".join(map(str, skipped[:_MOST_SKIPPED_NAMED])) + (
            " and more" * (len(skipped) > _MOST_SKIPPED_NAMED)
        )
        terminal.warn(
            f"skipped {terminal.counted(len(skipped), 'file')} of a kind that the model does not take: {named}"
        )
    if failed:
        terminal.complain(f"{len(failed)} of {terminal.counted(count, 'file')} could not be used")
        for each in failed:
            terminal.warn(each["error"] if each["input"] in each["error"] else f"{each['input']}: {each['error']}")


def _closing_line(report: Report, results: list[dict[str, Any]]) -> str:
    where = device_text(report.device)
    if report.device and report.cpu_ops:
        where += f", with {terminal.counted(len(report.cpu_ops), 'operator')} on the CPU"
    times = [each["ms"] for result in results for each in result.get("frames", [result])]
    if len(times) == 1:
        return f"Ran on {where}, in {times[0]:.2f} ms. A first call is slow; `litegpu bench` times later ones."
    what = "files" if len(times) == len(results) else f"calls for {terminal.counted(len(results), 'file')}"
    # The first call also warms the driver up.
    return f"Ran {len(times)} {what} on {where}, in {np.median(times[1:]):.2f} ms each."
