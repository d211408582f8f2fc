"""The operators that `litegpu.vision` puts around a model, against their NumPy forms. No file can hold them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...graph import Tensor
from ...ops.frames import FrameLayout
from ...options import Options
from ...runtime.steps import run_graph
from ...vision.program import Program
from ...vision.task_graph import Builder
from ..compare import assert_close, require
from .registry import Absent, check
from .rig import Rig

_WIDTH, _HEIGHT = 22, 14
_REGIONS = np.array([[11, 7, 22, 14, 1, 0], [6.3, 9.1, 17.7, 9.2, 0.6, 0.8], [0, 0, 0, 0, 0, 0]], np.float32)
# A pixel that lies at a tie, or an edge, may round either way.
_MOST_PIXELS_OFF = 0.01


class _Trial(Builder):
    def __init__(self, rig: Rig, layout: FrameLayout, regions: np.ndarray) -> None:
        super().__init__(len(regions))
        self.rng = np.random.default_rng(0)
        self.pixels = layout.width * layout.height
        frame = self.rng.integers(0, 256, self.pixels * 3 // 2 if layout.nv12 else self.pixels * layout.step, np.uint8)
        self._rig, self._values = rig, [frame, np.array(layout, np.int32), regions]

    def given(self, value: Any, dtype: Any = np.float32) -> Tensor:
        self._values.append(np.asarray(value, dtype))
        return self.input("given", self._values[-1].shape, dtype)

    def run(self, *outputs: Tensor) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        """The device's results, NumPy's, and why anything was left to the CPU."""
        graph = self.graph(*outputs)
        program = Program(Options(device=self._rig.context.entry.id, cache_dir=False), [graph])
        try:
            got = program.run(graph, self._values)
            reasons = "; ".join(f"{op.op} runs on the CPU: {op.reason}" for op in program.report.cpu_ops)
        finally:
            program.close()
        return got, run_graph(graph, self._values, {}), reasons


Define = Callable[[_Trial], list[Tensor]]


def _compare(define: Define, layout: FrameLayout, regions: np.ndarray, exact: bool, rig: Rig) -> None:
    trial = _Trial(rig, layout, regions)
    results, expected, reasons = trial.run(*define(trial))
    for got, want in zip(results, expected, strict=True):
        if exact:
            assert_close(got, want, atol=1e-5)
            continue
        if want.dtype == np.int32:
            got, want = (words.view(np.uint8)[: trial.pixels] for words in (got, want))
        require((got.shape, got.dtype) == (want.shape, want.dtype), "the result has the wrong shape or type")
        off = np.mean(~np.isclose(got, want, 1e-4, 1e-4))
        require(off <= _MOST_PIXELS_OFF, f"{off:.1%} of the values differ")
    if reasons:
        raise Absent(reasons)


def _add(name: str, define: Define, layout: FrameLayout | None = None, regions: int = 3, exact: bool = True) -> None:
    chosen = _REGIONS if regions > 1 else _REGIONS[1:2]
    check(f"operators/{name}")(partial(_compare, define, layout or FrameLayout(_WIDTH, _HEIGHT), chosen, exact))


def _samples(t: _Trial) -> list[Tensor]:
    sample = partial(t.op, "SAMPLE_FRAME", t.frame, t.layout, t.regions, size=(9, 13))
    return [
        sample(gain=(0.5, 2, 1), bias=(-3, 0, 7), planar=False, border=None),
        sample(gain=(1, 1, 2, 0), bias=(-128, -128, -128, 5), planar=True, border=114, dtype=np.int8),
        sample(gain=(1,), bias=(0,), planar=False, border=0, dtype=np.uint8),
    ]


_add("frame_rgb", _samples, exact=False)
_add("frame_bgra", _samples, FrameLayout(_WIDTH - 1, _HEIGHT, 4, 2, 1, 0), exact=False)
_add("frame_grey", _samples, FrameLayout(_WIDTH - 1, _HEIGHT - 1, 1, 0, 0, 0), exact=False)
_add("frame_nv12", _samples, FrameLayout(_WIDTH, _HEIGHT, 1, nv12=1), exact=False)


def _masks(t: _Trial) -> list[Tensor]:
    one, several = t.given(t.rng.random((5, 7, 1))), t.given(t.rng.random((5, 7, 6)))
    sources = {"best": several, "above": one, "soft": one, "nearest": t.given(t.rng.integers(0, 256, (5, 7, 1)))}
    mask = partial(t.op, "FRAME_MASK", dtype=np.int32, threshold=0.4)
    return [mask(scores, t.frame, t.layout, t.regions, rule=rule) for rule, scores in sources.items()]


_add("frame_masks", _masks, FrameLayout(_WIDTH - 1, _HEIGHT + 5), regions=1, exact=False)


def _boxes(count: int, t: _Trial, **attrs: Any) -> list[Tensor]:
    anchors = np.concatenate([t.rng.random((count, 2)), t.rng.uniform(0.2, 0.4, (count, 2))], axis=1)
    encodings = t.given(t.rng.uniform(2, 6, (count, 8)))
    boxes = t.op("DECODE_BOXES", encodings, anchors, scales=(10, 8, 5, 4), exponential=attrs["by_class"])
    # Sixteenths, so that scores tie as quantised ones do.
    scores, classes = t.given(t.rng.integers(0, 16, count) / 16), t.given(t.rng.integers(0, 3, count), np.int32)
    return t.ops("SUPPRESS_BOXES", [boxes, scores, classes], [np.float32] * 4, overlap=0.3, **attrs)


_add("boxes_plain", partial(_boxes, 1300, most=10, threshold=0.5, weighted=False, by_class=False))
_add("boxes_by_class", partial(_boxes, 50, most=40, threshold=0.5, weighted=False, by_class=True))
_add("boxes_weighted", partial(_boxes, 700, most=60, threshold=0.8, weighted=True, by_class=False))
_add("boxes_none", partial(_boxes, 9, most=3, threshold=2, weighted=True, by_class=False))


def _points(t: _Trial) -> list[Tensor]:
    points, heat = t.given(t.rng.uniform(-10, 70, (3, 45, 3))), t.given(t.rng.normal(-4, 2, (3, 8, 12, 45)))
    refined = t.op("REFINE_POINTS", points, heat, units=(60, 40))
    placed = t.op("PROJECT_POINTS", refined, t.regions, units=(60, 40, 24))
    around = partial(t.op, "REGIONS_AROUND", placed, start=2, ends=(4, 40), members=38, scale=1.5, shift=-0.25)
    return [
        placed,
        *(around(extent=each, angle=math.pi / 3, square=each == "turned") for each in ("upright", "turned", "circle")),
    ]


_add("regions_of_points", _points)


def _merged(t: _Trial) -> list[Tensor]:
    def regions(*centres: float | None) -> Tensor:
        return t.given([[0] * 6 if x is None else [x, 5, 10, 10, 1, 0] for x in centres])

    tracked, found = regions(0, 1, 50, None, None), regions(51, 100, 101, 200, None)
    return [
        t.op("MERGE_REGIONS", tracked, found, t.given([overlap]), newest_wins=newest)
        for newest in (True, False)
        for overlap in (0.5, 2)
    ]


_add("regions_merged", _merged)
