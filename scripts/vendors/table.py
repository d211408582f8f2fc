"""Sets up other makers' drivers on Debian, without their GPUs, and prints how litegpu fares on each."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from targets import DRIVERS, HERE, QUICK, ROOT, TARGETS, Target

sys.path += [str(ROOT / "scripts"), str(ROOT / "benchmarks")]

import demo
from models import SUITE, default_folder, model_bytes

MOST_SPILLED = 0.05
_SAMPLE = ("mp_face_detection_short_range", "mp_hand_landmark_full", "mp_selfie_segmentation", "mobilenet_v2")
_QUICK_CHECKS = ("buffers", "language", "dispatch", "precision", "operators/conv_dilated", "operators/softmax")
_SECONDS = 3600


def set_up(target: Target) -> None:
    steps = "; ".join(f"once {step}" for step in target.needs)
    script = f'set -euo pipefail; source "$0/../setup.sh"; source "$0/drivers.sh"; {steps}'
    subprocess.run(["bash", "-c", script, HERE], check=True, stdout=sys.stderr)


def model_files(names: Sequence[str], data: Path, work: Path) -> list[Path]:
    files = []
    for name in names:
        try:
            (work / f"{name}.tflite").write_bytes(model_bytes(name, data))
            files.append(work / f"{name}.tflite")
        except FileNotFoundError:
            print(f"NOT TESTED: {name}, which is not under {data}", file=sys.stderr)
    return files


def demo_files(work: Path) -> list[Path]:
    """The demo's model, and its portrait with LiteRT's result."""
    demo.FOLDER.mkdir(parents=True, exist_ok=True)
    model, portrait = (demo.fetch(each, DRIVERS / "downloads") for each in (demo.MODEL, demo.PORTRAIT))
    pixels = np.asarray(Image.open(portrait).convert("RGB").resize((256, 256)), np.float32)[None] / 255
    judge = Interpreter(str(model))
    judge.allocate_tensors()
    judge.set_tensor(judge.get_input_details()[0]["index"], pixels)
    judge.invoke()
    np.savez(work / "demo.npz", input=pixels, want=judge.get_tensor(judge.get_output_details()[0]["index"]))
    return [model, work / "demo.npz"]


def ask(target: Target, arguments: Sequence[object]) -> dict[str, Any]:
    others = ",".join({"cl", "gl", "vk"} - {target.backend}) if target.backend else ""
    # Mesa's own cache would hide the compiler, and its report.
    settings = {"LITEGPU_DISABLE": others, "MESA_SHADER_CACHE_DISABLE": "true", **target.environment}
    command = [*target.python, HERE / "on_driver.py", target.job, *arguments]
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in settings.items()},
        cwd=DRIVERS,
        input="",
        capture_output=True,
        text=True,
        timeout=_SECONDS,
    )
    answers = re.findall(r'^\{"device".*', done.stdout, re.MULTILINE)
    if done.returncode or not answers:
        return {"device": None, "failures": [f"it ended with {done.returncode}:\n{done.stderr[-2000:]}"]}
    found = json.loads(answers[-1])
    if target.job == "compile" and target.backend == "gl":
        # OpenGL has no query for spills, but the compiler prints them.
        found["kernels"] = [int(count) > 0 for count in re.findall(r"(\d+):\d+ spills", done.stderr)]
    return found


def examine(target: Target, args: argparse.Namespace, work: Path) -> tuple[dict[str, Any], str]:
    """The findings, and what was done in a few words."""
    if target.job == "windows":
        found = ask(target, demo_files(work))
        return found, f"the demo's model ran on {' and '.join(found.get('ran') or ['nothing'])}"
    if target.job == "conform":
        found = ask(target, [target.backend, *(_QUICK_CHECKS if args.quick else ())])
        return found, f"{found.get('checks', 0)} conformance checks"
    names = _SAMPLE if target.emulated and not args.all_models else SUITE
    files = model_files([*names, *([] if args.language_model else ["toy_llm_kv_cache"])], args.data, work)
    files += [args.language_model.resolve()] if args.language_model else []
    found = ask(target, [target.backend, *files])
    kernels = found.get("kernels", [])
    if not kernels or sum(kernels) > MOST_SPILLED * len(kernels):
        found["failures"].append(
            f"more than {MOST_SPILLED:.0%} of the kernels spill" if kernels else "no kernel was seen"
        )
    return found, f"{len(files)} models in fp32 and fp16: {sum(kernels)} of {len(kernels)} kernels spill"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/vendors/run", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--quick", action="store_true", help=f"{', '.join(QUICK)}, and a sample of the checks")
    parser.add_argument("--all-models", action="store_true", help="the whole suite under emulation too, not a sample")
    parser.add_argument("--language-model", type=Path, metavar="FILE", help="a .tflite file, in place of a toy one")
    parser.add_argument("--data", type=Path, default=default_folder(), help="the folder that holds models/")
    args = parser.parse_args()
    if unknown := set(args.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}; there are {', '.join(TARGETS)}")
    if args.language_model and not args.language_model.is_file():
        parser.error(f"there is no file {args.language_model}")
    names = args.targets or (QUICK if args.quick else TARGETS)
    for name in names:
        set_up(TARGETS[name])

    failures = []
    print("| target | device | result | verdict | seconds |\n| --- | --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory() as work:
        for name in names:
            start = time.monotonic()
            found, result = examine(TARGETS[name], args, Path(work))
            failures += [f"{name}: {failure}" for failure in found["failures"]]
            cells = name, found["device"] or "none", result, "FAILED" if found["failures"] else "passed"
            print(f"| {' | '.join(cells)} | {time.monotonic() - start:.0f} |", flush=True)
    print(*failures, sep="\n", end="\n" * bool(failures))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
