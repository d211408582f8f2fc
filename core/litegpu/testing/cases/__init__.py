"""Small models that exercise the operators, by family. Importing a family registers its cases."""

import importlib
import pkgutil

from .registry import CASES, Case

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["CASES", "Case"]
