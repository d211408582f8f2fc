"""The benchmark's own workings, on a tiny model. What it measures is not judged."""

import json
import os
import time
from functools import partial

import pytest
from delegated import one_backend
from language_workers import Worker
from support.child import ROOT, python
from support.language import Toy


@one_backend
def test_every_figure_is_printed_and_saved_though_a_bundle_fails(backend, tmp_path):
    good, bad, saved = tmp_path / "good.litertlm", tmp_path / "bad.litertlm", tmp_path / "results.json"
    good.write_bytes(Toy().litertlm())
    bad.write_bytes(good.read_bytes()[:100])
    sizes = ["--prefill", 8, "--depth", 2, "--decode", 4, "--seconds", 0]
    chosen = ["--contenders", backend, "--first-token", backend]
    done = python(ROOT / "benchmarks/language.py", good, bad, *chosen, *sizes, "--json", saved)
    results = json.loads(saved.read_text())
    assert done.returncode == 1 and "ModelError" in results["bad"][backend]["failed"]
    row = results["good"][backend]
    assert f"| {backend} | {row['decode']:,.0f} / {row['prefill']:,.0f} | failed |" in done.stdout
    for state in ("cold", "warm"):
        assert f"| {results['good'][f'{backend}, first token {state}']['seconds']:.2f} s |" in done.stdout


@pytest.mark.parametrize(
    ("job", "timeout", "failure"),
    [(partial(time.sleep, 600), 0.1, "no answer in 0.1 s"), (partial(os._exit, 3), 600, "its process died")],
)
def test_a_contender_that_hangs_or_dies_fails_alone(job, timeout, failure, tmp_path):
    assert Worker(job, tmp_path / "log", timeout).measure()["failed"] == failure
