"""The inputs that a verdict rests on. One on which the model computes nothing is refused."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError, ModelError
from ..graph import Shape
from ..passes import DynamicShape, lower, specialize
from ..verify.subject import Subject
from .inputs import Arrays, Reader, find_calls
from .pictures import Scaling


class NothingToJudge(InputError):
    pass


def parse_shapes(texts: Sequence[str] | None) -> list[tuple[str | None, Shape]]:
    shapes = []
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"[\s(\[]*\d{1,9}(\s*[,x\s]\s*\d{1,9})*[,\s)\]]*", sizes, re.ASCII):
            raise InputError(f"--shape takes sizes such as 1,1280 or NAME=1,1280, not {text!r}")
        shapes.append((name or None, tuple(map(int, re.findall(r"\d+", sizes)))))
    return shapes


def sample_calls(
    subject: Subject, paths: Sequence[Path] | None, count: int, scaling: Scaling | None = None
) -> list[Arrays]:
    """As `samples`. The shapes are checked before anything runs, since LiteRT may crash on those that make no sense."""
    reader = Reader(subject, scaling)
    calls = [reader.read(call) for call in find_calls(subject, paths)] if paths else reader.made_up(count)
    for shapes in dict.fromkeys(tuple(array.shape for array in arrays) for arrays in calls):
        _require_work(subject, shapes)
    return calls


def _require_work(subject: Subject, shapes: Sequence[Shape]) -> None:
    """Files often store 1 for an open size, which may be less than one window of the model's."""
    if not subject.sizes_vary:
        return
    try:
        graph = specialize(lower(subject.graph), shapes, {})
    except DynamicShape:
        return
    except ModelError as error:
        raise _nothing(subject, shapes, f"cannot run ({error})") from error
    if any(not tensor.size for tensor in graph.outputs):
        raise _nothing(subject, shapes, "gives an empty output")
    used = {tensor for node in graph.nodes for tensor in node.present_inputs} | set(graph.outputs)
    if not any(tensor.size and tensor in used for tensor in graph.inputs):
        raise _nothing(subject, shapes, "computes nothing from its inputs")


def require_results(subject: Subject, inputs: Arrays, results: Sequence[Sequence[np.ndarray]]) -> None:
    """For outputs whose shapes only a call shows."""
    if not any(array.size for outputs in results for array in outputs):
        raise _nothing(subject, [array.shape for array in inputs], "gives only empty outputs")


def _nothing(subject: Subject, shapes: Sequence[Shape], what: str) -> NothingToJudge:
    pairs = list(zip(subject.inputs, shapes, strict=True))
    shown = [(spec, shape) for spec, shape in pairs if -1 in spec.shape] or pairs
    given = ", ".join(f"{spec.key!r} of shape {list(shape)}" for spec, shape in shown) or "no input"
    example = " ".join(
        f"--shape {spec.key}={','.join('N' if size == -1 else str(size) for size in spec.shape)}"
        for spec, _ in pairs
        if -1 in spec.shape
    )
    which = f" with --signature {subject.signature}" if subject.signature else ""
    return NothingToJudge(
        f"with {given} the model {what}, so there is nothing to judge; "
        f"pass a real input after the model, or give sizes with {example or '--shape'}{which}"
    )
