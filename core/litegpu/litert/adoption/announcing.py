"""The line that says where a model runs."""

from __future__ import annotations

import sys

from ...runtime.report import Report

_said: set[str] = set()


def announce(name: str, report: Report, in_litert: str, why: str) -> None:
    """`in_litert` says how the real LiteRT runs the model, if it does. No line is said twice."""
    words = [f"litegpu: {name} runs", in_litert and f"in LiteRT, {in_litert}"]
    if (device := report.device) is not None:
        words.append(f"on {device.id} ({device.name}{', a software driver' * (device.kind == 'software')})")
        if report.cpu_ops:
            words.append(f"but for {len(report.cpu_ops)} of {len(report.cpu_ops + report.gpu_ops)} operators")
        if device.kind == "software" and device.plugin.skipped:
            why = "; ".join(filter(None, [why, *device.plugin.skipped]))
    elif not in_litert:
        words.append("on the CPU, slowly, for want of a GPU and of LiteRT")
    line = " ".join(filter(None, words)) + (why and f": {why}")
    if sys.stderr and line not in _said:
        _said.add(line)
        print(line if line.isprintable() else ascii(line)[1:-1], file=sys.stderr, flush=True)


def gist(error: BaseException) -> str:
    """On one line, and without the remedies."""
    lines = [line.split(". ")[0].rstrip(".") for line in str(error).strip().splitlines()]
    return "; ".join(dict.fromkeys(lines[:3]))
