"""Operators by family: shape inference and NumPy implementation. Importing a family registers it."""

import importlib
import pkgutil

from .registry import OPS, InvalidNode, NeedsValue, OpDef, evaluate

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPS", "InvalidNode", "NeedsValue", "OpDef", "evaluate"]
