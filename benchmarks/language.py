"""Times language models beside llama.cpp and LiteRT-LM: decode, prefill, and the way from file to first token.

    python benchmarks/language.py BUNDLE... --json results.json
    python benchmarks/language.py BUNDLE --contenders vk llama.cpp --first-token

litegpu runs with precision_loss_allowed. The rivals need `llama-bench`, and the packages `gguf` and `litert-lm-api`.
Contenders load side by side, each in a process of its own, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from language_contenders import Measure, Row, Work, first_token, litegpu_on, litert_lm_on
from language_llama_cpp import TWINS, llama_cpp
from language_workers import Worker

# By bundle, then by contender.
Results = dict[str, dict[str, Row]]
Found = Iterator[tuple[Path, str, Row]]

BACKENDS = ("vk", "cl", "gl")
RIVALS = ("litert-lm", "litert-lm+fp32", "litert-lm+cpu", "llama.cpp")
FIGURES = ("decode", "prefill")
# A card that has been idle runs at a fraction of its clock.
WARM_UP = 1.5


def _job(contender: str, bundle: Path, work: Work, args: argparse.Namespace, scratch: Path) -> Callable[[], Measure]:
    if contender == "llama.cpp":
        return partial(llama_cpp, args.llama_bench, TWINS[bundle.stem], work, scratch)
    if contender in RIVALS:
        return partial(litert_lm_on, contender.partition("+")[2], bundle, work, scratch)
    return partial(litegpu_on, contender, bundle, work)


def speeds(args: argparse.Namespace, scratch: Path) -> Found:
    # To llama.cpp, two forms of one model are the same.
    alike: dict[tuple[str, object], list[Path]] = {}
    for contender in args.contenders:
        for bundle in args.bundles:
            alike.setdefault((contender, TWINS[bundle.stem] if contender == "llama.cpp" else bundle), []).append(bundle)
    jobs = [(contender, bundles) for (contender, _), bundles in alike.items()]
    work = Work(args.prefill, args.depth, args.decode, args.seconds, 0)
    for first in range(0, len(jobs), args.jobs):
        batch, workers = jobs[first : first + args.jobs], list[Worker]()
        with ExitStack() as ending:
            for contender, bundles in batch:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                job = _job(contender, bundles[0], work if workers else replace(work, warm_up=WARM_UP), args, folder)
                workers.append(Worker(job, folder / "log", args.timeout))
                ending.callback(workers[-1].close)
            for worker in workers:
                ending.callback(worker.kill)
            for worker in workers:
                worker.wait_until_ready()
            for (contender, bundles), worker in zip(batch, workers, strict=True):
                row = worker.measure()
                yield from ((bundle, contender, row) for bundle in bundles)


def first_tokens(args: argparse.Namespace, scratch: Path) -> Found:
    for backend in args.first_token:
        cache = Path(tempfile.mkdtemp(dir=scratch))
        for state in ("cold", "warm"):
            worker = Worker(partial(first_token, backend, args.bundles[0], cache), scratch / "log", args.timeout)
            try:
                yield args.bundles[0], f"{backend}, first token {state}", worker.measure()
            finally:
                worker.close()


def _cell(row: Row) -> str:
    if "failed" in row:
        return "failed"
    return f"{row['seconds']:.2f} s" if "seconds" in row else " / ".join(f"{row[key]:,.0f}" for key in FIGURES)


def render(results: Results) -> str:
    lines = [["tokens a second: decode / prefill", *results], ["---"] * (len(results) + 1)]
    contenders = list(dict.fromkeys(contender for rows in results.values() for contender in rows))
    lines += [[each, *(_cell(rows[each]) if each in rows else "" for rows in results.values())] for each in contenders]
    for ours in (each for each in contenders if each in BACKENDS):
        for rival in (each for each in contenders if each in RIVALS):
            pairs = [(rows.get(ours, {}), rows.get(rival, {})) for rows in results.values()]
            ratios = [
                " / ".join(f"{a[key] / b[key]:.2f}" for key in FIGURES if key in a and key in b) for a, b in pairs
            ]
            lines.append([f"{ours}, times {rival}", *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    everyone = [*BACKENDS, "litert-lm", "llama.cpp"]
    parser.add_argument("--contenders", nargs="*", choices=BACKENDS + RIVALS, default=everyone)
    parser.add_argument("--first-token", nargs="*", choices=BACKENDS, default=["vk"], help="of the first bundle")
    parser.add_argument("--prefill", type=int, default=1024, help="the tokens of the prompt that is timed")
    parser.add_argument("--depth", type=int, default=128, help="the tokens that come before decoding")
    parser.add_argument("--decode", type=int, default=128, help="the tokens that are decoded")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each timing is repeated")
    parser.add_argument("--timeout", type=float, default=120, help="for a contender to load, and again to be timed")
    parser.add_argument("--jobs", type=int, default=2 * (os.cpu_count() or 1), help="how many are loaded at once")
    parser.add_argument("--llama-bench", default="llama-bench", help="the program's path")
    parser.add_argument("--json", type=Path, help="written anew after each result")
    args = parser.parse_args()
    if min(args.prefill, args.depth, args.decode, args.jobs) < 1:
        parser.error("the numbers of tokens and of jobs start at 1")
    for bundle in args.bundles:
        if not bundle.is_file():
            parser.error(f"{bundle} is not a file")
        if "llama.cpp" in args.contenders and bundle.stem not in TWINS:
            parser.error(f"llama.cpp needs the shapes of {bundle.stem}: add them to TWINS, or name other --contenders")
    return args


def main() -> int:
    args, begun = _arguments(), time.monotonic()
    results: Results = {bundle.stem: {} for bundle in args.bundles}
    with tempfile.TemporaryDirectory() as scratch:
        for part in (speeds, first_tokens):
            for bundle, contender, row in part(args, Path(scratch)):
                results[bundle.stem][contender] = row
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1))
                notes = [f"{key}: {row[key]}" for key in ("device", "dispatches", "cpu_ops", "failed") if row.get(key)]
                said = "; ".join([_cell(row), *notes])
                print(f"{time.monotonic() - begun:.0f} s: {bundle.stem}, {contender}: {said}"[:400], flush=True)
    print(f"\n{render(results)}")
    return int(any("failed" in row for rows in results.values() for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
