"""Freezes what users of a release have: `python tests/released/freeze.py COMMIT` writes COMMIT.zip beside this.

It holds that commit's examples with their tests, its plugins, its public names, and what it stores.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
KEPT = ("examples", "plugins", "tests/conftest.py", "tests/cli/conftest.py", "tests/cli/test_cli_examples.py")
STORE = """
import pickle, pathlib, litegpu
from litegpu.testing import GraphBuilder
b = GraphBuilder()
data = b.build(b.op("FULLY_CONNECTED", b.input(b.random(1, 3)), [[1.0, 2, 3], [4, 5, 6]], [0.5, -0.5]))
litegpu.load(data, backend="vk", cache_dir="cache").close()
with litegpu.load(data, backend="vk", cache_dir=False) as model:
    blob = model.get_serialized_binary_cache()
model = litegpu.load(data, precision_loss_allowed=True, cache_dir=False, serialized_binary_cache=blob)
pathlib.Path("model.pickle").write_bytes(pickle.dumps(model))
pathlib.Path("model.tflite").write_bytes(data)
"""


def check_out(commit, folder, *paths):
    command = ["git", "archive", "--format=zip", commit, *paths]
    zipfile.ZipFile(io.BytesIO(subprocess.check_output(command, cwd=HERE.parents[1]))).extractall(folder)


def freeze(commit):
    with tempfile.TemporaryDirectory() as core, tempfile.TemporaryDirectory() as folder:
        check_out(commit, core, "core")
        check_out(commit, folder, *KEPT)
        path = os.pathsep.join([f"{core}/core", *map(str, Path(folder, "plugins").iterdir())])
        settings = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}}
        Path(folder, "surface.json").write_bytes(
            subprocess.check_output([sys.executable, HERE / "surface.py"], **settings)
        )
        subprocess.check_call([sys.executable, "-W", "ignore", "-c", STORE], **settings)
        shutil.make_archive(str(HERE / commit), "zip", folder)


if __name__ == "__main__":
    freeze(sys.argv[1])
