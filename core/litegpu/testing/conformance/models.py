"""Checks on small models: fusion, precision, and release of resources."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from ...errors import UnsupportedError
from ...graph import Tensor
from .. import resizable
from ..builder import GraphBuilder
from ..compare import assert_close, require
from .operators import check_case, on_host
from .registry import check, needs
from .rig import Rig


def _conv(b: GraphBuilder, x: Tensor, channels: int = 8) -> Tensor:
    weights = b.random(channels, 3, 3, x.shape[-1]) / np.float32(3 * math.sqrt(x.shape[-1]))
    return b.op("CONV_2D", x, weights, b.random(channels), padding="SAME")


def _chain(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(3, 7))
    return [b.op("SUB", b.op("TANH", b.op("MUL", x, b.random(7))), x)]


def _residual(b: GraphBuilder) -> list[Tensor]:
    x = b.input(b.random(1, 5, 6, 8))
    return [b.op("RELU6", b.op("ADD", _conv(b, x), x))]


def _shared_value(b: GraphBuilder) -> list[Tensor]:
    """The values along the way are outputs too, and one has a second reader."""
    made = _conv(b, b.input(b.random(1, 5, 6, 8)))
    gate = b.op("LOGISTIC", made)
    return [made, gate, b.op("MUL", made, gate)]


def _fusion(define: Callable[[GraphBuilder], list[Tensor]], rig: Rig) -> None:
    """Each model has two followers. With few bindings, a convolution may have room for neither."""
    saved = 2 if rig.info.max_storage_buffers >= 8 else 1
    b = GraphBuilder()
    data = b.build(*define(b))
    fused, unfused = (rig.load(data, optimized, cpu_fallback=False) for optimized in (True, False))
    got = fused(*b.samples)
    assert_close(got, on_host(data, b.samples)[0])
    assert_close(got, unfused(*b.samples), 1e-5, name="fused output")
    counts = fused.report.dispatches, unfused.report.dispatches
    require(counts[0] <= counts[1] - saved, f"{counts[0]} dispatches fused, {counts[1]} unfused")


for _define in (_chain, _residual, _shared_value):
    check(f"fusion/{_define.__name__[1:]}")(partial(_fusion, _define))


@check("fusion/binding_limit")
def _binding_limit(rig: Rig) -> None:
    """A sum of more inputs than a kernel can bind."""
    b = GraphBuilder()
    count = min(rig.info.max_storage_buffers, 32) + 1
    total = b.input(b.random(8))
    for _ in range(count):
        total = b.op("ADD", total, b.input(b.random(8)))
    model = rig.load(b.build(total), cpu_fallback=False)
    assert_close(model(*b.samples), [sum(b.samples)], 1e-5)
    require(model.report.dispatches <= count // 2 + 1, f"{count} additions took {model.report.dispatches} dispatches")


@check("dispatch/run_time_sizes")
def _run_time_sizes(rig: Rig) -> None:
    """A kernel reads them from a view of a small buffer of ints, and so one program serves many dispatches."""
    data, b = resizable.segmenter(), GraphBuilder()
    model = rig.load(data, cpu_fallback=False)
    for shape in ((2, 9, 14, 3), (3, 11, 13, 3)):
        image = b.random(*shape)
        assert_close(model(image), on_host(data, [image])[0])


@check("precision/float32")
def _float32(rig: Rig) -> None:
    """Nothing is narrowed unless that is allowed: halves, or TF32, would be off by 1e-4 or more."""
    b = GraphBuilder()
    x, weights = b.random(32, 64), b.random(32, 64)
    data = b.build(b.op("FULLY_CONNECTED", b.input(x), weights, None))
    want = (x.astype(np.float64) @ weights.T).astype(np.float32)
    for fields in ({}, {"precision_loss_allowed": True, "inference_priority": "max_precision"}):
        with rig.load(data, True, cpu_fallback=False, **fields) as model:
            assert_close(model(x), [want], 2e-6)


@check("precision/float16")
def _float16(rig: Rig) -> None:
    needs(rig.info.fp16_storage, "fp16 storage")
    b = GraphBuilder()
    x = b.op("RELU", _conv(b, b.input(b.random(1, 9, 9, 16)), 32))
    data = b.build(_conv(b, x, 16))
    model = rig.load(data, precision_loss_allowed=True, cpu_fallback=False)
    assert_close(model(*b.samples), on_host(data, b.samples)[0], 5e-3)
    full_size = 2 * 16 * 3 * 3 * 32 * 4
    require(model.report.weight_bytes < full_size, "the weights were not stored as halves")


@check("precision/sums_stay_wide")
def _sums(rig: Rig) -> None:
    """Every term is a half, and the sum is beyond their range."""
    b = GraphBuilder()
    x, weights = (b.rng.integers(1, 16, (16, 2048)).astype(np.float32) for _ in range(2))
    data = b.build(b.op("FULLY_CONNECTED", b.input(x), weights, None))
    assert_close(rig.load(data, precision_loss_allowed=True, cpu_fallback=False)(x), [x @ weights.T], 1e-5)


@check("precision/integers")
def _integers(rig: Rig) -> None:
    b = GraphBuilder()
    x, y = rig.random(2, 9, dtype=np.int32) >> 1
    data = b.build(b.op("ADD", b.input(x), b.input(y)))
    assert_close(rig.load(data, precision_loss_allowed=True, cpu_fallback=False)(x, y), [x + y])


@check("precision/bytes_without_integer_units")
def _plain_bytes(rig: Rig) -> None:
    """The operator cases use a device's dot products and matrix units. This takes the way round them."""
    plain = replace(rig.info, integer_dot=False, integer_matrix_shape=None)
    with mock.patch.object(rig.context, "info", plain):
        check_case("quantized_inverted_residual", rig)


def _require_released(rig: Rig, before: set[object], when: str) -> None:
    left = sorted(type(resource).__name__ for resource in rig.context.alive - before)
    require(not left, f"{when}, these are still alive: {', '.join(left)}")


@check("release/close")
def _close(rig: Rig) -> None:
    """Also at a second shape, and with the second recording that `map` makes."""
    b = GraphBuilder()
    x = b.input(b.random(1, 8), signature=(-1, 8))
    data = b.build(b.op("FULLY_CONNECTED", x, b.random(4, 8), b.random(4)))
    before: set[object] = set(rig.context.alive)
    model = rig.load(data, cpu_fallback=False)
    inputs = [rig.random(rows, 8) for rows in (1, 3, 3, 3)]
    for array, got in zip(inputs, model.map(inputs), strict=True):
        assert_close(got, on_host(data, [array])[0])
    require(rig.context.alive - before, "a loaded model holds nothing on the device")
    model.close()
    _require_released(rig, before, "after close()")


@check("release/shared_programs")
def _shared_programs(rig: Rig) -> None:
    """Closing one model leaves another of the same kernels working."""
    b = GraphBuilder()
    data = b.build(*_chain(b))
    before: set[object] = set(rig.context.alive)
    first, second = (rig.load(data, cpu_fallback=False) for _ in range(2))
    first(*b.samples)
    first.close()
    assert_close(second(*b.samples), on_host(data, b.samples)[0])
    second.close()
    _require_released(rig, before, "after closing two models")


@check("release/refused_model")
def _refused(rig: Rig) -> None:
    b = GraphBuilder()
    wide = b.op("CAST", _chain(b)[0], dtype=np.float64)
    before: set[object] = set(rig.context.alive)
    # A plugin with a float64 kernel of its own may take it.
    with suppress(UnsupportedError):
        rig.load(b.build(b.op("ADD", wide, wide)), cpu_fallback=False).close()
    _require_released(rig, before, "after a model was refused")
