"""Recordings for work whose buffers change from call to call, and which nobody waits for."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from ..backend.process import new_lock
from ..compiler.plan import Batch
from ..device.flights import Flight
from ..device.holdings import Holdings
from .replay import Replay, Values

# Calls with the very same buffers that may be in flight; the next waits for the first.
_DEPTH = 4
_KEYS_KEPT = 16

Replays = Mapping[Batch, Replay]


@dataclass
class _Slot:
    replays: Replays
    flight: Flight | None = None


class Launcher:
    """A key names the buffers of some work, and `record` makes its replays."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._slots: OrderedDict[Hashable, list[_Slot]] = OrderedDict()
        # Any thread may wait for a flight.
        self._lock = new_lock()

    def idle(self, key: Hashable, record: Callable[[], Replays]) -> Replays:
        return self._take(key, record).replays

    def start(self, key: Hashable, record: Callable[[], Replays], values: Values) -> Flight:
        """For one batch."""
        slot = self._take(key, record)
        (replay,) = slot.replays.values()
        slot.flight = Flight(self._lock, replay.submit(replay.recording, values))
        return slot.flight

    def _take(self, key: Hashable, record: Callable[[], Replays]) -> _Slot:
        slots = self._slots.setdefault(key, [])
        self._slots.move_to_end(key)
        if len(self._slots) > _KEYS_KEPT:
            self._drop_oldest()
        busy = slots and slots[0].flight and not slots[0].flight.landed
        slot = _Slot(record()) if not slots or (busy and len(slots) < _DEPTH) else slots.pop(0)
        slots.append(slot)
        if slot.flight and not slot.flight.landed:
            slot.flight.wait()
        return slot

    def _drop_oldest(self) -> None:
        for slot in self._slots.popitem(last=False)[1]:
            if slot.flight:
                slot.flight.wait()
            for replay in slot.replays.values():
                replay.rest()

    def close(self) -> None:
        while self._slots:
            self._drop_oldest()
