"""Checks of compiling, recording and replaying."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ...backend.interfaces import Job, Program, Recording
from ...codegen.kernel import Kernel
from ...descriptors import Access, TensorDescriptor
from ...errors import DeviceError, UnsupportedError
from ..compare import assert_close, require
from .registry import Absent, check
from .rig import Rig, output, per_index, raw, tensor

_SIZE = 1 << 12


def _step(src: TensorDescriptor, dst: TensorDescriptor, add: int = 1) -> Kernel:
    """Mirrors as it adds, so that each work group needs what a distant one wrote."""
    src, dst = replace(src, access=Access.READ), replace(dst, access=Access.WRITE)
    return per_index(_SIZE, f"args.dst.Write(args.src.Read({_SIZE - 1} - i) + {add}, i);", src=src, dst=dst)


def _row() -> TensorDescriptor:
    return output(_SIZE, dtype=np.int32)


def _numbers(rig: Rig) -> np.ndarray:
    return rig.random(_SIZE, dtype=np.int32) >> 1


def _job(rig: Rig, steps: int, program: Program | None = None) -> Job:
    """Uploads a row, takes it to and fro between two buffers, and downloads it."""
    rows = [_row(), _row()]
    program = program or rig.compile([rig.source(_step(rows[0], rows[1]))])[0]
    path = [rows[k % 2] for k in range(steps + 1)]
    dispatches = tuple(rig.dispatch(_step(*pair), program, barrier=k > 0) for k, pair in enumerate(pairwise(path)))
    return Job((rig.place_of(path[0]),), dispatches, (rig.place_of(path[-1]),))


def _expect(recording: Recording, numbers: np.ndarray, steps: int) -> None:
    got = np.zeros_like(numbers)
    recording.run([raw(numbers)], [raw(got)])
    assert_close(got, numbers[:: (-1) ** steps] + steps, name=f"a row after {steps} dispatches")


@check("dispatch/barriers_and_replay")
def _barriers(rig: Rig) -> None:
    recording = rig.own(rig.device.record(_job(rig, 25)))
    for _ in range(3):
        _expect(recording, _numbers(rig), 25)


@check("dispatch/batch_side_by_side")
def _side_by_side(rig: Rig) -> None:
    numbers = _numbers(rig)
    src, rows = tensor(numbers), [_row() for _ in range(3)]
    kernels = [_step(src, row, add) for add, row in enumerate(rows)]
    programs = rig.compile([rig.source(kernel) for kernel in kernels])
    rig.run(*(rig.dispatch(*pair, barrier=False) for pair in zip(kernels, programs, strict=True)))
    for add, row in enumerate(rows):
        assert_close(rig.result(row), numbers[::-1] + add, name=f"the result of program {add} of a batch")


@check("dispatch/folded_grid")
def _folded(rig: Rig) -> None:
    """More work groups than one axis takes fold into two, with some to spare."""
    numbers, dst = _numbers(rig), _row()
    rig.run(rig.dispatch(_step(tensor(numbers), dst), max_work_groups=13))
    assert_close(rig.result(dst), numbers[::-1] + 1)


@check("dispatch/split_submission")
def _split(rig: Rig) -> None:
    job = _job(rig, 7)
    dispatches = tuple(replace(each, flush=k in (0, 2, 3, 6)) for k, each in enumerate(job.dispatches))
    recording = rig.own(rig.device.record(replace(job, dispatches=dispatches)))
    for _ in range(2):
        _expect(recording, _numbers(rig), 7)


@check("dispatch/two_recordings_in_flight")
def _in_flight(rig: Rig) -> None:
    job = _job(rig, 2)
    recordings = [rig.own(rig.device.record(job)) for _ in range(2)]
    sent, reused = [_numbers(rig), _numbers(rig)], np.empty(_SIZE, np.int32)
    for recording, numbers in zip(recordings, sent, strict=True):
        reused[:] = numbers
        recording.submit([raw(reused)])
    reused[:] = 0
    got = [np.zeros(_SIZE, np.int32) for _ in recordings]
    for recording, result in zip(recordings, got, strict=True):
        recording.collect([raw(result)])
    assert_close(got, [numbers + 2 for numbers in sent], name="recording")


@check("dispatch/order_of_submissions")
def _order(rig: Rig) -> None:
    """One recording sees what another left, and `read` and `write` wait for both."""
    job, numbers = _job(rig, 2), _numbers(rig)
    (row,) = job.uploads
    recordings = [rig.own(rig.device.record(Job((), job.dispatches, ()))) for _ in range(3)]
    row.buffer.write(row.offset, _numbers(rig))
    recordings[0].submit([])
    row.buffer.write(row.offset, numbers)
    for recording in recordings[1:]:
        recording.submit([])
    got = np.zeros_like(numbers)
    row.buffer.read(row.offset, got)
    for recording in recordings:
        recording.collect([])
    assert_close(got, numbers + 4, name="a buffer that was read after two submissions")


@check("dispatch/threads")
def _threads(rig: Rig) -> None:
    (program,) = rig.compile([rig.source(_step(_row(), _row()))])

    def work(numbers: np.ndarray) -> None:
        recording = rig.own(rig.device.record(_job(rig, 3, program)))
        for trip in range(10):
            _expect(recording, numbers + trip, 3)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [_numbers(rig) for _ in range(3)]))


@check("dispatch/compile_error")
def _compile_error(rig: Rig) -> None:
    good = rig.source(_step(_row(), _row()))
    bad = rig.source(per_index(1, "args.dst.Write(no_such_name, i);", dst=_row()))
    try:
        rig.compile([good, bad])
    except DeviceError:
        _expect(rig.own(rig.device.record(_job(rig, 1))), _numbers(rig), 1)
    else:
        raise AssertionError("a kernel with an undeclared name compiled without a DeviceError")


@check("dispatch/binaries")
def _binaries(rig: Rig) -> None:
    source = rig.source(_step(_row(), _row()))
    (fresh,) = rig.compile([source])
    require(not fresh.from_binary, "a program that was compiled from text has from_binary set")
    binary = fresh.binary()
    if not binary:
        raise Absent("the backend keeps no binaries")
    restored, refused = rig.compile([replace(source, binary=binary), replace(source, binary=b"not a binary" * 8)])
    require(restored.from_binary, "the backend does not take back its own binary")
    require(not refused.from_binary, "a program whose binary was nonsense has from_binary set")
    for program in (restored, refused):
        _expect(rig.own(rig.device.record(_job(rig, 1, program))), _numbers(rig), 1)


@check("dispatch/profile")
def _profile(rig: Rig) -> None:
    recording = rig.own(rig.device.record(_job(rig, 3)))
    _expect(recording, _numbers(rig), 3)
    try:
        times = recording.profile()
    except UnsupportedError as error:
        raise Absent(str(error)) from error
    require(len(times) == 3 and all(0 <= time < math.inf for time in times), f"3 dispatches have the times {times}")
    _expect(recording, _numbers(rig), 3)


@check("release/twice")
def _release_twice(rig: Rig) -> None:
    job = _job(rig, 1)
    recording = rig.own(rig.device.record(job))
    _expect(recording, _numbers(rig), 1)
    resources = [recording, job.dispatches[0].program, job.uploads[0].buffer]
    if rig.info.max_textures:
        resources.append(rig.own(rig.device.create_texture(rig.random(1, 2, 4))))
    for resource in resources:
        resource.release()
    # A second release must not free what has since been given the same handle.
    later = rig.own(rig.device.record(_job(rig, 2)))
    for resource in resources:
        resource.release()
    _expect(later, _numbers(rig), 2)
