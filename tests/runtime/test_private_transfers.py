"""Inputs and outputs that a card's kernels use where the host has staged them."""

from dataclasses import replace

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.api.inspection import runner_of
from litegpu.testing import GraphBuilder, assert_close


def layer(b, x):
    return b.op("FULLY_CONNECTED", x, b.random(8, 8), None)


def plain(b, x):
    return [b.op("SUM", layer(b, x), [0])]


def joined(b, x):
    return [b.op("CONCATENATION", layer(b, x), layer(b, x), axis=0)]


def read_again(b, x):
    return [y := layer(b, x), b.op("SUM", y, [0])]


def under_two_shapes(b, x):
    return [y := b.op("SUM", layer(b, x), [0]), b.op("RESHAPE", y, [2, 4])]


def large(b, x):
    return [b.op("FULLY_CONNECTED", x, b.random(4000, 8), None)]


def in_a_reused_place(b, x):
    return [large(b, layer(b, layer(b, layer(b, x))))[0]]


def back_in_place(b, x):
    return [layer(b, layer(b, layer(b, layer(b, x))))]


@pytest.fixture
def as_a_card(backend, monkeypatch):
    """Only the plugin takes the device for one, and so the kernels stay those that a CPU compiles quickly."""
    b = GraphBuilder()
    with litegpu.load(b.build(b.op("ABS", b.input(b.random(4)))), backend=backend) as model:
        device = model._engine.context.device
    owner = device._context.physical if backend == "vk" else device
    monkeypatch.setattr(owner, "info", replace(owner.info, kind="discrete"))
    return backend


@pytest.mark.parametrize(
    ("graph", "private"),
    [
        (plain, 2),
        (joined, 2),
        (read_again, 2),
        (under_two_shapes, 1),
        (large, 1),
        (in_a_reused_place, 1),
        (back_in_place, 0),
    ],
)
def test_only_what_no_other_use_shares_is_private(as_a_card, graph, private):
    b = GraphBuilder()
    data = b.build(*graph(b, b.input(b.random(5, 8))))
    items = [b.random(5, 8) for _ in range(3)]
    with litegpu.load(data, backend=as_a_card) as model:
        results = [*model.map(items), model(items[0]), [y.numpy() for y in model.on_device(items[1])]]
        for item, got in zip(np.concatenate([items, items[:2]]), results, strict=True):
            assert_close(got, run_litert(data, [item]))
        assert len(runner_of(model).latest.replays[0].job.private) == private


def test_a_failure_that_a_kernel_finds_counts_for_that_call_alone(as_a_card):
    b = GraphBuilder()
    table = b.random(6, 8)
    data = b.build(b.op("GATHER", table, b.input(np.int32([1, 4])), axis=0))
    with litegpu.load(data, backend=as_a_card) as model:
        for _ in range(2):
            assert_close(model(np.int32([5, 0])), [table[[5, 0]]])
            with pytest.raises(litegpu.InputError):
                model(np.int32([5, 6]))
        assert len(runner_of(model).latest.replays[0].job.private) == 3
