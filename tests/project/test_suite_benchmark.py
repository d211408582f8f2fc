"""The benchmark gives each rival its best, and checks what it times."""

from argparse import Namespace

import numpy as np
import pytest
import suite
import tables
from batching import with_batch
from contenders import RIVALS, Loaded, interpreter

from litegpu.testing.builder import GraphBuilder


def test_a_rival_counts_at_its_quickest_settings_for_each_model():
    results = {
        "minilm_128": {"torch+fp16": {"ms": 4.0}, "torch+fp16+compiled": {"ms": 2.0}, "vk+fp16": {"ms": 1.0}},
        "vit_base": {"torch+fp16": {"failed": "no"}, "torch+fp16+compiled": {"ms": 8.0}, "vk+fp16": {"ms": 1.0}},
        "vit_base@16": {"torch+fp16": {"ms": 3.0, "wrong": "far off"}, "vk+fp16": {"ms": 6.0}},
    }
    text = tables.render(results)
    assert "| minilm_128 | 2.000 fp16+compiled | 1.000 (2.00x) |" in text
    assert "| vit_base@16 | 3.000 fp16 wrong | 6.000 (0.50x) |" in text
    assert "| geometric mean over torch (2 models) | 1.00x | 4.00x |" in text


def test_a_rivals_name_stands_for_all_its_settings():
    plan = suite.plan_of(Namespace(full=False, parts=["encoders", "classifiers"], contenders=None, models=None))
    assert {*RIVALS["torch"], *RIVALS["ncnn"], "vk+fp16", "cl+fp16"} == set(plan)
    assert plan["torch+fp16"].count("resnet50") == 1 and "mobilenet_v2" in plan["torch+fp16"]


def test_a_round_hands_over_the_result_of_its_last_timed_call(monkeypatch):
    counts = []
    loaded = Loaded(lambda inputs: counts.append(0) or [np.array([len(counts), inputs[0]])])
    monkeypatch.setattr(suite, "_ready", {"model": (loaded, [[10], [20]])})
    _, outputs = suite.one_round(1e-3, 1e-3)["model"]
    assert np.array(outputs).reshape(2, 2).tolist() == [[len(counts) - 1, 10], [len(counts), 20]]


def test_a_baked_batch_of_one_can_be_widened():
    pytest.importorskip("ai_edge_litert")
    b, items = GraphBuilder(), np.random.default_rng(0).random((3, 1, 4, 8), np.float32)
    x = b.op("CONCATENATION", np.ones((1, 1, 8), np.float32), b.input(items[0]), shape=(1, 5, 8), axis=1)
    mean = b.op("RESHAPE", b.op("MEAN", x, [0, 2], shape=(5,)), [1, 5, 1], shape=(1, 5, 1))
    rows = b.op("RESHAPE", b.op("SUB", x, mean, shape=(1, 5, 8)), [5, 8], shape=(5, 8))
    data = b.build(b.op("SLICE", b.op("ADD", rows, x, shape=(1, 5, 8)), [0, 2, 0], [1, 1, 8], shape=(1, 1, 8)))
    one, three = (interpreter(each)[0] for each in (data, with_batch(data, 3)))
    np.testing.assert_allclose(three([items[:, 0]])[0], np.concatenate([one([item])[0] for item in items]), 1e-6)
