"""A profile as one HTML page, without scripts and without anything to fetch."""

from __future__ import annotations

import html
import itertools
from collections import Counter
from importlib import resources
from string import Template

from ..api.inspection import Block
from ..graph import CUSTOM
from ..verify.subject import device_text
from .terminal import printable, size_text
from .timeline import TimedKernel, Timeline

_COLOURS = ("#3b6fb6", "#c9661b", "#2e8b57", "#b5405a", "#7a5cb0", "#1b8a97", "#8f7a1d")
_OTHER = "#777777"


def _text(value: object) -> str:
    """Every string goes through this on its way into the page."""
    return html.escape(printable(value))


def _family(kernel: TimedKernel) -> str:
    """The operator that a kernel's time is counted for: a product if it has one, and else its first."""
    names = [origin.op.removeprefix(CUSTOM) for origin in kernel.dispatch.origins] or ["copy"]
    products = [name for name in names if any(word in name.upper() for word in ("CONV", "MATMUL", "FULLY"))]
    return products[-1] if products else names[0]


def render_page(timeline: Timeline) -> str:
    report = timeline.report
    totals: Counter[str] = Counter()
    for kernel in timeline.kernels:
        totals.update({_family(kernel): kernel.us})
    colours = {name: colour for (name, _), colour in zip(totals.most_common(), _COLOURS, strict=False)}
    figures = {
        "whole call": f"{timeline.call_us / 1e3:.3f} ms",
        "kernels": f"{timeline.device_us / 1e3:.3f} ms",
        **{f"copied {way}": f"{size_text(c.nbytes)}, {c.us / 1e3:.3f} ms" for way, c in timeline.copies.items()},
        "dispatches": len(timeline.kernels),
        "operators on the GPU": f"{len(report.gpu_ops)} of {len(report.gpu_ops) + len(report.cpu_ops)}",
        "arena": size_text(report.arena_bytes),
        "weights": size_text(report.weight_bytes),
    }
    on_cpu = "".join(f"<p>{_text(op.op)} #{op.index}: {_text(op.reason)}</p>" for op in report.cpu_ops)
    slowest = sorted(timeline.kernels, key=lambda kernel: -kernel.us)
    template = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        model=_text(timeline.model),
        device=_text(device_text(report.device)),
        precision=_text(timeline.precision),
        figures="".join(f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in figures.items()),
        timeline="\n".join(_bar(timeline, k, colours.get(_family(k), _OTHER)) for k in timeline.kernels),
        time_axis="".join(f"<span>{timeline.device_us * part / 4e3:.3g} ms</span>" for part in range(5)),
        legend="".join(
            f'<li><i style="background:{colours.get(name, _OTHER)}"></i>{_text(name)} {timeline.share(us):.1%}</li>'
            for name, us in totals.most_common()
        ),
        arena=size_text(report.arena_bytes),
        memory="\n".join(_boxes(timeline.memory)),
        last_step=max((block.last for block in timeline.memory), default=0),
        cpu=on_cpu and f"<h2>On the CPU, and not in the timeline</h2>{on_cpu}",
        rows="\n".join(_row(timeline, kernel, colours.get(_family(kernel), _OTHER)) for kernel in slowest),
    )


def _bar(timeline: Timeline, kernel: TimedKernel, colour: str) -> str:
    lines = (f"{kernel.dispatch.name}: {kernel.us:.1f} µs", kernel.operators, kernel.tensor)
    place = f"left:{timeline.share(kernel.start_us):.4%};width:{timeline.share(kernel.us):.4%};height:100%"
    return (
        f'<a href="#k{kernel.number}" style="{place};background:{colour}" title="{"&#10;".join(map(_text, lines))}">'
        f"<span>{_text(kernel.dispatch.name)}</span></a>"
    )


def _row(timeline: Timeline, kernel: TimedKernel, colour: str) -> str:
    dispatch = kernel.dispatch
    numbers = (kernel.number, f"{kernel.us:.1f}", f"{timeline.share(kernel.us):.1%}", *kernel.rates, kernel.shape_text)
    return (
        f'<tr id="k{kernel.number}">'
        + "".join(f'<td class="number">{number}' for number in numbers)
        + f'<td class="kernel"><i style="background:{colour}"></i>{_text(dispatch.name)}'
        + f'<td class="kernel">{_text(kernel.operators)}<td>{_text(kernel.tensor)}'
        + f'<td class="number">{dispatch.groups} &times; {dispatch.threads}</tr>'
    )


def _boxes(blocks: list[Block]) -> list[str]:
    """The arena's buffers lie one above another."""
    ends = [0] * max((block.buffer + 1 for block in blocks), default=0)
    for block in blocks:
        ends[block.buffer] = max(ends[block.buffer], block.offset + block.size)
    bases = [0, *itertools.accumulate(ends)]
    height, steps = max(bases[-1], 1), max((block.last + 1 for block in blocks), default=1)
    boxes = []
    for block, colour in zip(blocks, itertools.cycle(_COLOURS)):
        across = f"left:{block.first / steps:.4%};width:{(block.last - block.first + 1) / steps:.4%}"
        upwards = f"bottom:{(bases[block.buffer] + block.offset) / height:.4%};height:{block.size / height:.4%}"
        title = f"{_text(block.name)}&#10;{size_text(block.size)}, steps {block.first} to {block.last}"
        style = f"{across};{upwards};background:{colour}"
        boxes.append(f'<div style="{style}" title="{title}"><span>{_text(block.name)}</span></div>')
    return boxes
