"""All that the commands print. Every string is plain text: none is read as markup or reaches the terminal raw."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 160
_SECONDS_BETWEEN_LOG_LINES = 5.0


def printable(text: object) -> str:
    """Spells out control characters, line breaks and direction marks."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    return console


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def remark(text: str) -> None:
    """Beside a result, and so kept out of a pipe."""
    _console(stderr=True).print(Text(printable(text), "dim"), soft_wrap=True)


def warn(text: str) -> None:
    _console(stderr=True).print(Text.assemble(("warning: ", "yellow"), printable(text)), soft_wrap=True)


def complain(text: str) -> None:
    """Further lines are indented, so that none can pass for a message of its own."""
    lines = "\n  ".join(map(printable, text.rstrip().split("\n")))
    _console(stderr=True).print(Text.assemble(("error: ", "bold red"), lines), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()) -> None:
    """The columns named in `right` hold numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        grid.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = _console()
    console.print(grid)
    console.print()


def print_json(document: object) -> None:
    print(json_text(document))


def json_text(document: object) -> str:
    return json.dumps(_finite(document), indent=2, default=lambda array: _finite(array.tolist()))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def finish(ok: bool) -> None:
    """Ends with exit code 1 if the answer is no."""
    if not ok:
        raise typer.Exit(1)


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} GiB"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count} {noun}{'' if count == 1 else plural}"


class Steps:
    """Long work: a bar on a terminal, and a line every few seconds in a log."""

    def __init__(self, bar: Progress, total: int | None) -> None:
        self._bar = bar
        self._total = total
        self._task = bar.add_task("", total=total)
        self._begun = 0
        self._logged = time.monotonic()

    def begin(self, what: str) -> None:
        """Starts the next step, which ends the one before."""
        text = printable(what) if self._total is None else f"{self._begun + 1}/{self._total} {printable(what)}"
        self._bar.update(self._task, description=text, completed=self._begun)
        self._begun += 1
        if self._bar.disable and time.monotonic() - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged = time.monotonic()
            self._bar.console.print(Text(text), soft_wrap=True)


@contextmanager
def progress(total: int | None = None) -> Iterator[Steps]:
    """Shows on standard error. Print results after it has ended."""
    console = _console(stderr=True)
    columns = (BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # Drawing takes the interpreter's lock from whatever is being timed, so it is rare.
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not console.is_interactive,
    ) as bar:
        yield Steps(bar, total)
