"""Where TensorFlow is not installed, decides which imports of it get a stand-in that holds only `tf.lite`.

One program says `import tensorflow as tf` for the sake of `tf.lite`, and needs the stand-in. Another tries that import
to learn whether it may load a SavedModel, and must be told no. Only the importing code shows which it is.
"""

from __future__ import annotations

import builtins
import itertools
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

_OFFERED = {"lite", "__version__"}


def wants_stand_in(frame: FrameType | None) -> bool:
    """`frame` is that of an import of `tensorflow`, or one within the import system."""
    name = "tensorflow"
    while frame and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib", __name__)):
        # Importing a submodule imports its parents first.
        name = frame.f_locals.get("name", name)
        if frame.f_code.co_name == "find_spec" and name == "tensorflow":
            return False
        frame = frame.f_back
    if name != "tensorflow" or frame is None:
        return name.split(".")[:2] == ["tensorflow", "lite"]
    used = _attributes_used(frame.f_code, frame.f_lasti)
    if _is_guarded(frame.f_code, frame.f_lasti):
        return "lite" in used and used <= _OFFERED
    return "lite" in used or used <= _OFFERED


@cache
def keep_refusing_probes() -> None:
    """Once the stand-in is in `sys.modules`, import statements ask no finder."""
    plain = builtins.__import__

    def checked(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name == "tensorflow" and not level and not wants_stand_in(sys._getframe(1)):
            raise ModuleNotFoundError("No module named 'tensorflow'", name=name)
        return plain(name, globals, locals, fromlist, level)

    builtins.__import__ = checked


def _attributes_used(code: CodeType, offset: int) -> set[str]:
    """What `code` takes from the module that it imports at `offset`."""
    import dis

    steps = [step for step in dis.get_instructions(code) if step.offset >= offset and step.opname != "EXTENDED_ARG"]
    if steps[0].opname != "IMPORT_NAME":
        return set()
    if steps[1].opname == "IMPORT_FROM":
        statement = itertools.takewhile(lambda step: step.opname != "POP_TOP", steps)
        return {step.argval for step in statement if step.opname == "IMPORT_FROM"}
    # From Python 3.13, one instruction may name two variables.
    variable = steps[1].argval[0] if isinstance(steps[1].argval, tuple) else steps[1].argval
    used = set()
    for each in _nested(code):
        for load, then in itertools.pairwise(s for s in dis.get_instructions(each) if s.opname != "EXTENDED_ARG"):
            loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
            if "LOAD" in load.opname and loaded == (variable,) and then.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                used.add(then.argval)
    return used


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_guarded(code: CodeType, offset: int) -> bool:
    """Whether the instruction lies in the body of a `try` or a `with`."""
    import dis

    steps = list(dis.get_instructions(code))
    if sys.version_info < (3, 11):
        return any(s.opname in ("SETUP_FINALLY", "SETUP_WITH") and s.offset < offset < s.argval for s in steps)
    # The other entries only clean up, as after an `except` clause, and raise again.
    handlers = {step.offset for step in steps if step.opname == "PUSH_EXC_INFO"}
    entries = vars(dis.Bytecode(code))["exception_entries"]
    return any(entry.start <= offset < entry.end and entry.target in handlers for entry in entries)
