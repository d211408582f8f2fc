"""The benchmark's results as Markdown tables and as a chart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from contenders import rival_of
from models import CLASSIFIERS, ENCODERS, GENERAL, SUITE

Row = dict[str, Any]
# By model, then by contender.
Results = dict[str, dict[str, Row]]

# Each table's models, and the rival that its ratios are against. A mean is of the models at batch 1.
_TABLES = [(SUITE, "litert"), (GENERAL, "litert"), (ENCODERS, "torch"), (CLASSIFIERS, "ncnn")]


def at_their_best(rows: dict[str, Row]) -> dict[str, Row]:
    """One row for each rival: that of its quickest settings, whether or not their result was right."""
    best: dict[str, Row] = {}
    for contender, row in rows.items():
        name = rival_of(contender) or contender
        if name not in best or _ms(row) < _ms(best[name]):
            best[name] = {**row, "settings": contender.removeprefix(name).removeprefix("+")}
    return best


def _ms(row: Row | None) -> float:
    return row.get("ms", math.inf) if row else math.inf


def _cell(row: Row | None, rival: float) -> str:
    if row is None or "ms" not in row:
        return "" if row is None else "failed"
    ratio = f"({rival / row['ms']:.2f}x)" if row["ms"] != rival < math.inf else ""
    return " ".join(filter(None, [f"{row['ms']:.3f}", ratio, row["settings"], "wrong" * ("wrong" in row)]))


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def _table(results: Results, names: Sequence[str], rival: str) -> str:
    best = {name: at_their_best(results[name]) for name in names}
    columns = list(dict.fromkeys(contender for rows in best.values() for contender in rows))
    lines = [[name, *(_cell(rows.get(c), _ms(rows.get(rival))) for c in columns)] for name, rows in best.items()]
    compared = [rows for name, rows in best.items() if "@" not in name and _ms(rows.get(rival)) < math.inf]
    means = []
    for column in columns:
        ratios = [rows[rival]["ms"] / _ms(rows.get(column)) for rows in compared]
        means.append(f"{geometric_mean(ratios):.2f}x" if ratios and all(ratios) else "")
    return _markdown([["ms", *columns], *lines, [f"geometric mean over {rival} ({len(compared)} models)", *means]])


def _floors(results: Results) -> str:
    lines = [["model", "contender", "dispatches", "ms", "floor ms", "times the floor"]]
    for name, rows in results.items():
        contender = next((contender for contender, row in rows.items() if "floor_ms" in row), None)
        if contender is not None:
            ms, floor = rows[contender]["ms"], rows[contender]["floor_ms"]
            figures = [str(rows[contender]["dispatches"]), f"{ms:.3f}", f"{floor:.3f}", f"{ms / floor:.1f}"]
            lines.append([name, contender, *figures])
    return _markdown(lines)


def render(results: Results) -> str:
    groups = [([n for n in names if rival in at_their_best(results.get(n, {}))], rival) for names, rival in _TABLES]
    groups.append(([name for name in results if not any(name in names for names, _ in groups)], "a rival"))
    tables = [_table(results, names, rival) for names, rival in groups if names]
    rows = [(name, contender, row) for name, each in results.items() for contender, row in each.items()]
    notes = [f"devices: {', '.join(sorted({row['device'] for _, _, row in rows if row.get('device')}))}"]
    for name, contender, row in rows:
        if "invoke_ms" in row:
            notes.append(f"{name}, {contender}: invoke {row['invoke_ms']:.3f} ms, model(x) {row['alone_ms']:.3f} ms")
        notes += [
            f"{name}, {contender}: {key}: {row[key]}"[:240] for key in ("wrong", "failed", "cpu_ops") if row.get(key)
        ]
    return "\n\n".join([*tables, _floors(results), "\n".join(notes)])


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    best = {name: at_their_best(results.get(name, {})) for name in SUITE}
    rivals = {name: rival for name, rows in best.items() if (rival := _ms(rows.get("litert"))) < math.inf}
    labels = {"vk": "litegpu Vulkan", "gl": "litegpu OpenGL", "cl": "litegpu OpenCL", "xnnpack": "XNNPACK"}
    figure, axes = pyplot.subplots(figsize=(8, 6), layout="constrained")
    for position, (contender, label) in enumerate(labels.items()):
        ratios = [rival / _ms(best[name].get(contender)) for name, rival in rivals.items()]
        bars = axes.barh([row + 0.21 * (position - 1.5) for row in range(len(rivals))], ratios, 0.2, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=1, label="LiteRT GPU")
    axes.set_yticks(range(len(rivals)), list(rivals))
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as LiteRT's GPU accelerator (fp32, untuned)")
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    pyplot.close(figure)
