"""Python runs this as it starts, since `litegpu.install` puts this folder on PYTHONPATH for child processes.

It loads the import hook alone. NumPy and the rest wait until the program wants an interpreter, so that starting stays
quick, and what the program sets before its own imports still counts.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The environment may have its own, which this one has hidden.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        # A child may be any Python.
        if sys.version_info >= (3, 10):  # noqa: UP036
            _load(os.path.dirname(here), "tensorflow_probes")
            _load(os.path.dirname(here), "importing")
            sys.modules["litegpu.litert.adoption.importing"].hook_imports()


def _load(folder: str, stem: str) -> None:
    spec = importlib.util.spec_from_file_location("litegpu.litert.adoption." + stem, os.path.join(folder, stem + ".py"))
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


_start()
