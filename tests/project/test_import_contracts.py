"""The import contracts of the pyproject.toml files hold, and can be broken."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LINT = "from importlinter.cli import lint_imports_command as main; main()"

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="import-linter needs Python 3.11")


def lint(folder, *first_on_path):
    path = os.pathsep.join(map(str, [*first_on_path, ROOT / "core", *(ROOT / "plugins").iterdir()]))
    command = [sys.executable, "-c", LINT, "--no-cache"]
    return subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)


@pytest.mark.parametrize("folder", [".", "examples/litegpu-wgpu"])
def test_contracts_hold(folder):
    done = lint(ROOT / folder)
    assert done.returncode == 0 and "warning" not in done.stdout.lower(), done.stdout + done.stderr


def test_each_contract_catches_a_breach(tmp_path):
    shutil.copytree(ROOT / "core" / "litegpu", tmp_path / "litegpu", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "litegpu" / "testing" / "breach.py").write_text("import ai_edge_litert, moderngl, litegpu.cli\n")
    (tmp_path / "litegpu_vk").mkdir()
    (tmp_path / "litegpu_vk" / "__init__.py").write_text("import litegpu.api.model, litegpu_gl\n")
    done = lint(ROOT, tmp_path)
    assert done.returncode == 1 and "0 kept" in done.stdout, done.stdout + done.stderr
