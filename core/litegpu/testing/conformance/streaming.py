"""Checks of the quicker ways to transfer. They hold whether or not a backend has any of its own."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...backend.interfaces import Job
from ...descriptors import Access
from ...device.landings import aligned_memory
from ...errors import UnsupportedError
from ..compare import assert_close, require
from .registry import check
from .rig import POISON, Rig, output, per_index, raw

# Large enough for any backend to treat it as large. A thread takes a run of values.
_LENGTH, _RUN = 1 << 18, 64


def _job(rig: Rig) -> Job:
    """A row and a number go up. Both come down again, and so does their mirrored sum."""
    rows, step, mirrored = output(_LENGTH, dtype=np.int32), output(4, dtype=np.int32), output(_LENGTH, dtype=np.int32)
    code = f"""for (int at = i * {_RUN}; at < (i + 1) * {_RUN}; at++)
        args.dst.Write(args.src.Read({_LENGTH - 1} - at) + args.step.Read(0), at);"""
    src, added = (replace(each, access=Access.READ) for each in (rows, step))
    dispatch = rig.dispatch(per_index(_LENGTH // _RUN, code, src=src, step=added, dst=mirrored))
    first, small, last = map(rig.place_of, (rows, step, mirrored))
    return Job((first, small), (dispatch,), (small, last, first))


class _Call:
    """`landing` is where its largest result is to go."""

    def __init__(self, rig: Rig, landing: np.ndarray | None = None) -> None:
        row, step = rig.random(_LENGTH, dtype=np.int32) >> 1, rig.random(4, dtype=np.int32) >> 1
        self._want = [raw(step), raw(row[::-1] + step[0])[:-3], raw(row)]
        self.inputs = [raw(row).copy(), raw(step).copy()]
        self.outputs = [np.zeros_like(each) for each in self._want]
        if landing is not None:
            self.outputs[1] = landing[: len(self._want[1])]

    def judge(self, name: str) -> None:
        assert_close(self.outputs, self._want, name=name)


def _landing(rig: Rig) -> np.ndarray:
    memory = aligned_memory(4 * _LENGTH + 1)
    memory[:] = POISON
    with suppress(UnsupportedError):
        rig.own(rig.device.pin(memory))
    return memory


@check("dispatch/streams_in_flight")
def _streams(rig: Rig) -> None:
    """They share their views, with each other and with a plain run that comes between."""
    job = _job(rig)
    *streams, plain = (rig.own(rig.device.record(job)) for _ in range(3))
    landings = [_landing(rig), None]
    for trip in range(3):
        calls = [_Call(rig, landing) for landing in landings[:: (-1) ** trip]]
        for recording, call in zip(streams, calls, strict=True):
            recording.stream(call.inputs, call.outputs)
            call.inputs[0][:] = 0
        between = _Call(rig)
        plain.run(between.inputs, between.outputs)
        between.judge("a run between streams")
        for recording, call in zip(streams, calls, strict=True):
            recording.collect(call.outputs)
            call.judge("a stream")
    streams[0].stream(between.inputs, between.outputs)
    streams[0].collect([np.empty(0, np.uint8)] * 3)


@check("dispatch/lazy_outputs")
def _lazy(rig: Rig) -> None:
    """A run whose outputs cannot be made leaves the recording as good as before."""
    recording, landing = rig.own(rig.device.record(_job(rig))), _landing(rig)

    def refuse() -> list[np.ndarray]:
        raise MemoryError

    for call in (_Call(rig), _Call(rig, landing)):
        with suppress(MemoryError):
            recording.run_lazily(_Call(rig).inputs, refuse)
        unmade = [call.outputs]
        recording.run_lazily(call.inputs, unmade.pop)
        call.judge("a lazy run")


@check("dispatch/private_transfers")
def _private(rig: Rig) -> None:
    """Two recordings of one job, whose views are a few bytes short of what its kernel binds."""
    row, doubled = output(1001, dtype=np.int32), output(1001, dtype=np.int32)
    code = "args.dst.Write(2 * args.src.Read(i), i);"
    dispatch = rig.dispatch(per_index(1001, code, src=replace(row, access=Access.READ), dst=doubled))
    up, down = (replace(rig.place_of(each), size=4004) for each in (row, doubled))
    job = Job((up,), (dispatch,), (down,), frozenset([up, down]))
    recordings, rows = [rig.own(rig.device.record(job)) for _ in range(2)], rig.random(2, 1001, dtype=np.int32) >> 1
    for recording, each in zip(recordings, rows, strict=True):
        recording.submit([raw(each)])
    got = np.zeros_like(rows)
    for recording, each in zip(recordings, got, strict=True):
        recording.collect([raw(each)])
    assert_close(got, 2 * rows)


@check("dispatch/private_flag")
def _flag(rig: Rig) -> None:
    """What is uploaded comes back, unless the kernel writes there."""
    asked, flag = output(1, dtype=np.int32), output(1, dtype=np.int32)
    code = "if (args.src.Read(i) > 0) args.dst.Write(args.src.Read(i), i);"
    dispatch = rig.dispatch(per_index(1, code, src=replace(asked, access=Access.READ), dst=flag))
    up, both = (replace(rig.place_of(each), size=4) for each in (asked, flag))
    recording = rig.own(rig.device.record(Job((up, both), (dispatch,), (both,), frozenset([up, both]))))
    for given, start, wanted in ((0, 0, 0), (7, 0, 7), (0, 0, 0), (0, 5, 5)):
        got = np.ones(1, np.int32)
        recording.run([raw(np.array([each], np.int32)) for each in (given, start)], [raw(got)])
        require(got[0] == wanted, f"a word that goes both ways came back as {got[0]}, not {wanted}")


@check("dispatch/pinned_memory")
def _pinned(rig: Rig) -> None:
    recording, landings = rig.own(rig.device.record(_job(rig))), [_landing(rig), _landing(rig)]
    for landing in (*landings, None, landings[0]):
        call = _Call(rig, landing)
        recording.run(call.inputs, call.outputs)
        call.judge("a run")
    require((landings[0][len(call.outputs[1]) :] == POISON).all(), "a download wrote past its array")
    later = _Call(rig, landings[1])
    recording.submit(later.inputs)
    recording.collect(later.outputs)
    later.judge("a submission")
    call.judge("an earlier result")

    memory = aligned_memory(4 * _LENGTH)
    with suppress(UnsupportedError):
        pin = rig.own(rig.device.pin(memory))
        call = _Call(rig, memory)
        recording.run(call.inputs, call.outputs)
        pin.release()
        call.judge("a result whose memory is no longer pinned")
    call = _Call(rig, memory)
    recording.run(call.inputs, call.outputs)
    call.judge("a run after a release")
