"""The real LiteRT, from whichever of its packages is installed."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from ...errors import Error
from .importing import INTERPRETER_MODULES, asked, original

# A package built for another NumPy fails with any of these, on import or on first use.
_BROKEN = (ImportError, SystemError, AttributeError, OSError)


class NoLiteRT(Error):
    def __init__(self, problem: object = None) -> None:
        super().__init__(f"LiteRT is installed, but broken ({problem})" if problem else "LiteRT is not installed")


class DelegateError(Error, OSError, ValueError):
    """LiteRT raises the one for a missing library and the other for a missing device, and programs catch either."""


def _modules(problems: list[Exception]) -> Iterator[ModuleType]:
    """The program's own choice comes first, since packages differ in their operators."""
    by_package = {name.partition(".")[0]: name for name in INTERPRETER_MODULES}
    for package in dict.fromkeys([*asked, *by_package]):
        try:
            module = original(by_package[package])
        except _BROKEN as error:
            problems.append(error)
            continue
        if module is not None:
            yield module


def open_interpreter(arguments: Mapping[str, Any], delegates: Sequence[Any] = ()) -> Any:
    problems: list[Exception] = []
    for module in _modules(problems):
        given: dict[str, Any] = {**arguments, "experimental_delegates": list(delegates)}
        if (resolver := given.pop("experimental_op_resolver_type", None)) is not None:
            given["experimental_op_resolver_type"] = module.OpResolverType[resolver.name]
        kind = module.InterpreterWithCustomOps if "custom_op_registerers" in given else module.Interpreter
        try:
            with warnings.catch_warnings():
                # TensorFlow's says that it is deprecated, which a program that never asked for it should not hear.
                warnings.filterwarnings("ignore", module=module.__name__)
                return kind(**given)
        except _BROKEN as error:
            problems.append(error)
    raise NoLiteRT(*problems[:1])


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Any:
    """As LiteRT's. It fails where that would, since programs find out in this way whether they have an accelerator."""
    problems: list[Exception] = []
    try:
        ctypes.CDLL(library)
        for module in _modules(problems):
            return module.load_delegate(library, options)
    except (OSError, ValueError, AttributeError) as error:
        raise DelegateError(f"Failed to load delegate from {library}: {error}") from error
    raise DelegateError(f"Failed to load delegate from {library}: it needs LiteRT, and {NoLiteRT(*problems[:1])}")
