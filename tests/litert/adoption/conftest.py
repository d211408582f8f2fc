import os
import sys
from textwrap import dedent

import pytest
from conftest import BACKENDS
from support import child
from support.models import dense

import litegpu
from litegpu.litert.adoption import announcing, importing, installing

# Stands in the way of LiteRT, as if it were not installed.
WITHOUT_LITERT = """
import sys
from importlib.machinery import PathFinder
plain = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "ai_edge_litert" else plain(name, *rest)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with a model in it. What is tested here is the same on every backend."""
    present = [name for name in BACKENDS if any(device.backend == name for device in litegpu.devices())]
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no device")
    monkeypatch.setenv("LITEGPU_BACKEND", present[-1])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(dense())
    return tmp_path


@pytest.fixture
def write(folder):
    def write_file(name, text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))

    return write_file


@pytest.fixture
def run_installed(write):
    """Runs a script after `litegpu.install()`, in a process of its own. It must end well."""

    def run(source, litert=True, before=""):
        write(
            "app.py",
            ("" if litert else WITHOUT_LITERT) + f"{before}\nimport litegpu\nlitegpu.install()\n" + dedent(source),
        )
        done = child.python("app.py")
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def settings(monkeypatch, folder):
    """Sets what `install` would, for the stand-ins' classes in this process, and hooks no import."""
    import ai_edge_litert.interpreter  # noqa: F401

    monkeypatch.setattr(announcing, "_said", set())
    monkeypatch.setattr(
        importing, "_originals", {name: sys.modules.get(name) for name in importing.INTERPRETER_MODULES}
    )

    def choose(only_if_faster=False, quiet=False, litert=True, **fields):
        chosen = installing.Settings(litegpu.Options(**fields), only_if_faster, quiet)
        monkeypatch.setattr(installing, "_installed", [chosen])
        if not litert:
            importing._originals.update(dict.fromkeys(importing.INTERPRETER_MODULES))

    choose()
    return choose
