"""Joins the commands, and turns each failure into one message and an exit code."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ..errors import Error, FallbackWarning, PictureWarning
from ..version import __version__
from . import terminal
from .commands import exec_
from .commands.bench import bench
from .commands.chat import chat
from .commands.check import check
from .commands.conformance import conformance
from .commands.devices import devices
from .commands.profile import profile
from .commands.run import run
from .commands.verify import verify
from .quiet import silence_native_output

_COULD_NOT_RUN = 2
_INTERRUPTED = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for _command in (devices, run, chat, check, verify, bench, profile, conformance):
    # The list of commands would cut a longer first line short.
    app.command(short_help=(_command.__doc__ or "").partition("\n")[0])(_command)
app.command("exec", short_help=exec_.run_program.__doc__, context_settings=exec_.PARSING)(exec_.run_program)


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.say(f"litegpu {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    context: typer.Context,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show what drivers and LiteRT print.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run .tflite models on any GPU, and find out whether that is right and faster.

    Exit codes: 0 done, 1 the answer is no, 2 the command could not run, 130 interrupted.
    """
    owns_process = context.obj
    if owns_process and not verbose and context.invoked_subcommand != "exec":
        silence_native_output()
    seen = set()

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if (verbose or issubclass(category, FallbackWarning | PictureWarning)) and str(message) not in seen:
            seen.add(str(message))
            terminal.warn(str(message))

    warnings.simplefilter("always", FallbackWarning)
    warnings.simplefilter("always", PictureWarning)
    warnings.showwarning = show


def execute(argv: Sequence[str] | None) -> int:
    try:
        with warnings.catch_warnings():
            typer.main.get_command(app).main(argv, prog_name="litegpu", obj=argv is None)
    except SystemExit as end:
        if end.code == _INTERRUPTED:
            raise KeyboardInterrupt from None
        return int(end.code or 0)
    except (Error, OSError) as error:
        terminal.complain(str(error))
        return _COULD_NOT_RUN
    except MemoryError:
        terminal.complain("out of memory; try smaller inputs")
        return _COULD_NOT_RUN
    return 0
