"""`litegpu profile`"""

import json
import time
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from ...api import inspection
from ...api.model import Model, load
from ...errors import DeviceError
from ...verify.subject import Subject, device_text
from .. import arguments, terminal
from ..files import check_targets, write_text
from ..inputs import Arrays, Reader, blaming_noise, samples
from ..page import render_page
from ..timeline import TimedKernel, Timeline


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
    overwrite: arguments.Overwrite = False,
    as_json: arguments.Json = False,
) -> None:
    """Where does the time go? Shows each kernel's device time, and the operators fused into it."""
    subject = Subject(model, signature)
    check_targets([path for path in (trace, html) if path], overwrite)
    arrays = samples(subject, Reader(subject), inputs, 1)[0]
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
    model(*arrays)
    calls, passes = [], []
    for _ in range(runs):
        steps.begin("timing")
        # Kernels that run alone also update the state.
        model.reset()
        start = time.perf_counter()
        model(*arrays)
        calls.append(time.perf_counter() - start)
        passes.append(inspection.device_seconds(model))
    times = np.median(passes, axis=0) * 1e6
    graphs = subject.definition.subgraphs
    made = {o: node.output.name for graph in graphs for node in graph.nodes if node.outputs for o in node.origins}
    kernels = [
        TimedKernel(number, dispatch, made.get(dispatch.origins[-1], "") if dispatch.origins else "", end - us, us)
        for number, (dispatch, us, end) in enumerate(
            zip(inspection.dispatches(model), times.tolist(), np.cumsum(times).tolist(), strict=True)
        )
    ]
    precision = "fp16" if model.options.precision_loss_allowed else "fp32"
    call_us = float(np.median(calls)) * 1e6
    return Timeline(subject.path.name, precision, model.report, kernels, inspection.memory_plan(model), call_us)


def _show(timeline: Timeline, top: int) -> None:
    slowest = sorted(timeline.kernels, key=lambda kernel: -kernel.us)
    rows: list[list[object]] = [
        [kernel.number, f"{kernel.us:.1f}", f"{timeline.share(kernel.us):.1%}", kernel.dispatch.name, kernel.operators]
        for kernel in slowest[:top]
    ]
    if rest := slowest[top:]:
        us = sum(kernel.us for kernel in rest)
        rows.append(["", f"{us:.1f}", f"{timeline.share(us):.1%}", f"{len(rest)} more", "--top 0 lists all"])
    terminal.table(["#", "us", "share", "kernel", "operators"], rows, right=["#", "us", "share"])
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
