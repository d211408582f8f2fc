"""The import hook, which gives out stand-ins for LiteRT's modules and still reaches the real ones.

Child processes load it before all else of litegpu, so it imports only the standard library and `tensorflow_probes`.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .tensorflow_probes import keep_refusing_probes, wants_stand_in

_INTERPRETER = "litegpu.litert.adoption.stand_in"
_SETTINGS = "litegpu.litert.adoption.compiled_settings"
_TENSORFLOWS = "tensorflow.lite.python.interpreter"
# In the order of preference, unless the program has imported one.
INTERPRETER_MODULES = ("ai_edge_litert.interpreter", "tflite_runtime.interpreter", _TENSORFLOWS)

# Each module that is stood in for, and ours whose `__all__` it offers.
_REPLACED = {
    **dict.fromkeys(INTERPRETER_MODULES, _INTERPRETER),
    "ai_edge_litert.compiled_model": "litegpu.litert.adoption.compiled_model",
    "ai_edge_litert.tensor_buffer": "litegpu.litert.adoption.tensor_buffer",
}
# These are made up only where their package is not installed.
_SUPPLIED = {
    **dict.fromkeys(["ai_edge_litert", "tflite_runtime", "tensorflow", "tensorflow.lite.python"]),
    **dict.fromkeys(["tensorflow.lite", "tensorflow.lite.experimental"], _INTERPRETER),
    **{f"ai_edge_litert.{stem}": _SETTINGS for stem in ("options", "cpu_options", "gpu_options", "environment")},
    "ai_edge_litert.hardware_accelerator": _SETTINGS,
}
# The releases whose interfaces the stand-ins follow.
_VERSIONS = {"ai_edge_litert": "2.4.1", "tflite_runtime": "2.14.0", "tensorflow": "2.14.0"}

_originals: dict[str, ModuleType | None] = {}
# The packages that the program has imported, and those that it has hidden from itself.
asked: list[str] = []
_hidden: set[str] = set()


class _StandIn(ModuleType):
    """It loads nothing until a name is asked for, and the real module only for a name that we lack."""

    def __getattr__(self, name: str) -> Any:
        own = self.__name__
        if name == "litegpu_original":
            return original(own)
        if f"{own}.{name}" in _REPLACED or f"{own}.{name}" in _SUPPLIED:
            return importlib.import_module(f"{own}.{name}")
        source = _REPLACED.get(own) or _SUPPLIED.get(own)
        if source and (name == "__all__" or not name.startswith("__")):
            ours = importlib.import_module(source)
            if name == "__all__" or name in ours.__all__:
                return getattr(ours, name)
            if hasattr(real := original(own), name):
                return getattr(real, name)
        raise AttributeError(f"module {own!r} has no attribute {name!r}: it is litegpu's stand-in, which runs models")


class _Hook:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in _REPLACED and name not in _SUPPLIED:
            return None
        package = name.partition(".")[0]
        if not importlib.util.find_spec("litegpu"):
            if name == package:
                print(f"litegpu: not installed for {sys.executable}, so {name} is left as it is", file=sys.stderr)
            return None
        installed = _is_installed(package)
        if name == "tensorflow" and not installed and not wants_stand_in(sys._getframe(1)):
            return None
        if name == package and name not in asked:
            asked.append(name)
        if not installed or (name in _REPLACED and package != "tensorflow"):
            return ModuleSpec(name, self, is_package=name in _SUPPLIED)  # type: ignore[arg-type]
        return _adopting(_find(name, path)) if name == "tensorflow" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _VERSIONS:
            vars(module)["__version__"] = _VERSIONS[module.__name__]
        if module.__name__ == "tensorflow":
            keep_refusing_probes()


_HOOK = _Hook()


def hook_imports() -> None:
    if _HOOK in sys.meta_path:
        return
    sys.meta_path.insert(0, _HOOK)
    for package in _VERSIONS.keys() & sys.modules.keys():
        if sys.modules[package] is None:
            _hidden.add(package)
            del sys.modules[package]
        else:
            asked.append(package)
    for name in _REPLACED:
        _replace_loaded(name)
    if "tensorflow" in sys.modules:
        _adopt_tensorflow()


def original(name: str) -> ModuleType | None:
    """The real module behind a stand-in; None if it is not installed."""
    package, parent = name.partition(".")[0], name.rpartition(".")[0]
    if name not in _originals and name in _REPLACED and _is_installed(package):
        path = importlib.import_module(parent).__path__
        if name not in _originals and (spec := _find(name, path)) and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            _originals[name] = module
    return _originals.get(name)


def _find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    try:
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not _HOOK)
        return next(filter(None, specs), None)
    except ImportError:
        return None


def _is_installed(package: str) -> bool:
    if sys.modules.get(package) is not None:
        return not isinstance(sys.modules[package], _StandIn)
    spec = None if package in _hidden else _find(package, None)
    # A mere folder of that name, such as an uninstaller leaves, has no origin.
    return spec is not None and spec.origin is not None


def _replace_loaded(name: str) -> None:
    """Whoever holds the real module keeps it as it is."""
    if name in sys.modules and not isinstance(sys.modules[name], _StandIn):
        _originals[name] = sys.modules[name]
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, _HOOK))  # type: ignore[arg-type]
        parent, _, stem = name.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], stem, sys.modules[name])


def _adopting(spec: ModuleSpec | None) -> ModuleSpec | None:
    """TensorFlow is imported whole first, so that its converter holds the real interpreter."""
    if spec is not None and spec.loader is not None:
        execute = spec.loader.exec_module

        def execute_and_adopt(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "tensorflow":
                _adopt_tensorflow()

        vars(spec.loader)["exec_module"] = execute_and_adopt
    return spec


def _adopt_tensorflow() -> None:
    _replace_loaded(_TENSORFLOWS)
    tensorflow = sys.modules["tensorflow"]
    compat = getattr(tensorflow, "compat", None)
    versions = [tensorflow, getattr(compat, "v1", None), getattr(compat, "v2", None)]
    for lite in filter(None, [sys.modules.get("tensorflow.lite"), *(getattr(v, "lite", None) for v in versions)]):
        lite.Interpreter = importlib.import_module(_INTERPRETER).Interpreter  # type: ignore[union-attr]
