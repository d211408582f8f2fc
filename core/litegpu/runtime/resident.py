"""Runs a loaded plan on arrays that lie on the device. Their buffers stand in for blocks of the arena."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain, count, pairwise

import numpy as np

from ..backend.interfaces import Buffer, Dispatch, Job
from ..codegen.selectors import grid
from ..compiler.movers import mover
from ..compiler.plan import Batch
from ..device.arrays import Contents, DeviceArray, all_contents, contents_of, refill, upload
from ..device.cache import Cache
from ..device.flights import Flight, still_open
from ..device.holdings import Holdings
from ..device.leases import Lease
from .executable import Executable
from .launcher import Launcher, Replays
from .redirecting import redirected
from .replay import Replay
from .routing import Move, Routing
from .steps import value_of

Given = Sequence[np.ndarray | DeviceArray]
Targets = Sequence[DeviceArray | None]

_ROUTINGS_KEPT = 64


def to_host(holdings: Holdings, array: np.ndarray | DeviceArray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    found = array.numpy()
    holdings.traffic.detour(down=_nbytes(contents_of(array), found.size))
    return found


def from_host(holdings: Holdings, array: np.ndarray) -> Contents:
    contents = upload(holdings.context, array)
    holdings.traffic.detour(up=_nbytes(contents, array.size))
    return contents


def _nbytes(contents: Contents, count: int) -> int:
    return count * contents.wire.itemsize if contents.lease else 0


def deliver(holdings: Holdings, results: Sequence[np.ndarray], out: Targets) -> list[DeviceArray]:
    made = [from_host(holdings, result) for result in results]
    return [
        refill(target, contents) if target else DeviceArray(holdings.context, like.shape, like.dtype, contents)
        for like, contents, target in zip(results, made, out, strict=True)
    ]


class Resident:
    """See `Routing` for `careful`."""

    def __init__(self, executable: Executable, cache: Cache, careful: bool) -> None:
        self._executable, self._holdings, self._cache, self._careful = executable, executable.holdings, cache, careful
        self._launcher = Launcher(executable.holdings)
        executable.before_close.append(self._launcher.close)
        self._routings: dict[Hashable, Routing] = {}

    def run(self, inputs: Given, out: Targets) -> list[DeviceArray]:
        """The caller has checked shapes, types and devices."""
        holdings, context = self._holdings, self._holdings.context
        held = all_contents([*inputs, *out])
        leases = [contents.lease for contents in held]
        routing = self._routing(held, leases)
        for lease in leases if context.pool.lent else ():
            if lease:
                lease.settle()
        values = {tensor: to_host(holdings, inputs[at]) for tensor, at in routing.from_host}
        leases += [Lease(context, size) for size in routing.new_sizes]
        buffers = tuple([lease.buffer if lease else None for lease in leases])

        def record() -> Replays:
            blocks = {block: buffers[number] for block, number in routing.blocks.items()}
            return redirected(self._executable, blocks, routing.staying).batches  # type: ignore[arg-type]

        flights = [self._move(routing.before, buffers)] if routing.before else []
        if routing.waits:
            self._executable.interpret(values, self._launcher.idle((routing, buffers), record))
        else:
            flights.append(self._launcher.start((routing, buffers), record, values))
        if routing.after:
            flights.append(self._move(routing.after, buffers))

        earlier = still_open(chain.from_iterable(dict.fromkeys([each.pending for each in held[: len(inputs)]])))
        pending = [earlier + tuple([(flight, keeps_values) for flight in flights]) for keeps_values in (False, True)]
        results = []
        for at, target, (tensor, number, wire, keeps_values) in zip(count(len(inputs)), out, routing.results):
            contents = held[at]
            if number is None:
                contents = from_host(holdings, value_of(tensor, values))
            elif contents.lease is not leases[number] or contents.wire != wire:
                contents = Contents(leases[number], wire)
            contents.pending = pending[keeps_values]
            contents.mirror = values[tensor] if tensor in routing.mirrored and not keeps_values else None
            results.append(
                refill(target, contents) if target else DeviceArray(context, tensor.shape, tensor.dtype, contents)
            )
        return results

    def _routing(self, held: Sequence[Contents], leases: Sequence[Lease | None]) -> Routing:
        # A buffer that several arrays have takes the last one's number.
        numbers = dict(zip(leases, count()))
        key = tuple([contents.form for contents in held]), tuple(map(numbers.__getitem__, leases))
        if (routing := self._routings.get(key)) is None:
            if len(self._routings) == _ROUTINGS_KEPT:
                self._routings.clear()
            routing = self._routings[key] = Routing(self._executable, *key, self._careful)
        return routing

    def _move(self, moves: Sequence[Move], buffers: Sequence[Buffer | None]) -> Flight:
        def record() -> Replays:
            waits = [False, *(first.only_on_failure != then.only_on_failure for first, then in pairwise(moves))]
            job = Job((), tuple(map(self._dispatch, moves, ends, waits)), ())
            batch = Batch([], [], [], None, [])
            return {batch: Replay(self._holdings, batch, job, [])}

        ends = tuple([(buffers[move.source], buffers[move.target]) for move in moves])
        return self._launcher.start((*moves, ends), record, {})

    def _dispatch(self, move: Move, ends: Sequence[Buffer | None], barrier: bool) -> Dispatch:
        holdings, context = self._holdings, self._holdings.context
        shader, roles, groups = mover(context.info, move.length, move.wire, move.wanted, move.only_on_failure)
        with context.guard():
            text = context.device.dialect.program(shader)
        if text not in holdings.programs:
            holdings.programs |= context.acquire_programs({text: shader}, self._cache)
        views = [buffer.view(0, buffer.size) for buffer in ends if buffer]
        # The error flag is a batch's last download.
        views += self._executable.replays[0].job.downloads[-1:] if move.only_on_failure else ()
        bindings = tuple(views[role] for role in roles)
        return Dispatch(holdings.programs[text], bindings, grid(groups, context.info.max_work_groups), barrier)
