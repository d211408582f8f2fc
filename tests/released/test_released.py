"""What was written against a release, or stored by one, still works. freeze.py makes the archives."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import BACKENDS
from released.surface import surface

import litegpu

X, WANT = np.float32([[1, 0, -1]]), [[-1.5, -2.5]]


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(request.param).extractall(folder)
    return folder


def python(release, *arguments, first_on_path=""):
    path = os.pathsep.join(filter(None, [str(first_on_path), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, "-W", "ignore", *arguments], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_name_parameter_and_flag_is_still_there(release):
    old, new = json.loads((release / "surface.json").read_text()), surface()
    duties = [{name for name in each if name.startswith("must implement")} for each in (old, new)]
    classes = {name.rpartition(".")[2] for name in old}
    assert {duty for duty in duties[1] - duties[0] if duty.split()[2].partition(".")[0] in classes} == set()
    assert old.keys() - duties[0] - new.keys() == set()
    for name in old.keys() - duties[0]:
        before, now = ({own: (kind, required) for own, kind, required in each[name]} for each in (old, new))
        positional = [[own for own, (kind, _) in each.items() if "POSITIONAL" in kind] for each in (before, now)]
        assert positional[1][: len(positional[0])] == positional[0], name
        assert all(now.get(own, (None,))[0] == kind for own, (kind, _) in before.items()), name
        assert all(before.get(own, (None, "VAR" in kind))[1] for own, (kind, required) in now.items() if required), name


def test_a_pickled_model_opens(release):
    with pickle.loads((release / "model.pickle").read_bytes()) as model:
        assert model(X)[0].tolist() == WANT and model.options.precision_loss_allowed
        assert b"litegpu.runtime.model" in pickle.dumps(model)


def test_a_cache_folder_is_accepted_and_rebuilt(release, backend):
    for _ in range(2):
        with litegpu.load(release / "model.tflite", backend=backend, cache_dir=release / "cache") as model:
            assert model(X)[0].tolist() == WANT


def test_the_examples_pass_their_tests(release):
    assert " passed" in python(release, "-m", "pytest", "-q", "--import-mode=importlib", "tests/cli")


@pytest.mark.parametrize("backend", ["gl"] if "gl" in BACKENDS else [], indirect=True)
def test_the_gl_example_draws(release, backend):
    pytest.importorskip("moderngl")
    python(release, "examples/gl_frame.py", "frame.png")
    assert (release / "frame.png").stat().st_size


CONFORMS = """
import importlib, os, sys
from litegpu.plugin import register_backend
from litegpu.testing import register_limited
from litegpu.testing.conformance import run_conformance
plugin = importlib.import_module(sys.argv[1] + ".plugin")
assert plugin.__file__.startswith(os.getcwd())
name = register_limited(register_backend(plugin), "card", kind="discrete")
result = run_conformance(name, select=["buffers", "selectors", "operators/fully_connected*", "fusion", "release"])
assert result.ok and result.checks, [check for check in result.checks if check.status == "failed"]
"""


def test_the_plugins_conform(release, backend):
    python(release, "-c", CONFORMS, f"litegpu_{backend}", first_on_path=release / "plugins" / backend)


def test_the_wgpu_plugin_conforms(release):
    pytest.importorskip("wgpu")
    python(release, "-c", CONFORMS, "litegpu_wgpu", first_on_path=release / "examples" / "litegpu-wgpu")
