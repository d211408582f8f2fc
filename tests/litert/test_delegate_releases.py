"""The delegate on older releases, whose structs are shorter or partly unset. The other tests use the newest."""

import os
import sys

import pytest
from delegated import one_backend
from support import child
from support.packages import from_pypi

# Every case that the release accepts must be read as the file has it. glibc fills fresh memory with a pattern.
SCRIPT = """
import importlib, sys
package = importlib.import_module(sys.argv[1])
module = sys.modules["ai_edge_litert.interpreter"] = importlib.import_module(sys.argv[1] + ".interpreter")
sys.modules["ai_edge_litert"] = package
assert package.__version__ == sys.argv[2]

from delegated import Delegated
from litegpu.testing import assert_close
from litegpu.testing.cases import CASES
from litert.test_delegate_graph import WITH_OPTIONS, assert_same_graphs, test_each_option_alone
from litert.test_delegate_composites import WHOLE, check_whole
from reference import run_litert

def accepts(data):
    try:
        return bool(module.Interpreter(model_content=data))
    except ValueError:
        return False

files = [case.make()[0] for name, case in CASES.items() if not any(word in name for word in sys.argv[3:])]
files = list(filter(accepts, files))
assert len(files) > 200
for data in files:
    assert_same_graphs(data)
for op in set(WITH_OPTIONS) - set(sys.argv[3:]):
    test_each_option_alone(op)

for build in [] if "COMPOSITE" in sys.argv else WHOLE:
    check_whole(build)

kept = []
for name in ("conv_3x3", "conv_2d_int8", "transpose_conv_2x2", "fully_connected") * 3:
    data, inputs = CASES[name].make()
    kept.append(Delegated(data, cpu_fallback=False))
    assert_close(kept[-1](inputs), run_litert(data, inputs), quantized=True)
"""


@one_backend
@pytest.mark.parametrize(
    ("package", "version", "needs", "unknown"),
    [
        ("tflite_runtime", "2.14.0", ["numpy<2"], ["blockwise", "DILATE", "REDUCE_WINDOW", "COMPOSITE"]),
        ("ai_edge_litert", "1.4.0", [], []),
    ],
)
def test_release(package, version, needs, unknown, backend, tmp_path_factory):
    if sys.version_info >= ((3, 12) if package == "tflite_runtime" else (3, 13)) and not os.environ.get("CI"):
        pytest.skip("that release has no wheel for this Python")
    folder = from_pypi(tmp_path_factory, "--no-deps", f"{package}=={version}", *needs)
    script = f"import sys; sys.path.insert(0, {str(folder)!r})\n{SCRIPT}"
    done = child.python("-c", script, package, version, *unknown, MALLOC_PERTURB_="165", LITEGPU_BACKEND=backend)
    assert done.returncode == 0, done.stderr
