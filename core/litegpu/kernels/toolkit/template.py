"""Small tools for writing kernel source."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from textwrap import dedent

from ...codegen.selectors import literal
from ...descriptors.addressing import digit
from ...graph.sizes import is_one, varies

# C's own braces are always followed by a space or a line end.
_PART = re.compile(r"\{(\w+)\}")


@lru_cache(maxsize=512)
def _pieces(template: str) -> list[str]:
    """Text, and between each two pieces of it the name of a part."""
    return _PART.split(dedent(template))


def fill(template: str, *numbered: str, **named: str | int | float) -> str:
    """Puts the parts in place of `{name}` and `{0}`; numbers become literals."""
    pieces = _pieces(template).copy()
    for position in range(1, len(pieces), 2):
        name = pieces[position]
        value = numbered[int(name)] if name.isdigit() else named[name]
        pieces[position] = value.strip() if isinstance(value, str) else literal(value)
    return "".join(pieces)


def as_float(size: int) -> str:
    """A float in the kernel language."""
    return f"float({size})" if varies(size) else literal(float(size))


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def steps_to(count: int, step: int) -> list[int]:
    """As `range(0, count, step)`, but of run-time sizes it bakes only the number of steps."""
    return [position * step for position in range(ceil_div(count, step))]


def power_of_two_above(count: int) -> int:
    """The least power of two that is `count` or more."""
    return 1 << max(count - 1, 0).bit_length()


def suffix(lanes: int) -> str:
    """What follows Read and Write in the selectors that move `lanes` values."""
    return "4" if lanes == 4 else ""


def each_lane(lanes: int) -> list[str]:
    """What follows the name of a variable of `lanes` values to pick each."""
    return [".x", ".y", ".z", ".w"] if lanes == 4 else [""]


def digits(index: str, sizes: Sequence[int]) -> list[str]:
    """Expressions for the coordinates of a row-major `index` in a shape."""
    found = []
    for axis, size in enumerate(sizes):
        outermost = is_one(math.prod(sizes[:axis]))
        found.append("0" if is_one(size) else digit(index, math.prod(sizes[axis + 1 :]), None if outermost else size))
    return found
