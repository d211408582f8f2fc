"""Runs a script in an interpreter of its own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, through=(), timeout=300, **environment):
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONWARNINGS": "ignore", **environment}
    command = [*through, sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def script(source, backend, **environment):
    """The lines that it prints. It must end well, and leave stderr empty."""
    prelude = "import litegpu\nfrom support.models import *\n"
    done = python("-c", prelude + dedent(source), LITEGPU_BACKEND=backend, **environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout.splitlines()
