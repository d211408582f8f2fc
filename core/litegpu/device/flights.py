"""Calls that nobody may have waited for yet, and who is told of their errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..errors import Error, InputError


class Flight:
    """A submission. `land` waits, and raises what went wrong in it."""

    def __init__(self, lock: Any, land: Callable[[], None]) -> None:
        self.error: Error | None = None
        self.landed = self.reported = False
        self._lock = lock
        self._land: Callable[[], None] | None = land

    def wait(self) -> None:
        with self._lock:
            try:
                if self._land:
                    self._land()
            except Error as error:
                self.error = error.with_traceback(None)
            self._land, self.landed = None, True


# With each flight, whether the array keeps its old values if the flight finds its inputs wrong.
Pending = tuple[tuple[Flight, bool], ...]


def _spared(flight: Flight, keeps_values: bool) -> bool:
    return keeps_values and isinstance(flight.error, InputError)


def still_open(pending: Iterable[tuple[Flight, bool]]) -> Pending:
    """Those that may yet fail, and the errors that `wait_for` would come to."""
    kept, owes_error = [], False
    for flight, keeps_values in dict.fromkeys(pending):
        if not flight.landed:
            kept.append((flight, keeps_values))
        elif _spared(flight, keeps_values):
            if not (flight.reported or owes_error):
                kept.append((flight, True))
                owes_error = True
        elif flight.error:
            return (*kept, (flight, keeps_values))
    return tuple(kept)


def wait_for(pending: Pending) -> None:
    """Raises the first error. Those that left the values as they were give one error in all, if nobody has seen it."""
    first = None
    for flight, keeps_values in pending:
        flight.wait()
        if flight.error and not (flight.reported and _spared(flight, keeps_values)):
            flight.reported, first = True, first or flight.error
    if first:
        raise type(first)(*first.args) from first.__cause__
