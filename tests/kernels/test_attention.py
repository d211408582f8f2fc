"""Attention's kernels in each of their variants, against LiteRT."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from reference import judge
from support.stored_weights import CARD

import litegpu
from litegpu.compiler import Settings, compile_graph
from litegpu.kernels.attention import splitting
from litegpu.kernels.attention.in_lanes import InLanes
from litegpu.kernels.attention.teamed import Teamed
from litegpu.kernels.attention.tiled import Tiled, tiled_shapes
from litegpu.passes import lower
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases.samples import floats
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model


def visible(queries, keys, start, window=None):
    gap = start + np.arange(queries)[:, None] - np.arange(keys)
    return (gap >= 0) & (gap < (window or keys))


def attention(
    queries, keys, depth, width=None, heads=2, group=1, mask=None, masked=-1e9, cap=0, by_columns=False, gain=1
):
    """As exporters write it. `group` heads of queries share one of keys. `masked` is a bool for a SELECT_V2."""
    b, width = GraphBuilder(), width or depth
    q, k = floats(b, 1, heads, group * queries, depth), floats(b, 1, heads, keys, depth)
    v = floats(b, 1, heads, *((width, keys) if by_columns else (keys, width)))
    scores = b.op("MUL", b.op("BATCH_MATMUL", q, k, adj_y=True), gain * depth**-0.5)
    if cap:
        scores = b.op("MUL", b.op("TANH", b.op("DIV", scores, float(cap))), float(cap))
    if mask is not None:
        given = b.input((mask if masked is True else np.where(mask, 0, masked).astype(np.float32))[None, None])
        repeated = b.op("CONCATENATION", *[given] * group, axis=2) if group > 1 else given
        scores = (
            b.op("SELECT_V2", repeated, scores, -1e4, dtype=np.float32)
            if masked is True
            else b.op("ADD", scores, repeated)
        )
    result = b.op("BATCH_MATMUL", b.op("SOFTMAX", scores), v, adj_y=by_columns)
    result = b.op("TRANSPOSE", b.op("RESHAPE", result, [1, heads * group, queries, width]), [0, 2, 1, 3])
    return b.build(b.op("ABS", result)), b.samples


def blind_row(mask):
    mask[1] = False
    return mask


FORMS = {
    "decode": partial(attention, 1, 320, 32, group=3, mask=visible(1, 320, 140), by_columns=True),
    "odd cache": partial(attention, 1, 299, 16, group=2, mask=visible(1, 299, 298), masked=True, by_columns=True),
    "odd sizes": partial(attention, 5, 37, 7, width=10, cap=2),
    "prefill": partial(attention, 24, 320, 32, group=2, mask=visible(24, 320, 200), by_columns=True),
    "odd prefill": partial(attention, 19, 299, 16, mask=visible(19, 299, 280), masked=True, by_columns=True),
    "sliding": partial(attention, 40, 300, 16, mask=visible(40, 300, 150, 20), masked=-np.inf, cap=5),
    "a row that sees nothing": partial(attention, 17, 300, 16, mask=blind_row(visible(17, 300, 9)), masked=True),
    "encoder": partial(attention, 70, 70, 32, width=48),
    "peaks that keep growing": partial(attention, 20, 400, 16, heads=1, gain=12),
    "wide": partial(attention, 16, 40, 16, width=160, heads=1),
    "deep": partial(attention, 33, 96, 72, width=64, heads=1),
}


def check(form, variant, limit=2e-5, **options):
    data, inputs = FORMS[form]()
    with (
        mock.patch.object(splitting, "_variants", variant),
        litegpu.load(data, cpu_fallback=False, cache_dir=False, **options) as model,
    ):
        assert_close(run_poisoned(model, inputs), judge(data, inputs, 1)[0], limit)
        assert model.report.dispatches <= 4


TEAMED = [Teamed(4, 16, 1, 1, 3), Teamed(2, 1, 8, 2, 1), Teamed(16, 4, 1, 2, 1), Teamed(1, 1, 32, 1, 2)]


# Each form meets one variant, and in the sweep all.
PAIRS = [
    pytest.param(form, variant, id=f"{form} {variant[:]}", marks=() if at % len(TEAMED) == place else pytest.mark.sweep)
    for at, form in enumerate(FORMS)
    for place, variant in enumerate(TEAMED)
]


@pytest.mark.in_turn
@pytest.mark.parametrize(("form", "variant"), PAIRS)
def test_teamed(form, variant, backend):
    check(form, lambda *_: [variant], backend=backend)


@pytest.mark.parametrize(("place", "parts"), [(0, 1), (-1, 3)])
@pytest.mark.parametrize("form", [name for name, form in FORMS.items() if form.args[0] >= 16])
def test_on_matrix_units(form, place, parts, matrix_device):
    def variant(problem, info, usual=splitting._variants):
        # NVIDIA's units take a depth in sixteens.
        if problem.depth % info.matrix_shape[2]:
            assert not tiled_shapes(info, problem)
            return usual(problem, info)
        return [Tiled(*tiled_shapes(info, problem)[place], parts)]

    check(form, variant, 5e-3, device=matrix_device, precision_loss_allowed=True)


IN_LANES = [InLanes(1, 1, 2, 1), InLanes(2, 1, 2, 3), InLanes(1, 2, 1, 2)]


@pytest.mark.parametrize(
    ("form", "variant"),
    [
        pytest.param(form, variant, id=f"{form} {variant[:]}", marks=() if at % 3 == place else pytest.mark.sweep)
        for at, form in enumerate(name for name, form in FORMS.items() if form.args[0] >= 16)
        for place, variant in enumerate(IN_LANES)
        if variant.rows == 1 or form != "wide"
    ],
)
def test_in_known_lanes(form, variant, lanes_backend):
    check(form, lambda *_: [variant], 5e-3, backend=lanes_backend, precision_loss_allowed=True)


@pytest.mark.parametrize("masked", [-30000.0, -np.inf, True])
def test_keys_past_the_filled_length_are_never_read(masked, backend):
    data, (q, k, v, mask) = attention(1, 1024, 16, group=2, mask=visible(1, 1024, 99), masked=masked)
    want = judge(data, [q, k, v, mask], 1)[0]
    k[:, :, 512:] = v[:, :, 512:] = np.nan
    with litegpu.load(data, backend=backend) as model:
        assert_close(model(q, k, v, mask), want, 2e-5)


def test_a_row_of_minus_infinity_gives_nan(backend):
    data, inputs = attention(3, 300, 8, mask=blind_row(visible(3, 300, 9)), masked=-np.inf)
    with litegpu.load(data, backend=backend) as model:
        assert np.isnan(model(*inputs)[0]).all(axis=(0, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize("half", [False, True])
def test_memory_grows_linearly_with_the_length(half):
    def arena(length):
        b = GraphBuilder()
        q, k, v = (b.input(np.zeros((1, 8, length, 64), np.float32)) for _ in range(3))
        data = b.build(b.op("BATCH_MATMUL", b.op("SOFTMAX", b.op("BATCH_MATMUL", q, k, adj_y=True)), v))
        plan = compile_graph(lower(read_model(data).subgraphs[0]), CARD, Settings(half=half))
        assert not plan.on_cpu
        return sum(plan.arena)

    assert arena(32768) <= 8 * arena(4096) <= 8 * 5 * 8 * 4096 * 64 * 4


def test_scores_that_must_be_held_keep_their_limit():
    b = GraphBuilder()
    q, k = (b.input(np.zeros((8, 32768, 4), np.float32)) for _ in range(2))
    data = b.build(b.op("SUM", b.op("SOFTMAX", b.op("BATCH_MATMUL", q, k, adj_y=True)), [1]))
    with pytest.raises(litegpu.UnsupportedError, match="above litegpu's limit"):
        compile_graph(lower(read_model(data).subgraphs[0]), CARD, Settings())


def test_heads_that_share_keys_by_broadcasting(backend):
    b = GraphBuilder()
    q, k, v = floats(b, 2, 3, 5, 8), floats(b, 2, 1, 40, 8), floats(b, 1, 3, 40, 12)
    data = b.build(b.op("BATCH_MATMUL", b.op("SOFTMAX", b.op("BATCH_MATMUL", q, k, adj_y=True)), v))
    with litegpu.load(data, backend=backend) as model:
        assert_close(run_poisoned(model, b.samples), judge(data, b.samples, 1)[0], 2e-5)
        assert model.report.dispatches == 1
