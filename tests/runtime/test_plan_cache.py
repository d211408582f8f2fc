"""A warm load compiles nothing, and never gets a stale plan."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from conftest import BACKENDS
from support import models

import litegpu
from litegpu.device import database
from litegpu.device.code_digests import digest_of_object
from litegpu.ops import OPS
from litegpu.runtime import fitting, plan_cache
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.tflite import source

pytestmark = pytest.mark.cached_plans
one_backend = pytest.mark.parametrize("backend", BACKENDS[-1:], indirect=True)


@pytest.fixture
def work(monkeypatch):
    """Counts the files parsed, the graphs compiled and the plans translated."""
    spies = mock.Mock()
    for module, name in ((source, "read_model"), (fitting, "compile_graph"), (plan_cache, "translate")):
        spies.attach_mock(mock.Mock(side_effect=getattr(module, name)), name)
        monkeypatch.setattr(module, name, getattr(spies, name))

    def since_last_time():
        names = [call[0] for call in spies.mock_calls]
        spies.reset_mock()
        return names

    return since_last_time


@one_backend
@pytest.mark.parametrize("name", CASES)
def test_a_plan_from_the_blob_gives_the_same_results(name, backend):
    data, inputs = CASES[name].make()
    results, blob = [], None
    for _ in range(2):
        with litegpu.load(data, backend=backend, serialized_binary_cache=blob) as model:
            results.append([*model(*inputs), *model(*inputs)])
            blob = model.get_serialized_binary_cache()
    assert_close(*results, 0)


def test_a_warm_load_parses_compiles_and_translates_nothing(backend, work, tmp_path):
    data, x = models.with_signatures(first=models.layer, second=models.layer), models.sample()

    def use(**options):
        with litegpu.load(data, backend=backend, **options) as model:
            assert all(models.is_right(model.signature(key)(x), x) for key in model.signatures)
            return model.get_serialized_binary_cache()

    blob = use(cache_dir=tmp_path / "first")
    assert work() == ["read_model", *["compile_graph", "translate"] * 2]
    use(cache_dir=tmp_path / "first")
    again = use(cache_dir=tmp_path / "second", serialized_binary_cache=blob)
    use(cache_dir=tmp_path / "second")
    use(cache_dir=False, serialized_binary_cache=again)
    assert work() == []


@one_backend
def test_another_process_finds_the_plan(backend, tmp_path):
    (tmp_path / "model.tflite").write_bytes(models.dense())
    script = f"""
import sys, litegpu
if sys.argv[1] == "warm":
    runtime = litegpu.runtime
    runtime.fitting.compile_graph = runtime.plan_cache.translate = litegpu.tflite.source.read_model = None
litegpu.load("model.tflite", backend={backend!r}, cache_dir=".")
"""
    for run in ("cold", "warm"):
        subprocess.run([sys.executable, "-W", "ignore", "-c", script, run], cwd=tmp_path, check=True)


@one_backend
@pytest.mark.parametrize("delegated", [False, True])
def test_interpreters_find_their_plans(backend, work, tmp_path, delegated):
    from ai_edge_litert.interpreter import Interpreter

    options, x, compiled = litegpu.Options(backend=backend, cache_dir=tmp_path), models.sample(), []
    for _ in range(2):
        if delegated:
            interpreter = Interpreter(model_content=models.dense(), experimental_delegates=[litegpu.Delegate(options)])
        else:
            interpreter = litegpu.Interpreter(model_content=models.dense(), options=options)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        assert models.is_right([interpreter.get_tensor(interpreter.get_output_details()[0]["index"])], x)
        compiled.append(work().count("compile_graph"))
    assert compiled == [1, 0]


def scaled(factor, matrix):
    b = GraphBuilder()
    return b.build(b.op("MUL", b.op("TANH", b.op("FULLY_CONNECTED", b.input(b.random(1, 1024)), matrix)), factor))


@one_backend
def test_a_file_of_the_same_size_and_time_gets_its_own_plan(backend, tmp_path):
    """The factor stands in the shader's text, and whether halves hold the weights decides their form."""
    path, x = tmp_path / "model.tflite", np.ones((1, 1024), np.float32) / 1024
    exact, sizes = np.ones((1024, 1024), np.float32), set()
    inexact = exact.copy()
    inexact[700, 5] = 100.01
    for factor, matrix in ((2.0, exact), (3.0, exact), (3.0, inexact)):
        path.write_bytes(scaled(factor, matrix))
        os.utime(path, ns=(1, 1))
        sizes.add(path.stat().st_size)
        with litegpu.load(path, backend=backend, cache_dir=tmp_path) as model:
            assert_close(model(x), [np.tanh(x @ matrix.T) * np.float32(factor)], 1e-6)
            assert model.report.weight_bytes == matrix.nbytes // (1 + (matrix is exact))
    assert len(sizes) == 1


@one_backend
def test_options_and_code_are_part_of_the_key(backend, work, tmp_path, monkeypatch):
    def compiles(**fields):
        litegpu.load(models.dense(), backend=backend, cache_dir=tmp_path, **fields).close()
        return "compile_graph" in work()

    assert compiles() and not compiles(cpu_fallback=False)
    assert compiles(precision_loss_allowed=True) and compiles(inference_priority="min_memory_usage")
    monkeypatch.setattr(plan_cache, "CORE_DIGEST", "of a later commit")
    assert compiles()


@one_backend
def test_a_cached_plan_still_heeds_cpu_fallback(backend, tmp_path):
    litegpu.load(models.partitioned(), backend=backend, cache_dir=tmp_path).close()
    with pytest.raises(litegpu.UnsupportedError, match="cpu_fallback is off"):
        litegpu.load(models.partitioned(), backend=backend, cache_dir=tmp_path, cpu_fallback=False)


@one_backend
def test_registered_operators_are_asked_for_their_shapes_at_each_load(backend, tmp_path):
    b = GraphBuilder()
    data = b.build(b.op("NEG", b.op("CUSTOM:Some", b.input(b.random(4)), shape=(4,))))
    for count in (2, 3):
        with mock.patch.dict(OPS):
            litegpu.register_op("Some", lambda x, _, n=count: [x[0][:n]], shapes=lambda *_, n=count: [(n,)])
            with litegpu.load(data, backend=backend, cache_dir=tmp_path) as model:
                assert_close(model(*b.samples), [-b.samples[0][:count]], 0)
    with pytest.raises(litegpu.UnsupportedError, match="Some"):
        litegpu.load(data, backend=backend, cache_dir=tmp_path)


def test_a_dialect_s_digest_covers_its_package_and_its_attributes(tmp_path, monkeypatch):
    (package := tmp_path / "some_plugin").mkdir()
    (package / "__init__.py").write_text("class Dialect: pass")
    monkeypatch.syspath_prepend(tmp_path)
    dialect = __import__("some_plugin").Dialect()
    digests = [digest_of_object(dialect), digest_of_object(dialect)]
    (package / "helper.py").write_text("WORD = 1")
    digests.append(digest_of_object(dialect))
    dialect.es = True
    assert len({*digests, digest_of_object(dialect)}) == 3
    assert digest_of_object(type("Typed", (), {"__module__": "a notebook"})()) is None


@pytest.mark.parametrize("fate", ["replaced", "overwritten", "truncated", "deleted"])
@pytest.mark.parametrize("warm", [False, True])
@one_backend
def test_the_file_may_go_after_loading(backend, tmp_path, fate, warm):
    path, x = tmp_path / "model.tflite", models.sample()
    path.write_bytes(models.with_signatures(first=lambda b, x: b.op("NEG", x), second=models.layer))
    if warm:
        litegpu.load(path, backend=backend, cache_dir=tmp_path).signature("second")
        assert (tmp_path / database.FILE_NAME).exists()
    with litegpu.load(path, backend=backend, cache_dir=tmp_path) as model:
        if fate in ("replaced", "deleted"):
            path.unlink()
        if fate != "deleted":
            path.write_bytes(b"" if fate == "truncated" else bytes(1 << 20))
        assert models.is_right(model.signature("second")(x), x)
