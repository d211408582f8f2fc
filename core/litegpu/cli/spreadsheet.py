"""`litegpu run`'s records as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .records import Record

# A spreadsheet computes a cell that starts with one of these.
_FORMULA_STARTS = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")


def _rows(answer: Record) -> Iterator[Record]:
    for each in answer.get("detections", ()):
        points = each.get("landmarks", each.get("keypoints"))
        row = {name: each[name] for name in ("class", "label", "score")}
        row |= zip(("left", "top", "right", "bottom"), each["box"], strict=True)
        yield row | {f"{'xyz'[axis]}{point}": value for (point, axis), value in np.ndenumerate(points)}
    for each in answer["top"] if "detections" not in answer else ():
        yield {name: each[name] for name in ("class", "label", "score")} | dict(
            zip(("top", "left", "bottom", "right"), each.get("box", ()), strict=False)
        )
    yield from answer.get("mask", ())
    if "embedding" in answer:
        yield {f"value{index}": value for index, value in enumerate(answer["embedding"])}
    if not answer["top"] and not answer.keys() & {"detections", "mask", "embedding"}:
        for each in answer.get("outputs", ()):
            row = {"output": each["name"]} | {
                name: each[name] for name in ("min", "max", "mean", "argmax") if name in each
            }
            yield row | {f"value{index}": value for index, value in enumerate(each.get("values", ()))}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value
    return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)


def as_csv(results: Sequence[Record]) -> str:
    """A file or frame in which nothing was found still has a row."""
    rows = []
    for result in results:
        for answer in result.get("frames", [result]):
            where = {"input": result["input"]} | {name: answer[name] for name in ("frame", "time") if name in answer}
            rows += [
                {name: _cell(value) for name, value in (where | row).items()} for row in list(_rows(answer)) or [{}]
            ]
    names = dict.fromkeys(["input", *(n for n in ("frame", "time") if any(n in row for row in rows))])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(names | {name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
