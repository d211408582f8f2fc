"""The benchmark's results as Markdown tables and as a chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from models import GENERAL, SUITE

# By model, then by contender.
Results = dict[str, dict[str, dict[str, Any]]]


def rival_ms(rows: dict[str, dict[str, Any]]) -> float | None:
    """LiteRT GPU at its faster precision, whether or not its result was right."""
    return min((rows[name]["ms"] for name in ("litert", "litert+fp16") if "ms" in rows.get(name, {})), default=None)


def _cell(row: dict[str, Any] | None, rival: float | None) -> str:
    if row is None or "failed" in row:
        return "" if row is None else "failed"
    return f"{row['ms']:.3f}" + (f" ({rival / row['ms']:.1f}x)" if rival else "") + (" wrong" * ("wrong" in row))


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def _table(results: Results, names: Sequence[str]) -> str:
    columns = list(dict.fromkeys(contender for name in names for contender in results[name]))
    lines = [["median ms", *columns]]
    for name in names:
        rival = rival_ms(results[name])
        lines.append([name, *(_cell(results[name].get(c), None if "litert" in c else rival) for c in columns)])
    compared = [(rival, results[name]) for name in names if (rival := rival_ms(results[name]))]
    means = []
    for column in columns:
        ratios = [rival / rows[column]["ms"] for rival, rows in compared if "ms" in rows.get(column, {})]
        means.append(f"{geometric_mean(ratios):.2f}x" if ratios and len(ratios) == len(compared) else "")
    return _markdown([*lines, [f"geometric mean over LiteRT GPU ({len(compared)} models)", *means]])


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
    others = [name for name in results if name not in SUITE + GENERAL]
    groups = [[name for name in group if name in results] for group in (SUITE, GENERAL, others)]
    rows = [(name, contender, row) for name, each in results.items() for contender, row in each.items()]
    notes = [f"devices: {', '.join(sorted({row['device'] for _, _, row in rows if row.get('device')}))}"]
    for name, contender, row in rows:
        if "invoke_ms" in row:
            notes.append(f"{name}, {contender}: invoke {row['invoke_ms']:.3f} ms, model(x) {row['alone_ms']:.3f} ms")
        notes += [
            f"{name}, {contender}: {key}: {row[key]}"[:240] for key in ("wrong", "failed", "cpu_ops") if row.get(key)
        ]
    return "\n\n".join([*(_table(results, group) for group in groups if group), _floors(results), "\n".join(notes)])


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    rivals = {name: rival for name in SUITE if name in results and (rival := rival_ms(results[name]))}
    labels = {"vk": "litegpu Vulkan", "gl": "litegpu OpenGL", "cl": "litegpu OpenCL", "xnnpack": "XNNPACK, 8 threads"}
    figure, axes = pyplot.subplots(figsize=(8, 6), layout="constrained")
    for position, (contender, label) in enumerate(labels.items()):
        ratios = [rival / results[name].get(contender, {}).get("ms", float("inf")) for name, rival in rivals.items()]
        bars = axes.barh([row + 0.21 * (position - 1.5) for row in range(len(rivals))], ratios, 0.2, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=1, label="LiteRT GPU")
    axes.set_yticks(range(len(rivals)), list(rivals))
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as LiteRT's GPU accelerator (fp32, untuned)")
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    pyplot.close(figure)
