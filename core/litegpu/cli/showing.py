"""`litegpu run`'s results as tables for the terminal."""

from __future__ import annotations

import itertools
from collections import Counter

from . import terminal
from .records import Record

_MOST_STRETCHES = 30


def _numbers(output: Record) -> list[str]:
    return [
        *(f"{output[key]:.4g}" if key in output else "" for key in ("min", "max", "mean")),
        output.get("argmax", ""),
    ]


def _gist(answer: Record) -> str:
    """What was found, without figures, so that frames can be told alike."""
    if answer.get("detections"):
        counts = Counter(each["label"] for each in answer["detections"])
        return ", ".join(f"{label} x {count}" if count > 1 else label for label, count in sorted(counts.items()))
    if "mask" in answer:
        return ", ".join(sorted(each["label"] for each in answer["mask"] if each["share"] >= 0.005))
    if "embedding" in answer:
        return f"an embedding of {len(answer['embedding'])} values"
    return answer["top"][0]["label"] if answer["top"] else "nothing found"


def _line(result: Record) -> str:
    if "frames" in result:
        counts = Counter(map(_gist, result["frames"])).most_common(3)
        return "; ".join(f"{gist} ({count} of {len(result['frames'])})" for gist, count in counts)
    if "mask" in result:
        return "; ".join(f"{each['label']} {each['share']:.1%}" for each in result["mask"])
    return "; ".join(f"{each['label']} {each['score']:.3f}" for each in result["top"]) or _gist(result)


def show_one(result: Record, answered: bool) -> None:
    """`answered` says that there is more to tell than the outputs' ranges."""
    if "frames" in result and not answered:
        terminal.say(f"The first of {terminal.counted(len(result['frames']), 'call')} gave:")
    if result["outputs"] and not ("frames" in result and answered):
        rows = [
            [at, each["name"], each["dtype"], each["shape"], *_numbers(each)]
            for at, each in enumerate(result["outputs"])
        ]
        figures = ["min", "max", "mean", "argmax"]
        terminal.table(["output", "name", "type", "shape", *figures], rows, right=figures)
    if "frames" in result and answered:
        _show_timeline(result["frames"])
    elif "mask" in result:
        rows = [[each["class"], each["label"], f"{each['share']:.1%}"] for each in result["mask"]]
        terminal.table(["class", "label", "share of the picture"], rows, right=["class", "share of the picture"])
    elif found := result.get("detections", result["top"]):
        headers = ["class", "label", "score"]
        rows = [[each["class"], each["label"], f"{each['score']:.3f}"] for each in found]
        if "box" in found[0]:
            in_pixels = "detections" in result
            headers.append("left, top, right, bottom" if in_pixels else "top, left, bottom, right")
            for row, each in zip(rows, found, strict=True):
                row.append(", ".join(f"{edge:.{0 if in_pixels else 2}f}" for edge in each["box"]))
        terminal.table(headers, rows, right=["class", "score"])
    elif answered:
        terminal.say(f"{_gist(result).capitalize()}.")


def _show_timeline(frames: list[Record]) -> None:
    stretches = [(gist, list(same)) for gist, same in itertools.groupby(frames, _gist)]
    rows = [
        [f"{same[0]['time']:.2f}", f"{same[-1]['time'] + same[-1]['seconds']:.2f}", gist] for gist, same in stretches
    ]
    terminal.table(["from (s)", "to (s)", "found"], rows[:_MOST_STRETCHES], right=["from (s)", "to (s)"])
    if len(rows) > _MOST_STRETCHES:
        terminal.say(f"{len(rows) - _MOST_STRETCHES} more rows follow; --output results.csv saves them all.")


def show_many(results: list[Record], answered: bool) -> None:
    if answered:
        terminal.table(["input", "best classes"], [[result["input"], _line(result)] for result in results])
    else:
        rows = [
            [result["input"] if position == 0 else "", position, *_numbers(each)]
            for result in results
            for position, each in enumerate(result["outputs"])
        ]
        figures = ["output", "min", "max", "mean", "argmax"]
        terminal.table(["input", *figures], rows, right=figures)
