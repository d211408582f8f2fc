"""`litegpu bench`"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

import numpy as np
from typer import Option

from ...api.model import load
from ...backend.choice import usable_devices
from ...errors import DeviceError, FallbackWarning, UnsupportedError
from ...options import PRIORITIES, Options
from ...verify.judge import Judge
from ...verify.reference import LITERT_PATHS, LITERT_REFUSALS, LiteRT, NumPy, has_litert
from ...verify.subject import Subject
from .. import arguments, language_report, terminal
from ..inputs import Arrays, blaming_noise
from ..sampling import parse_shapes, require_results, sample_calls

# A smaller gain is within the noise, and not worth a GPU's start-up or fp16's rounding.
WORTHWHILE = 1.1
_FEWEST_RUNS = 5
_MOST_RUNS = 2000
_MOST_THREADS = 8

Run = Callable[[Arrays], Arrays]
Start = Callable[[], AbstractContextManager[Run]]


@dataclass
class Row:
    # A device id, or "cpu".
    device: str
    name: str
    # The device's kind, or "cpu".
    kind: str
    precision: str
    median_ms: float | None = None
    p99_ms: float | None = None
    # From the file's bytes to the first result.
    load_ms: float | None = None
    runs: int = 0
    cpu_ops: int = 0
    # Whether its results are close to the CPU's.
    agrees: bool = False
    # They are not, but LiteRT's own two paths are as far apart.
    cannot_tell: bool = False
    error: str | None = None


def bench(
    model: arguments.ModelPath,
    inputs: arguments.SampleInputs = None,
    seconds: Annotated[float, Option(min=0, metavar="S", help="How long to time each row.")] = 2.0,
    runs: Annotated[int | None, Option(min=1, metavar="N", help="Time this many calls instead.")] = None,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    signature: arguments.Signature = None,
    shape: arguments.Shapes = None,
    priority: Annotated[str, Option(metavar="NAME", help=f"The inference_priority: {', '.join(PRIORITIES)}.")] = "auto",
    as_json: arguments.Json = False,
) -> None:
    """Is it faster? Times every device and precision beside the CPU, and recommends one."""
    options = Options(backend=backend, device=device, inference_priority=priority)
    if not (signature or inputs or shape) and language_report.is_bundle(model):
        return language_report.bench(model, usable_devices(options), options, seconds, runs, as_json)
    subject = Subject(model, signature, parse_shapes(shape))
    calls = sample_calls(subject, inputs, subject.calls_to_judge)
    entries = usable_devices(options)
    with terminal.progress() as steps, blaming_noise(not inputs):
        steps.begin("running on the CPU")
        judge = Judge(subject, calls, forgive_a_step=True)
        require_results(subject, calls[0], judge.want)
        plan, without_litert = _cpu_rows(subject, calls[0], subject.is_quantized or judge.cpu.on_twin)
    timer = _Timer(calls, judge, seconds, runs)

    for entry in entries:
        halves = entry.info.fp16_storage and priority != "max_precision"
        for precision in ("fp32", "fp16") if halves else ("fp32",):
            row = Row(entry.id, entry.name, entry.kind, precision)
            plan.append((row, partial(_on_device, subject, row, priority)))
    with terminal.progress(len(plan)) as steps, warnings.catch_warnings():
        # The table and the recommendation say which drivers are software.
        warnings.simplefilter("ignore", FallbackWarning)
        for row, start in plan:
            steps.begin(f"timing {row.device} ({row.name}) in {row.precision}")
            timer.fill(row, start)

    rows = [row for row, _ in plan]
    best, advice = recommend(rows, priority, without_litert)
    if as_json:
        chosen = {"device": best.device, "precision": best.precision, "text": advice}
        shapes = {spec.key: array.shape for spec, array in zip(subject.inputs, calls[0], strict=True)}
        conditions = {"model": str(model), "shapes": shapes, "priority": priority}
        terminal.print_json({**conditions, "results": [asdict(row) for row in rows], "recommendation": chosen})
    else:
        if subject.sizes_vary:
            terminal.say(f"At the shapes {', '.join(str(list(array.shape)) for array in calls[0])}")
        _show(rows)
        terminal.say(advice, "bold")


def _cpu_rows(subject: Subject, inputs: Arrays, rounds: bool) -> tuple[list[tuple[Row, Start]], str]:
    """LiteRT's on the file itself. Else NumPy's, and why."""
    precision = "quantised" if rounds else "fp32"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def start(xnnpack: bool, threads: int) -> AbstractContextManager[Run]:
        return contextlib.nullcontext(LiteRT(subject.data, xnnpack, threads))

    problem = "install ai-edge-litert to compare with a fast one."
    for name, xnnpack in LITERT_PATHS.items() if has_litert() else ():
        try:
            LiteRT(subject.data, xnnpack)(inputs)
        except LITERT_REFUSALS as error:
            problem = f"LiteRT is installed, but failed ({' '.join(str(error).split())})."
            continue
        counts = sorted({1, min(cores, _MOST_THREADS // 2), min(cores, _MOST_THREADS)})
        rows = [Row("cpu", f"{name}, {terminal.counted(threads, 'thread')}", "cpu", precision) for threads in counts]
        return [(row, partial(start, xnnpack, threads)) for row, threads in zip(rows, counts, strict=True)], ""
    return [(Row("cpu", "NumPy", "cpu", precision), lambda: contextlib.nullcontext(NumPy(subject.graph)))], problem


@contextlib.contextmanager
def _on_device(subject: Subject, row: Row, priority: str) -> Iterator[Run]:
    options = Options(device=row.device, precision_loss_allowed=row.precision == "fp16", inference_priority=priority)
    with load(subject.data, options) as model:
        yield lambda arrays: model(*arrays)
        row.cpu_ops = len(model.report.cpu_ops)


@dataclass
class _Timer:
    calls: list[Arrays]
    judge: Judge
    seconds: float
    runs: int | None

    def fill(self, row: Row, start: Start) -> None:
        """A row that fails says why, and does not stop the others."""
        try:
            begun = time.perf_counter()
            with start() as run:
                got = [run(self.calls[0])]
                row.load_ms = (time.perf_counter() - begun) * 1e3
                got += [run(arrays) for arrays in self.calls[1:]]
                times = self._times(run)
        except (DeviceError, UnsupportedError, *LITERT_REFUSALS) as error:
            row.error = str(error)
            return
        distances = [] if row.kind == "cpu" else self.judge.distances(got, fp16=True)
        row.agrees = all(each.ok for each in distances)
        row.cannot_tell = not row.agrees and not any(each.wrong for each in distances)
        row.median_ms, row.p99_ms, row.runs = float(np.median(times)), float(np.percentile(times, 99)), len(times)

    def _times(self, run: Run) -> list[float]:
        arrays = self.calls[0]
        # A GPU raises its clock only under load.
        warm_at = time.perf_counter() + (0 if self.runs else self.seconds / 10)
        while time.perf_counter() < warm_at:
            run(arrays)
        times: list[float] = []
        end = time.perf_counter() + self.seconds
        while len(times) < (self.runs or _MOST_RUNS):
            begun = time.perf_counter()
            if self.runs is None and begun > end and len(times) >= _FEWEST_RUNS:
                break
            run(arrays)
            times.append((time.perf_counter() - begun) * 1e3)
        return times


def _ms(row: Row) -> float:
    return np.inf if row.median_ms is None else row.median_ms


def _fastest_cpu(rows: list[Row]) -> Row:
    return min((row for row in rows if row.kind == "cpu"), key=_ms)


def recommend(rows: list[Row], priority: str = "auto", without_litert: str = "") -> tuple[Row, str]:
    cpu = _fastest_cpu(rows)
    tried = [row for row in rows if row.kind != "cpu"]
    usable = [row for row in tried if row.agrees]
    hint = without_litert and f" This CPU time is NumPy's, which is slow: {without_litert}"
    stay = f"Stay on the CPU ({cpu.name}, {_ms(cpu):.3g} ms)"
    if not usable:
        why = "no device gave its results; `litegpu verify` says why" if tried else "there is no device to compare with"
        return cpu, f"{stay}: {why}.{hint}"
    best = min(usable, key=lambda row: _ms(row) * (WORTHWHILE if row.precision == "fp16" else 1))
    if best.kind == "software":
        hint = f" {best.device} is a software driver; `litegpu devices` shows what a GPU needs.{hint}"
    if _ms(best) * WORTHWHILE > _ms(cpu):
        return cpu, f"{stay}: the best device, {best.device} in {best.precision}, takes {_ms(best):.3g} ms.{hint}"
    how = f'device="{best.device}"' + (", precision_loss_allowed=True" if best.precision == "fp16" else "")
    how += f', inference_priority="{priority}"' * (priority != "auto")
    gain = f"{_ms(best):.3g} ms, {_ms(cpu) / _ms(best):.1f} times as fast as {'NumPy' if without_litert else 'the CPU'}"
    if best.precision == "fp16":
        hint = f" Check it first with `litegpu verify --fp16` on real inputs.{hint}"
    return best, f"Use {best.device} in {best.precision} ({how}): {gain}.{hint}"


def _show(rows: list[Row]) -> None:
    cpu, cells = _fastest_cpu(rows), []
    for row in rows:
        if row.error is not None:
            cells.append([row.device, row.name, row.precision, "", "", "", "", "", f"failed: {row.error}"])
            continue
        notes = [
            "" if row.agrees else "cannot tell if it is right" if row.cannot_tell else "results DIFFER from the CPU's",
            f"{terminal.counted(row.cpu_ops, 'operator')} on the CPU" if row.cpu_ops else "",
            "software" if row.kind == "software" else "",
        ]
        times = [f"{row.median_ms:.3f}", f"{row.p99_ms:.3f}", f"{row.load_ms:.0f}", f"{_ms(cpu) / _ms(row):.2f}x"]
        cells.append([row.device, row.name, row.precision, *times, str(row.runs), "; ".join(filter(None, notes))])
    figures = ["median ms", "p99 ms", "load ms", "speed", "runs"]
    terminal.table(["device", "name", "precision", *figures, "notes"], cells, right=figures)
