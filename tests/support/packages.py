"""Other projects' packages, installed beside the tests' environment and not in it."""

import os
import subprocess
from contextlib import contextmanager

import pytest
from programs import pip_install


@contextmanager
def needing_pypi():
    try:
        yield
    except subprocess.CalledProcessError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"pip failed: {error.stderr.decode()}")


def from_pypi(tmp_path_factory, *arguments):
    folder = tmp_path_factory.mktemp("packages")
    with needing_pypi():
        pip_install(folder, *arguments)
    return folder
