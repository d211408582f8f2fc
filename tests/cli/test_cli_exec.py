"""`litegpu exec` starts a program as Python or the shell would, with litegpu in LiteRT's place."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

APP = """
import json, os, sys
early = sorted({"numpy", "litegpu"} & set(sys.modules))
from tflite_runtime.interpreter import Interpreter
it = Interpreter("model.tflite")
it.allocate_tensors()
os.write(2, b"native\\n")
print(json.dumps([__name__, sys.argv[1:], sys.stdin.read(), early, it.options.precision_loss_allowed]))
sys.exit(7)
"""


def execute(*args, stdin="", **env):
    command = [sys.executable, "-m", "litegpu", "exec", *args]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | env, timeout=300)


@pytest.mark.parametrize("program", ["app.py", "-m app", "installed-app", "python -u app.py"])
def test_arguments_streams_and_exit_code_pass_through(classifier, program):
    Path("app.py").write_text(APP)
    Path("bin").mkdir()
    Path("bin/installed-app").write_text(f"#!{sys.executable}\n{APP}")
    Path("bin/installed-app").chmod(0o755)
    given = ["--help", "--quiet", "two words", "--", "-m"]
    path = os.pathsep.join([os.path.abspath("bin"), *os.get_exec_path()])
    done = execute("--fp16", *program.split(), *given, stdin="typed", PATH=path)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == ["__main__", given, "typed", [], True]
    said, native = done.stderr.splitlines()
    assert said.startswith("litegpu: model.tflite runs on ") and native == "native"


def test_a_signal_passes_through():
    assert execute("-c", "import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM


def test_the_environments_own_sitecustomize_still_runs():
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("mark = 'own'")
    paths = os.pathsep.join([os.path.abspath("own"), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = execute("-c", "import sitecustomize, tflite_runtime; print(sitecustomize.mark)", PYTHONPATH=paths)
    assert (done.stdout, done.stderr) == ("own\n", "")


def test_only_if_faster_and_quiet(classifier):
    Path("app.py").write_text(APP.replace('os.write(2, b"native\\n")', "it.invoke()"))
    assert " ms on the CPU" in execute("--only-if-faster", "app.py").stderr
    assert "litegpu:" not in execute("--only-if-faster", "--quiet", "app.py").stderr


def test_mistakes(cli):
    cli("exec", "nowhere.py").assert_refused("nowhere.py")
    cli("exec", "--only-if-fast", "app.py").assert_refused("--only-if-fast")
    assert cli("exec", "-c", "raise SystemExit(5)").code == 5
