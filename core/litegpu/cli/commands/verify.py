"""`litegpu verify`"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from typer import Option

from ...api import inspection
from ...api.model import load
from ...errors import DeviceError
from ...options import Options
from ...runtime.replay import DispatchInfo
from ...verify.judge import Judge
from ...verify.measures import WIDEST_LIMIT, Distance
from ...verify.subject import Subject, device_json, device_text
from .. import arguments, terminal
from ..inputs import Arrays, blaming_noise
from ..pictures import parse_scaling
from ..probe import Finding, peak_of, probe
from ..sampling import parse_shapes, require_results, sample_calls

_HALF_MAX = float(np.finfo(np.float16).max)
_HALF_TINY = float(np.finfo(np.float16).tiny)
_MOST_ROWS = 10
# Every intermediate of every probed call is held at once.
_MOST_PROBED_CALLS = 4


@dataclass
class _Verdict:
    ok: bool
    text: str
    culprit: Finding | None = None
    findings: list[Finding] = field(default_factory=list)
    cannot_tell: bool = False


def verify(
    model: arguments.ModelPath,
    inputs: arguments.SampleInputs = None,
    fp16: Annotated[bool, Option("--fp16", help="Say whether half precision is safe for this model.")] = False,
    litert: Annotated[bool, Option(help="Compare with LiteRT if it is installed, and else with NumPy.")] = True,
    mean: arguments.Mean = None,
    scale: arguments.Scale = None,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    signature: arguments.Signature = None,
    shape: arguments.Shapes = None,
    as_json: arguments.Json = False,
) -> None:
    """Is it right? Compares the outputs, and each operator, with the CPU.

    Exits with 1 if the result is out of bounds, and names the first operator that is.
    """
    subject = Subject(model, signature, parse_shapes(shape))
    calls = sample_calls(subject, inputs, subject.calls_to_judge, parse_scaling(mean, scale))
    options = Options(backend=backend, device=device, precision_loss_allowed=fp16)
    with terminal.progress() as steps:
        steps.begin("running on the device")
        with load(subject.data, options) as loaded, blaming_noise(not inputs):
            got = [loaded(*arrays) for arrays in calls]
            entry, kernels = loaded.report.device, inspection.dispatches(loaded)
            in_floats = inspection.rounds_through_floats(loaded)
        if entry is not None:
            options = replace(options, backend=None, device=entry.id)
        steps.begin("running on the CPU")
        judge = Judge(subject, calls, litert, forgive_a_step=True)
        reference = judge.reference
        if entry is None and reference == "NumPy":
            raise DeviceError("there is no device, so NumPy would be compared with itself; see `litegpu devices`")
        require_results(subject, calls[0], judge.want)
        judge.require_numbers()
        distances = judge.distances(got, fp16, in_floats=in_floats)
        verdict = _Inquiry(subject, options, reference != "NumPy", judge, steps).verdict(calls, got, distances, kernels)

    ranges = _out_of_range(subject, calls, verdict) if fp16 else []
    if fp16 and not verdict.cannot_tell:
        verdict.text = _half_verdict(verdict, ranges)
    if as_json:
        pairs = zip(subject.outputs, distances, strict=True)
        terminal.print_json(
            {
                "model": str(model),
                "device": device_json(entry),
                "precision": "fp16" if fp16 else "fp32",
                "reference": reference,
                "dequantised_twin": judge.cpu.on_twin,
                "calls": len(calls),
                "made_up_inputs": not inputs,
                "ok": verdict.ok,
                "cannot_tell": verdict.cannot_tell,
                "verdict": verdict.text,
                "outputs": [{"name": spec.name, "key": spec.key, **distance.as_json()} for spec, distance in pairs],
                "first_wrong": verdict.culprit and _finding_json(verdict.culprit),
                "operators": [_finding_json(finding) for finding in verdict.findings],
                "fp16": {"safe": verdict.ok, "out_of_range": ranges} if fp16 else None,
            }
        )
    else:
        given = terminal.counted(len(calls), "input" if inputs else "made-up input")
        terminal.say(f"{device_text(entry)} in {'fp16' if fp16 else 'fp32'}, against {reference}, on {given}")
        if judge.cpu.on_twin:
            terminal.say("LiteRT runs a twin with dequantised weights, since on the file itself it rounds activations.")
        if judge.cpu.without_litert:
            terminal.say(f"Why NumPy: {judge.cpu.without_litert}")
        terminal.say()
        _show(subject, distances, verdict, ranges)
        terminal.say(verdict.text, "green" if verdict.ok else "bold red")
        if fp16 and not inputs:
            terminal.say("Ranges depend on the data, so try real inputs too.")
    terminal.finish(verdict.ok)


@dataclass
class _Inquiry:
    subject: Subject
    options: Options
    use_litert: bool
    judge: Judge
    steps: terminal.Steps

    def verdict(
        self, calls: list[Arrays], got: list[Arrays], distances: list[Distance], kernels: list[DispatchInfo]
    ) -> _Verdict:
        subject, options = self.subject, self.options
        outputs_ok = all(distance.ok for distance in distances)
        start = 0 if subject.has_state else self.judge.worst_call(got)
        probed = calls[:_MOST_PROBED_CALLS] if subject.has_state else [calls[start]]
        self.steps.begin("judging each operator")
        alone = probe(subject, probed, options, self.use_litert)
        if wrong := alone.first_wrong:
            text = f"WRONG: the first operator out of bounds is {_described(wrong)}."
            return _Verdict(False, text + " The outputs hardly show it." * outputs_ok, wrong, alone.findings)
        if not any(distance.wrong for distance in distances):
            doubts = [
                f"output {spec.key!r} ({d})" for spec, d in zip(subject.outputs, distances, strict=True) if not d.ok
            ]
            if doubts := doubts + [_described(finding) for finding in alone.findings if not finding.distance.ok]:
                return _cannot_tell(f"no operator is shown to be wrong, but see {doubts[0]}", alone.findings)
            return _Verdict(True, "OK: the outputs and every operator are within bounds.", None, alone.findings)

        self.steps.begin("judging each fused kernel")
        together = probe(subject, probed, options, self.use_litert, kernels)
        if wrong := together.first_wrong:
            text = f"WRONG: each operator is right by itself, but not as optimised: {_described(wrong)}."
            return _Verdict(False, text, wrong, together.findings)
        if options.precision_loss_allowed:
            return _Verdict(False, "the outputs are out of bounds.", None, alone.findings)
        # Kernels that are each right must give the model's result when they run on show.
        shown = [*got[:start], *together.outputs, *got[start + len(probed) :]]
        if all(distance.ok for distance in self.judge.distances(got, want=shown, in_floats=together.in_floats)):
            if not all(distance.ok or distance.error <= WIDEST_LIMIT for distance in distances):
                why = "every kernel is within bounds, but this model magnifies rounding until the outputs say nothing"
                return _cannot_tell(why, alone.findings)
            text = (
                "OK: every operator and fused kernel is within bounds. The outputs differ by more than usual "
                "because this model magnifies rounding on these inputs."
            )
            return _Verdict(True, text, None, alone.findings)
        text = "WRONG: every kernel is right by itself, but the whole is not, which points to memory reuse or barriers."
        return _Verdict(False, text, None, alone.findings)


def _cannot_tell(why: str, findings: list[Finding]) -> _Verdict:
    return _Verdict(False, f"CANNOT TELL: {why}. Try other inputs, and real ones if you can.", None, findings, True)


def _operators(finding: Finding) -> str:
    return " + ".join(map(inspection.operator_text, finding.operators))


def _described(finding: Finding) -> str:
    return f"{_operators(finding)}, which makes {finding.tensor.name!r} ({finding.distance})"


def _finding_json(finding: Finding) -> dict[str, Any]:
    """`op` and `index` are those of the last operator, which makes the tensor."""
    operators = [inspection.operator_json(origin) for origin in finding.operators]
    return {**operators[-1], "operators": operators, "tensor": finding.tensor.name, **finding.distance.as_json()}


def _out_of_range(subject: Subject, calls: list[Arrays], verdict: _Verdict) -> list[dict[str, Any]]:
    """The values that halves cannot hold. Tiny ones are common, and listed only if there is harm to explain."""
    peaks = [
        (f"input {position}", spec.key, max(peak_of(arrays[position]) for arrays in calls))
        for position, spec in enumerate(subject.inputs)
    ]
    peaks += [(_operators(finding), finding.tensor.name, finding.peak) for finding in verdict.findings]
    return [
        {"where": where, "tensor": name, "peak": peak, "kind": "overflow" if peak > _HALF_MAX else "underflow"}
        for where, name, peak in peaks
        if peak > _HALF_MAX or (0 < peak < _HALF_TINY and not verdict.ok)
    ]


def _half_verdict(verdict: _Verdict, ranges: list[dict[str, Any]]) -> str:
    over = [each for each in ranges if each["kind"] == "overflow"]
    if verdict.ok:
        harmless = "values beyond fp16's range stay in fp32 or do no harm" if over else "nothing overflows"
        return f"fp16 is SAFE for this model on these inputs: the outputs are within bounds, and {harmless}."
    text = f"fp16 is NOT SAFE for this model: {verdict.text.removeprefix('WRONG: ')}"
    if over:
        first = over[0]
        where = f"{first['where']}, where {first['tensor']!r} reaches {first['peak']:.3g}"
        return f"{text} It first overflows at {where}; fp16 ends at {_HALF_MAX:.0f}."
    if ranges:
        return f"{text} Nothing overflows, but {ranges[0]['where']} gives values too small for fp16."
    return f"{text} Nothing overflows{'' if verdict.culprit else '; rounding adds up'}."


def _show(subject: Subject, distances: list[Distance], verdict: _Verdict, ranges: list[dict[str, Any]]) -> None:
    def cells(distance: Distance) -> list[str]:
        mark = "ok" if distance.ok else "cannot tell" if distance.cannot_tell else "OUT"
        return [distance.measure, f"{distance.error:.3g}", f"{distance.limit:.3g}", mark]

    columns, numbers = ["measure", "error", "limit", ""], ["error", "limit"]
    pairs = enumerate(zip(subject.outputs, distances, strict=True))
    terminal.table(["output", "name", *columns], [[i, spec.key, *cells(d)] for i, (spec, d) in pairs], numbers)
    wrong = [finding for finding in verdict.findings if not finding.distance.ok]
    if wrong:
        rows = [[_operators(finding), finding.tensor.name, *cells(finding.distance)] for finding in wrong]
        terminal.table(["operator", "makes", *columns], rows[:_MOST_ROWS], numbers)
    if ranges:
        rows = [[each["where"], each["tensor"], f"{each['peak']:.3g}", each["kind"]] for each in ranges]
        terminal.table(["beyond fp16", "tensor", "largest value", ""], rows[:_MOST_ROWS], ["largest value"])
    terminal.say(f"{len(verdict.findings) - len(wrong)} of {len(verdict.findings)} operator results are within bounds.")
