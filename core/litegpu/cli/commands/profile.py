"""`litegpu profile`"""

import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from ...api import inspection
from ...api.model import Model, load
from ...api.transfers import measure_copies
from ...errors import DeviceError
from ...graph import Origin
from ...options import Options
from ...runtime.replay import DispatchInfo
from ...verify.subject import Subject, device_text
from .. import arguments, language_report, terminal
from ..files import check_targets, write_text
from ..inputs import Arrays, blaming_noise
from ..page import render_page
from ..sampling import parse_shapes, require_results, sample_calls
from ..timeline import TimedKernel, Timeline, rate_text
from ..workload import work_by_operator


def profile(
    model: arguments.ModelPath,
    inputs: arguments.SampleInputs = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a trace for ui.perfetto.dev.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with the timeline and memory plan.")] = None,
    runs: Annotated[int, Option(min=1, metavar="N", help="Take the median of this many runs.")] = 20,
    top: Annotated[int, Option(min=0, metavar="N", help="How many kernels the table lists; 0 lists all.")] = 20,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    fp16: arguments.Half = False,
    signature: arguments.Signature = None,
    shape: arguments.Shapes = None,
    overwrite: arguments.Overwrite = False,
    as_json: arguments.Json = False,
) -> None:
    """Where does the time go? Shows each kernel's time, shape and rates, and what the copies cost."""
    if not (signature or inputs or shape) and language_report.is_bundle(model):
        options = Options(backend=backend, device=device, precision_loss_allowed=fp16)
        return language_report.profile(model, options, runs, top, bool(trace or html), as_json)
    subject = Subject(model, signature, parse_shapes(shape))
    check_targets([path for path in (trace, html) if path], overwrite)
    arrays = sample_calls(subject, inputs, 1)[0]
    with terminal.progress(runs + 1) as steps, blaming_noise(not inputs):
        steps.begin(f"compiling {model}")
        with load(subject.data, backend=backend, device=device, precision_loss_allowed=fp16) as loaded:
            if loaded.report.device is None:
                raise DeviceError("there is no device whose kernels could be timed; see `litegpu devices`")
            timeline = _measure(subject, loaded, arrays, runs, steps)
    if trace:
        write_text(trace, json.dumps(timeline.as_trace()), overwrite)
    if html:
        write_text(html, render_page(timeline), overwrite)
    if as_json:
        terminal.print_json(timeline.as_json())
        return
    _show(timeline, top or len(timeline.kernels))
    if trace:
        terminal.say(f"Wrote {trace}; open it at https://ui.perfetto.dev.")
    if html:
        terminal.say(f"Wrote {html}.")


def _measure(subject: Subject, model: Model, arrays: Arrays, runs: int, steps: terminal.Steps) -> Timeline:
    require_results(subject, arrays, [model(*arrays)])
    calls, passes = [], []
    for _ in range(runs):
        steps.begin("timing")
        # Kernels that run alone also update the state.
        model.reset()
        start = time.perf_counter()
        model(*arrays)
        calls.append(time.perf_counter() - start)
        passes.append(inspection.device_seconds(model))
    times = (np.median(passes, axis=0) * 1e6).tolist()
    kernels = _kernels(subject, arrays, inspection.dispatches(model), times)
    precision = "fp16" if model.options.precision_loss_allowed else "fp32"
    call_us = float(np.median(calls)) * 1e6
    copies = dict(zip(("up", "down"), measure_copies(model, runs), strict=True))
    return Timeline(subject.path.name, precision, model.report, kernels, inspection.memory_plan(model), call_us, copies)


def _kernels(subject: Subject, arrays: Arrays, dispatches: list[DispatchInfo], times: list[float]) -> list[TimedKernel]:
    graphs = subject.definition.subgraphs
    made = {o: node.output.name for graph in graphs for node in graph.nodes if node.outputs for o in node.origins}
    work = work_by_operator(subject.graph, [array.shape for array in arrays])
    # The kernels of one operator share its operations in proportion to their times.
    spent: dict[Origin, float] = defaultdict(float)
    for dispatch, us in zip(dispatches, times, strict=True):
        for origin in dispatch.origins:
            spent[origin] += us
    kernels, start = [], 0.0
    for number, (dispatch, us) in enumerate(zip(dispatches, times, strict=True)):
        known = [origin for origin in dispatch.origins if origin in work]
        operations = sum(work[origin].operations * us / spent[origin] for origin in known if spent[origin])
        tensor = made.get(dispatch.origins[-1], "") if dispatch.origins else ""
        shape = work[known[-1]].shape if known else None
        kernels.append(TimedKernel(number, dispatch, tensor, start, us, shape, round(operations)))
        start += us
    return kernels


def _show(timeline: Timeline, top: int) -> None:
    slowest = sorted(timeline.kernels, key=lambda kernel: -kernel.us)
    rows: list[list[object]] = [
        [k.number, f"{k.us:.1f}", f"{timeline.share(k.us):.1%}", *k.rates, k.shape_text, k.dispatch.name, k.operators]
        for k in slowest[:top]
    ]
    if rest := slowest[top:]:
        us = sum(kernel.us for kernel in rest)
        rows.append(
            ["", f"{us:.1f}", f"{timeline.share(us):.1%}", "", "", "", f"{len(rest)} more", "--top 0 lists all"]
        )
    figures = ["#", "us", "share", "Gop/s", "GB/s"]
    terminal.table([*figures, "shape", "kernel", "operators"], rows, right=figures)
    rows = [
        [way, each.count, terminal.size_text(each.nbytes), f"{each.us:.1f}", rate_text(each.nbytes, each.us)]
        for way, each in timeline.copies.items()
    ]
    figures = ["tensors", "size", "us", "GB/s"]
    terminal.table(["copies", *figures], rows, right=figures)
    report = timeline.report
    terminal.say(f"{device_text(report.device)} in {timeline.precision}")
    kernels = terminal.counted(len(timeline.kernels), "kernel")
    terminal.say(
        f"{kernels}, run one at a time: {timeline.device_us / 1e3:.3f} ms. "
        f"A whole call, with its copies: {timeline.call_us / 1e3:.3f} ms."
    )
    if report.cpu_ops:
        names = ", ".join(dict.fromkeys(op.op for op in report.cpu_ops))
        terminal.say(f"On the CPU, and not in the table: {names}. `litegpu check` says why.", "yellow")
