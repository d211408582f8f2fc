"""Selects checks, runs them, and sums them up."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from ...backend.choice import find_devices
from ...backend.discovery import DeviceEntry
from ...device.opened import open_context
from ...errors import FallbackWarning, InputError

# They fill CHECKS.
from . import dispatch, frames, language, memory, models, operators, selectors, streaming  # noqa: F401
from .registry import CHECKS, GROUPS, Absent, group_of
from .rig import Rig

Status = Literal["passed", "failed", "unsupported"]


@dataclass(frozen=True)
class Check:
    # "group/what".
    name: str
    group: str
    # "unsupported": an optional feature is declared absent, or an operator gave the right result on the CPU.
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Result:
    device: DeviceEntry
    checks: list[Check] = field(default_factory=list)
    # An operator has failed if any case with it has, and else passed if any case ran it without the CPU.
    support: dict[str, Status] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


def check_names(select: str | Iterable[str] | None = None) -> list[str]:
    names = sorted(CHECKS, key=lambda name: GROUPS.index(group_of(name)))
    patterns = [select] if isinstance(select, str) else list(select or ())
    chosen = set()
    for pattern in patterns:
        matches = [n for n in names if any(fnmatchcase(form, pattern) for form in (n, *n.split("/", 1)))]
        if not matches:
            raise InputError(
                f"no check matches {pattern!r}; give a pattern such as 'operators/conv*', "
                f"or one of the groups: {', '.join(GROUPS)}"
            )
        chosen.update(matches)
    return [name for name in names if name in chosen or not patterns]


def run_conformance(
    backend: str,
    *,
    select: str | Iterable[str] | None = None,
    progress: Callable[[Check], object] | None = None,
) -> Result:
    """Runs the suite on a device id, or on a backend's best device. Raises DeviceError if that cannot start.

    `select` takes groups, names of checks, or shell patterns of either. `progress` is given each check as it ends.
    """
    names = check_names(select)
    result = Result(find_devices(backend)[0])
    context = open_context(result.device)
    seen: dict[str, set[Status]] = {}
    for name in names:
        rig = Rig(context)
        check = _run(name, rig)
        result.checks.append(check)
        for op, on_device in rig.operators.items():
            status: Status = "passed" if on_device else "unsupported"
            seen.setdefault(op, set()).add("failed" if check.status == "failed" else status)
        if progress:
            progress(check)
    for op, statuses in sorted(seen.items()):
        result.support[op] = "failed" if "failed" in statuses else "passed" if "passed" in statuses else "unsupported"
    return result


def _run(name: str, rig: Rig) -> Check:
    try:
        with warnings.catch_warnings(), closing(rig):
            warnings.simplefilter("ignore", FallbackWarning)
            CHECKS[name](rig)
    except Absent as absent:
        return Check(name, group_of(name), "unsupported", str(absent))
    except Exception as error:
        kind = "" if isinstance(error, AssertionError) and str(error) else f"{type(error).__name__}: "
        return Check(name, group_of(name), "failed", f"{kind}{error}")
    return Check(name, group_of(name), "passed")
