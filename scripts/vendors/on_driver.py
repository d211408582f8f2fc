"""Runs on a driver under test, and prints its findings as one line of JSON. table.py starts it."""

from __future__ import annotations

import ctypes
import importlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import litegpu
from litegpu.api.inspection import runner_of
from litegpu.runtime.executable import Executable
from litegpu.testing import register_limited
from litegpu.testing.conformance import run_conformance


def compile_models(backend: str, *paths: str) -> dict[str, Any]:
    """Counts the distinct kernels that each model is left with, in each precision."""
    kernels, failures, device = [], [], None
    for path in paths:
        for half in (False, True):
            try:
                with litegpu.load(path, backend=backend, precision_loss_allowed=half, cache_dir=False) as model:
                    device = model.report.device
                    functions = [model.signature(key) for key in model.signatures] or [model]
                    loaded = [runner_of(each).latest for each in functions]
                    jobs = [replay.job for each in loaded if isinstance(each, Executable) for replay in each.replays]
                    kernels += [program.spills for program in {d.program for job in jobs for d in job.dispatches}]
            except litegpu.Error as error:
                failures.append(f"{Path(path).stem} in {'fp16' if half else 'fp32'}: {error}")
    if device is None or device.kind == "software":
        failures.append("the GPU's driver was not found")
    return {"device": device and device.name, "kernels": kernels, "failures": failures}


def conform(backend: str, *select: str) -> dict[str, Any]:
    result = run_conformance(register_limited(backend, "as-gpu", kind="integrated"), select=select or None)
    failures = [f"{check.name}: {check.detail}" for check in result.checks if check.status == "failed"]
    return {"device": result.device.name, "checks": len(result.checks), "failures": failures}


def uses_one_opencl_loader() -> bool:
    """Wine's own loader lists the host's drivers, and that of pyopencl's wheel lists none."""
    api, count = importlib.import_module("litegpu_bundled.cl.api"), ctypes.c_uint()
    api.lib.clGetPlatformIDs(0, None, ctypes.byref(count))
    try:
        return len(api.cl.get_platforms()) == count.value
    except api.cl.Error:
        return not count.value


def run_everywhere(model: str, arrays: str) -> dict[str, Any]:
    """Runs a model on the default device, then on Vulkan and OpenGL by name."""
    given, ran, failures = np.load(arrays), [], []
    for backend in (None, "vk", "gl"):
        try:
            with litegpu.load(model, backend=backend, cpu_fallback=False, cache_dir=False) as loaded:
                error = np.linalg.norm(loaded(given["input"])[0] - given["want"]) / np.linalg.norm(given["want"])
                assert loaded.report.device is not None
                ran.append(loaded.report.device)
            if not error <= 1e-4:
                failures.append(f"on {ran[-1].id} the result is off by {error:.1e}")
        except litegpu.Error as refusal:
            failures.append(f"{backend or 'the default'}: {refusal}")
    if not uses_one_opencl_loader():
        failures.append("the OpenCL plugin's loader is not pyopencl's")
    return {"device": ran and ran[0].name, "ran": sorted({device.backend for device in ran}), "failures": failures}


if __name__ == "__main__":
    warnings.simplefilter("ignore", litegpu.FallbackWarning)
    jobs: dict[str, Any] = {"compile": compile_models, "conform": conform, "windows": run_everywhere}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
