"""One walk for whatever is made of parts: constants, terms, nodes and subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def parts_first(
    roots: Sequence[T], parts: Callable[[T], Sequence[T]], known: Callable[[T], bool] | None = None
) -> Iterator[T]:
    """Each item once, after its `parts`, short of those that are `known`. Chains may be too long for recursion."""
    seen: set[T] = set()
    waiting = [(root, False) for root in reversed(roots)]
    while waiting:
        item, ready = waiting.pop()
        if ready:
            yield item
        elif item not in seen and not (known and known(item)):
            seen.add(item)
            waiting += [(item, True), *((part, False) for part in reversed(parts(item)))]
