"""Kernel templates by family, and the choice among their variants. Importing a family registers it."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
