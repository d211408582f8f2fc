"""Damaged files, through the reader, the planner and the device."""

import pytest
from support.child import ROOT, python


@pytest.mark.parametrize("backend", ["vk"], indirect=True)
@pytest.mark.parametrize("files", [300, pytest.param(20_000, marks=pytest.mark.sweep)])
def test_mutated_files_give_a_result_or_an_error(backend, files):
    done = python(ROOT / "benchmarks/fuzz.py", "--backend", backend, "--files", files, timeout=3600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(outcome in done.stdout for outcome in (f"{files} files: 0 faults", "ModelError", "planned", "ran"))
