"""Logits and greedy tokens against NumPy, for every way to reach a context."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support.language import PLAIN, VOCABULARY, Toy

import litegpu
from litegpu.device.arrays import contents_of
from litegpu.llm.decoder import cover
from litegpu.llm.language_model import decoder_of
from litegpu.llm.running import Programs
from litegpu.runtime import fitting

pytestmark = pytest.mark.cached_plans

IDS = np.random.default_rng(0).integers(0, VOCABULARY, PLAIN.capacity).tolist()
RING = Toy(prefills=(4,), ring=True)
FORMS = {
    "bool mask and param_tensor": Toy(prefills=(4,), mask="bool"),
    "no mask": Toy(prefills=(4,), mask=""),
    "embedder": Toy(prefills=(4,), embedder="every"),
    "embedder of one token": Toy(prefills=(4,), embedder="single"),
    "no prefill": Toy(prefills=()),
    "ring": RING,
    "several caches": Toy(prefills=(4,), shorter=(9, 20)),
}


def assert_right(model, toy, ids, limit=1e-4):
    got, want = model.logits(ids), toy.logits(ids)
    assert (got.dtype, got.shape) == (np.float32, (VOCABULARY,))
    assert np.linalg.norm(got - want) < limit * np.linalg.norm(want), len(ids)


@pytest.mark.in_turn
@pytest.mark.parametrize("half", [False, True])
def test_every_length_up_to_the_cache(load, backend, half):
    model = load(PLAIN.litertlm(), backend=backend, precision_loss_allowed=half)
    assert (model.context_length, model.vocabulary_size) == (PLAIN.capacity, VOCABULARY)
    for length in range(1, PLAIN.capacity + 1):
        model.reset()
        assert_right(model, PLAIN, IDS[:length], 2e-2 if half else 1e-4)


@pytest.mark.parametrize("toy", [PLAIN, *FORMS.values()], ids=["plain", *FORMS])
def test_contexts_that_grow_shrink_and_fork(load, toy):
    model, rng, ids = load(toy.litertlm()), np.random.default_rng(1), []
    for _ in range(30):
        kept = rng.choice([len(ids), rng.integers(len(ids) + 1)])
        ids = (ids[:kept] + rng.integers(0, VOCABULARY, rng.integers(20)).tolist())[: toy.capacity] or [7]
        assert_right(model, toy, ids)
    assert list(model.generate_ids(IDS[:11], 20, stop_ids=())) == toy.greedy(IDS[:11], 20)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("toy", [PLAIN, FORMS["embedder"], RING], ids=["plain", "embedder", "ring"])
def test_a_token_moves_a_few_bytes(load, toy, half):
    model = load(toy.litertlm(), precision_loss_allowed=half)
    for settings in ({}, {"temperature": 1, "top_k": 6}):
        for _ in model.generate_ids(IDS[:9], 4, stop_ids=(), **settings):
            assert model.report.bytes_up < 256 and 0 < model.report.bytes_down < 64
        assert 0 < model.report.bytes_up < 64 and model.report.notes == []


@pytest.mark.parametrize("half", [False, True])
def test_the_cache_is_stored_as_halves_if_that_is_allowed(load, half):
    model = load(PLAIN.litertlm(), precision_loss_allowed=half)
    model.logits(IDS[:20])
    assert {contents_of(each).wire.itemsize for each in decoder_of(model)._cache.values()} == {2 if half else 4}


def test_the_cache_is_found_by_name_without_executor_metadata(load):
    assert_right(load(PLAIN.litertlm(without=["executor"])), PLAIN, IDS[:20])


@pytest.mark.parametrize(
    ("count", "padded", "steps"),
    [
        (0, True, []),
        (2, True, [1, 1]),
        (5, True, [128]),
        (130, True, [128, 1, 1]),
        (1000, True, [1024]),
        (1100, True, [1024, 128]),
        (133, False, [128, 1, 1, 1, 1, 1]),
    ],
)
def test_steps_for_a_prompt(count, padded, steps):
    assert cover(count, [1024, 128, 1], padded) == steps


@pytest.mark.parametrize(("toy", "after_fork"), [(PLAIN, 12), (RING, 0)])
def test_a_cached_start_is_reused_until_reset(load, toy, after_fork):
    model = load(toy.litertlm())

    def cached(ids):
        next(model.generate_ids(ids, 1, stop_ids=()))
        return model.usage.cached_tokens

    assert [cached(IDS[:20]), cached(IDS[:20]), cached(IDS[:30]), cached([*IDS[:12], 1, 2])] == [0, 20, 20, after_fork]
    model.reset()
    assert cached(IDS[:20]) == 0


@pytest.mark.parametrize("toy", [PLAIN, RING])
@pytest.mark.parametrize("calls", range(1, 9))
def test_an_interrupt_after_any_call_spoils_nothing(load, toy, calls):
    model, real, left = load(toy.litertlm()), Programs.call, iter(range(calls - 1, -1, -1))
    model.logits(IDS[:9])

    def call(*arguments):
        results = real(*arguments)
        if not next(left):
            raise KeyboardInterrupt
        return results

    with mock.patch.object(Programs, "call", call), pytest.raises(KeyboardInterrupt):
        list(model.generate_ids([*IDS[:9], *IDS[:20]], stop_ids=()))
    assert_right(model, toy, IDS[:14])


def test_generators_and_threads_may_take_turns(load):
    model, prompts = load(PLAIN.litertlm()), [IDS[:5], IDS[5:17]]
    want = [PLAIN.greedy(ids, 8) for ids in prompts]
    pairs = zip(*(model.generate_ids(ids, 8, stop_ids=()) for ids in prompts), strict=True)
    assert np.transpose(list(pairs)).tolist() == want
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda ids: list(model.generate_ids(ids, 8, stop_ids=())), prompts)) == want


def test_a_full_cache_is_an_error_after_the_last_token_that_fits(load):
    model, got = load(PLAIN.litertlm()), []
    with pytest.raises(litegpu.InputError, match="cache is full: it holds 43 tokens"):
        got.extend(model.generate_ids(IDS[:40], stop_ids=()))
    assert got == PLAIN.greedy(IDS[:40], 4) == list(model.generate_ids(IDS[:40], 4, stop_ids=()))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "empty"),
        ([1, VOCABULARY], "id 320, at 1 in the prompt, is outside the vocabulary"),
        ([-1], "outside the vocabulary"),
        ([1.5], "whole numbers"),
        ([[1, 2]], "flat"),
        ("text", "token ids, not str"),
        ([1] * 44, "too long: it has 44 tokens.*holds 43"),
    ],
)
def test_bad_ids_are_refused_at_once_and_cost_no_cache(load, ids, message):
    model = load(PLAIN.litertlm())
    model.logits(np.array(IDS[:9]))
    for call in (model.logits, model.generate_ids):
        with pytest.raises(litegpu.InputError, match=message):
            call(ids)
    next(model.generate_ids(IDS[:10], stop_ids=()))
    assert model.usage.cached_tokens == 9


def test_a_closed_model_says_so_and_keeps_its_report(load):
    with load(PLAIN.litertlm()) as model:
        tokens = model.generate_ids(IDS[:3], stop_ids=())
        next(tokens)
    for use in (lambda: next(tokens), lambda: model.logits(IDS[:3]), model.reset):
        with pytest.raises(litegpu.Error, match="closed"):
            use()
    assert model.report.dispatches > 0


def test_without_a_gpu(monkeypatch):
    monkeypatch.setenv("LITEGPU_DISABLE", "cl,gl,vk")
    with mock.patch("litegpu.runtime.engine.candidates", return_value=([], [])):
        model = litegpu.llm.load(PLAIN.litertlm())
        assert list(model.generate_ids(IDS[:9], 5, stop_ids=())) == PLAIN.greedy(IDS[:9], 5)
    assert model.report.device is None


def test_a_cold_load_plans_each_signature_once(load):
    with mock.patch.object(fitting, "compile_graph", wraps=fitting.compile_graph) as compile_graph:
        model = load(PLAIN.litertlm(), cache_dir=False)
    graphs = [call.args[0] for call in compile_graph.call_args_list]
    assert len(graphs) == len(set(graphs)) == 2
    assert len(list(model.generate_ids(IDS[:20], 3, stop_ids=()))) == 3
