import numpy as np
import pytest
from support.language import PLAIN, VOCABULARY, Toy

import litegpu

pytestmark = pytest.mark.cached_plans

PROMPT, DRAWS = [5, 6, 7], 400


def chances(temperature, top_k=None, top_p=None):
    """Top-k first, and top-p of what that leaves."""
    logits = PLAIN.logits(PROMPT)
    order = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    weights *= np.cumsum(weights) - weights < (top_p or 2) * weights.sum()
    return np.bincount(order, weights / weights.sum(), VOCABULARY)


def assert_drawn_fairly(model, **settings):
    drawn = [next(model.generate_ids(PROMPT, seed=seed, stop_ids=(), **settings)) for seed in range(DRAWS)]
    want = chances(**settings)
    assert want[drawn].all()
    # Kolmogorov's distance, best token first. A fair sampler stays below this 999 times in 1,000.
    gaps = np.cumsum((np.bincount(drawn, minlength=VOCABULARY) / DRAWS - want)[np.argsort(-want)])
    assert np.abs(gaps).max() < 1.95 / DRAWS**0.5
    assert set(np.flatnonzero(want > 0.03)) <= set(drawn)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.4},
        {"temperature": 3, "top_k": 1000},
        {"temperature": 2, "top_k": 6},
        {"temperature": 1, "top_p": 0.3},
        {"temperature": 1, "top_p": 1e-9},
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(load, settings):
    assert_drawn_fairly(load(PLAIN.litertlm()), **settings)


def test_top_p_is_of_what_top_k_leaves(load, backend):
    assert_drawn_fairly(load(PLAIN.litertlm(), backend=backend), temperature=2, top_k=6, top_p=0.6)


def test_a_seed_repeats_an_answer(load):
    model = load(PLAIN.litertlm())
    answers = [tuple(model.generate_ids(PROMPT, 12, 1.0, (), seed=seed)) for seed in (1, 2, None, None, 1)]
    assert answers[0] == answers[-1] and len(set(answers)) == 4


@pytest.mark.parametrize("settings", [{"temperature": 1e-12}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 0}])
def test_the_limits_are_greedy(load, settings):
    got = load(PLAIN.litertlm()).generate_ids(PROMPT, 6, stop_ids=(), **{"temperature": 5} | settings)
    assert list(got) == PLAIN.greedy(PROMPT, 6)


@pytest.mark.parametrize("temperature", [0, 1e-3])
def test_a_suppressed_token_never_comes(load, temperature):
    best, second = np.argsort(-PLAIN.logits(PROMPT))[:2]
    model = load(PLAIN.litertlm(suppress_tokens={"ids": [best]}))
    assert next(model.generate_ids(PROMPT, temperature=temperature, stop_ids=())) == second


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_overflow_are_an_error(load, temperature):
    toy = Toy()
    toy.weights[3][:] = np.nan
    with pytest.raises(litegpu.ModelError, match="not finite"):
        next(load(toy.litertlm()).generate_ids(PROMPT, temperature=temperature))


def test_bad_settings_are_refused_at_once(load):
    model = load(PLAIN.litertlm())
    bad = {"temperature": [-1, np.nan, np.inf, "1"], "top_k": [-1, 1.5], "top_p": [1.1, np.nan], "seed": [-1, "a"]}
    for name, values in (bad | {"max_tokens": [-1, 2.5], "stop_ids": [2, [VOCABULARY]]}).items():
        for value in values:
            with pytest.raises(litegpu.InputError, match=name):
                model.generate_ids(PROMPT, **{name: value})
