"""The table of checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .rig import Rig

Body = Callable[["Rig"], None]

# In the order of running: a fault in an early group explains those of later ones.
GROUPS = ("buffers", "textures", "selectors", "language", "dispatch", "operators", "fusion", "precision", "release")

# By "group/name".
CHECKS: dict[str, Body] = {}


class Absent(Exception):
    """The backend lacks something optional, and says so."""


def check(name: str) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        assert name not in CHECKS and group_of(name) in GROUPS
        CHECKS[name] = body
        return body

    return register


def group_of(name: str) -> str:
    return name.partition("/")[0]


def needs(feature: object, what: str) -> None:
    if not feature:
        raise Absent(f"the device has no {what}")
