"""What programs get from their imports after `litegpu.install()`."""

import subprocess
import sys

import pytest
from support import child
from support.packages import from_pypi

RUN = """
def run(kind):
    from support.models import is_right, sample
    it = kind("model.tflite", num_threads=2)
    it.allocate_tensors()
    it.set_tensor(0, sample())
    it.invoke()
    assert isinstance(it, litegpu.Interpreter) and it.report.gpu_ops
    assert is_right([it.get_tensor(it.get_output_details()[0]["index"])], sample())
"""


@pytest.mark.parametrize("litert", [True, False])
def test_every_way_to_the_interpreter(run_installed, litert):
    source = """
import importlib, importlib.util
assert importlib.util.find_spec("tflite_runtime") and not importlib.util.find_spec("tensorflow")
dynamic = importlib.import_module("tensorflow.lite")
import tflite_runtime.interpreter as a
from ai_edge_litert import interpreter as b
from ai_edge_litert.interpreter import *
import tensorflow as tf
import tensorflow.lite as c
from tensorflow import lite as d
from tensorflow.lite.python import interpreter as e
for module in (a, b, c, d, e, tf.lite, dynamic):
    run(module.Interpreter)
Interpreter("model.tflite", experimental_op_resolver_type=tf.lite.experimental.OpResolverType.BUILTIN_REF)
assert load_delegate is tf.lite.experimental.load_delegate and OpResolverType.AUTO and tf.__version__

from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator
from ai_edge_litert.options import Options
from ai_edge_litert.tensor_buffer import TensorBuffer
model = CompiledModel.from_file("model.tflite", options=Options(HardwareAccelerator.CPU))
assert model.report.gpu_ops and isinstance(model.create_input_buffers(0)[0], TensorBuffer)
"""
    (line,) = run_installed(RUN + source, litert).stderr.splitlines()
    assert line.startswith("litegpu: model.tflite runs on ")


def test_the_rest_of_litert_and_earlier_imports_stay_real(run_installed):
    source = """
import ai_edge_litert.interpreter as later
from ai_edge_litert import schema_py_generated
from litegpu.verify.reference import LiteRT
run(later.Interpreter)
assert later.Delegate is earlier.Delegate and not issubclass(earlier.Interpreter, litegpu.Interpreter)
assert type(LiteRT(open("model.tflite", "rb").read()).interpreter) is earlier.Interpreter
"""
    run_installed(RUN + source, before="import ai_edge_litert.interpreter as earlier")


# Each module says whether it takes TensorFlow to be there.
GETS_IT = {
    "plain": "import tensorflow as tf\ndef load(): return tf.lite.Interpreter",
    "unused": "import tensorflow as tf",
    "guarded": "try:\n import tensorflow as tf\nexcept ImportError:\n raise\ndef f(): tf.lite, tf.__version__",
    "last_resort": "try:\n import absent\nexcept ImportError:\n import tensorflow as tf\ndef f(): tf.lite, tf.keras",
    "taken_from": "try:\n from tensorflow import lite\nexcept ImportError:\n raise",
    "in_function": "def f():\n try:\n  import tensorflow as tf\n  return tf.lite\n except ImportError:\n  raise\nf()",
}
TOLD_NO = {
    "probe": "try:\n import tensorflow\nexcept ImportError:\n raise",
    "both": "try:\n import tensorflow as tf\nexcept ImportError:\n raise\ndef f(): tf.saved_model, tf.lite",
    "keras_only": "import tensorflow as tf\ndef f(): tf.keras",
    "keras_from": "from tensorflow import keras",
    "keras_dotted": "import tensorflow.keras.layers",
}


def test_probes_for_tensorflow_fail_before_and_after_the_stand_in_is_made(run_installed, write):
    for name, text in (GETS_IT | TOLD_NO).items():
        write(f"{name}.py", text)
    source = f"""
def has(name):
    try:
        return bool(__import__(name))
    except ModuleNotFoundError:
        return False
print([name for name in {[*TOLD_NO, *GETS_IT, *TOLD_NO]} if has(name)])
"""
    assert run_installed(source).stdout == f"{list(GETS_IT)}\n"


KEPT = """
import tensorflow as tf
from tensorflow.lite.python import lite
from tensorflow.lite.python.interpreter import Interpreter
run(tf.lite.Interpreter)
run(Interpreter)
assert tf.lite.TFLiteConverter and tf.constant(1) and not issubclass(lite.Interpreter, litegpu.Interpreter)
"""


@pytest.mark.parametrize("before", ["", "import tensorflow"])
def test_an_installed_tensorflow_keeps_the_rest(run_installed, write, before):
    write("tensorflow/__init__.py", "from tensorflow.lite.python import lite as _\nfrom . import lite\nconstant = int")
    write("tensorflow/lite/__init__.py", "from .python.interpreter import Interpreter\nTFLiteConverter = object")
    write("tensorflow/lite/python/__init__.py", "")
    write("tensorflow/lite/python/lite.py", "from tensorflow.lite.python.interpreter import Interpreter")
    write("tensorflow/lite/python/interpreter.py", "class Interpreter: pass")
    run_installed(RUN + KEPT, before=before)


@pytest.mark.sweep
def test_the_real_tensorflow_still_converts(run_installed, tmp_path_factory):
    source = """
run(tf.compat.v1.lite.Interpreter)
function = tf.function(lambda x: tf.tanh(x) * 2).get_concrete_function(tf.TensorSpec([3]))
converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: [[tf.constant([-1.0, 0, 1])]]
it = tf.lite.Interpreter(model_content=converter.convert())
it.allocate_tensors()
assert it.report.gpu_ops
"""
    path = from_pypi(tmp_path_factory, "tensorflow-cpu")
    run_installed(RUN + KEPT + source, before=f"import sys; sys.path.insert(0, {str(path)!r})")


def test_a_broken_package_is_not_in_the_way(run_installed, write):
    write("tflite_runtime/__init__.py", "")
    write("tflite_runtime/interpreter.py", "raise ImportError('built for another NumPy')")
    source = """
from tflite_runtime.interpreter import Interpreter, load_delegate
run(Interpreter)
from delegated import only_in_litert
from litegpu.testing import GraphBuilder
b = GraphBuilder()
it = Interpreter(model_content=b.build(b.op("ABS", only_in_litert(b, b.input(b.random(2, 3))))))
it.allocate_tensors()
assert [op.op for op in it.report.gpu_ops] == ["ABS"]
"""
    run_installed(RUN + source)


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_child_processes_follow(write, method):
    source = f"""
import multiprocessing, subprocess, sys

def half():
    from tflite_runtime.interpreter import Interpreter
    it = Interpreter("model.tflite")
    it.allocate_tensors()
    return bool(it.report.gpu_ops) and it.options.precision_loss_allowed

if __name__ == "__main__":
    import litegpu
    litegpu.install(precision_loss_allowed=True)
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        assert pool.apply(half)
    subprocess.run([sys.executable, "-c", "import app; assert app.half()"], check=True)
"""
    write("app.py", source)
    done = child.python("app.py")
    assert done.returncode == 0, done.stderr


def test_a_fork_after_the_gpu_has_started_goes_on_with_litert(run_installed):
    source = """
import multiprocessing
from support.models import is_right, sample
from tflite_runtime.interpreter import Interpreter
inherited = Interpreter("model.tflite")
inherited.allocate_tensors()

def work(fresh):
    it = Interpreter("model.tflite") if fresh else inherited
    if fresh:
        it.allocate_tensors()
    it.set_tensor(0, sample())
    it.invoke()
    return is_right([it.get_tensor(it.get_output_details()[0]["index"])], sample()), it.report.device is None

assert work(False) == (True, False)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(work, [False, True]) == [(True, True)] * 2
assert work(False) == (True, False)
"""
    assert "runs in LiteRT, on the CPU: this process was forked" in run_installed(source).stderr


def test_a_child_without_litegpu_is_left_alone(run_installed, write):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    write("tflite_runtime/__init__.py", "")
    write("tflite_runtime/interpreter.py", "Interpreter = 'its own'")
    source = """
import os, subprocess
os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(os.pathsep)[0]
subprocess.run(["other/bin/python", "-c", "import tflite_runtime.interpreter as m; print(m.Interpreter)"], check=True)
"""
    done = run_installed(source)
    assert done.stdout == "its own\n" and "litegpu: not installed for" in done.stderr
