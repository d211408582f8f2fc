"""`litegpu exec`"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ...errors import InputError
from ...litert.adoption.installing import Settings, environment_for
from ...options import Options

# All from the program's name on is the program's.
PARSING = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def run_program(
    context: typer.Context,
    program: Annotated[
        list[str],
        Argument(
            metavar="PROGRAM [ARGS]...", help="A script, `-m MODULE` or an installed command.", show_default=False
        ),
    ],
    only_if_faster: Annotated[
        bool, Option("--only-if-faster", help="Time each model once beside LiteRT, and use the faster.")
    ] = False,
    quiet: Annotated[bool, Option("--quiet", help="Do not say where each model runs.")] = False,
    backend: Annotated[str | None, Option("--backend", metavar="NAME", help="Use this backend, such as vk.")] = None,
    device: Annotated[str | None, Option("--device", metavar="ID", help="Use this device, such as vk:0.")] = None,
    fp16: Annotated[bool, Option("--fp16", help="Allow half precision.")] = False,
) -> None:
    """Can my program use the GPU as it is? Runs it with litegpu in LiteRT's place."""
    command = _command(program)
    options = Options(backend=backend, device=device, precision_loss_allowed=fp16)
    environment = os.environ | environment_for(Settings(options, only_if_faster, quiet))
    owns_process = context.obj
    if owns_process and os.name == "posix":
        # The program takes this process's place, and so its streams, its signals and its exit status.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    if owns_process:
        # Ctrl-C reaches the program too, and is for it to act on.
        signal.signal(signal.SIGINT, lambda *_: None)
    raise typer.Exit(subprocess.call(command, env=environment))


def _command(program: list[str]) -> list[str]:
    name, path = program[0], Path(program[0])
    if name.startswith("--"):
        raise InputError(f"`litegpu exec` has no option {name}; a program's own options go after its name")
    is_script = path.is_file() and (path.suffix in (".py", ".pyw", ".pyz") or not _starts_itself(path))
    if name.startswith("-") or is_script or (path / "__main__.py").is_file():
        return [sys.executable, *program]
    # An environment that is not activated has its commands too.
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = os.path.abspath(path) if path.is_file() else shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise InputError(f"there is no script or command {name!r}; for a module, write `litegpu exec -m {name}`")
    return [found, *program[1:]]


def _starts_itself(path: Path) -> bool:
    """A Python script does not count, since its first line may name a Python that lacks litegpu."""
    if not os.access(path, os.X_OK):
        return False
    with path.open("rb") as file:
        line = file.readline(256)
    return not (line.startswith(b"#!") and b"python" in line)
