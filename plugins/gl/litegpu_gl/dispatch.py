"""A job as a list of prepared GL calls."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import byref, c_uint, c_uint64
from itertools import pairwise

import numpy as np

from litegpu.plugin import BufferView, Job, Recording, copy_bytes

from . import enums as GL
from .api import Step
from .buffers import ImportedBuffer, Staging, buffer_of, create
from .commands import Encoder, barrier_bits
from .context import Context
from .fence import Fence
from .guest import bindings_kept

# Everything that a later job, read or write of ours may do with what a job wrote.
_AFTER_JOB = GL.SHADER_STORAGE_BARRIER_BIT | GL.UNIFORM_BARRIER_BIT | GL.BUFFER_UPDATE_BARRIER_BIT


class GlRecording(Recording):
    """Host copies go through mapped memory on the calling thread, where the context allows."""

    def __init__(self, context: Context, job: Job) -> None:
        self._context = context
        self._job = job
        # A mapping would dangle if the caller destroyed a borrowed context.
        self._mapped = context.gl.buffer_storage and not context.borrowed
        self._uploads = Staging(context, job.uploads if self._mapped else (), download=False)
        self._downloads = Staging(context, job.downloads, download=True)
        self._fence = Fence(context)
        # The device may still be using the staging memory.
        self._busy = False
        bound = [view for dispatch in job.dispatches for view in dispatch.bindings]
        buffers = {view.buffer for view in [*bound, *job.downloads] if isinstance(view, BufferView)}
        self._imported = [buffer for buffer in buffers if isinstance(buffer, ImportedBuffer)]
        create(context, self._prepare, self.release)

    def _prepare(self) -> None:
        gl, dispatches = self._context.gl, self._job.dispatches
        self._uploads.allocate(self._mapped)
        self._downloads.allocate(self._mapped)
        encoder = Encoder(gl)
        self._launches = [encoder.encode(dispatch) for dispatch in dispatches]
        self._bindings_used = encoder.bindings_used
        self._barrier = gl.step("MemoryBarrier", barrier_bits(dispatches))

        # The caller's shaders may write anything before a job, and its commands read anything after.
        borrowed = self._context.borrowed
        self._edge = gl.step("MemoryBarrier", GL.ALL_BARRIER_BITS if borrowed else _AFTER_JOB)
        steps = [self._edge] if borrowed else self._uploads.copies()
        for position, (dispatch, launch) in enumerate(zip(dispatches, self._launches, strict=True)):
            if dispatch.barrier and position:
                steps.append(self._barrier)
            steps += launch
            # The card can start while the rest is being queued. Elsewhere a flush is a system call.
            if gl.nvidia and position % 8 == 3 and position + 4 < len(dispatches):
                steps.append(gl.step("Flush"))
        if dispatches:
            steps.append(self._edge)
        self._steps = steps + self._downloads.copies()

    def submit(self, inputs: Sequence[np.ndarray]) -> None:
        self._context.call(self._submit, self._stage(inputs))

    def collect(self, outputs: Sequence[np.ndarray]) -> None:
        self._fence.wait()
        self._unstage(outputs)

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        if not self._context.call(self._submit_and_poll, self._stage(inputs)):
            self._fence.wait()
        self._unstage(outputs)

    def _stage(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Returns the inputs that are still to be uploaded."""
        if not self._mapped:
            return inputs
        if self._busy and inputs:
            self._fence.wait()
        for place, data in zip(self._uploads.arrays, inputs, strict=True):
            copy_bytes(place, data)
        self._busy = True
        return ()

    def _unstage(self, outputs: Sequence[np.ndarray]) -> None:
        self._busy = False
        if self._mapped:
            for out, place in zip(outputs, self._downloads.arrays, strict=True):
                copy_bytes(out, place)
        elif outputs:
            self._context.call(self._downloads.fetch, outputs)

    def _submit(self, inputs: Sequence[np.ndarray]) -> None:
        for view, data in zip(self._job.uploads, inputs, strict=False):
            buffer_of(view).store(view.offset, np.ascontiguousarray(data[: view.size]))
        with self._state_kept():
            for step in self._steps:
                step()
        self._fence.place()
        self._context.gl.check("starting a job")

    def _submit_and_poll(self, inputs: Sequence[np.ndarray]) -> bool:
        self._submit(inputs)
        return self._fence.poll()

    def _state_kept(self) -> AbstractContextManager[None]:
        if not self._context.borrowed:
            return nullcontext()
        for buffer in self._imported:
            buffer.verify()
        return bindings_kept(self._context.gl, *self._bindings_used)

    def profile(self) -> list[float]:
        gl = self._context.gl
        # A software driver's timestamps follow its rasterizer, not its compute work.
        if gl.software or not gl.timestamps:
            return self._profile_on_host()
        queries = (c_uint * (len(self._launches) + 1))()

        def start() -> None:
            gl.GenQueries(len(queries), queries)
            stamps = [gl.step("QueryCounter", query, GL.TIMESTAMP) for query in queries]
            steps = [stamps[0]]
            for launch, stamp in zip(self._launches, stamps[1:], strict=True):
                steps += [*launch, self._barrier, stamp]
            self._play(steps)

        def nanoseconds() -> list[int]:
            results = [c_uint64() for _ in queries]
            for query, result in zip(queries, results, strict=True):
                gl.GetQueryObjectui64v(query, GL.QUERY_RESULT, byref(result))
            gl.check("timing kernels")
            return [result.value for result in results]

        try:
            self._context.call(start)
            self._fence.wait()
            return [(end - begin) * 1e-9 for begin, end in pairwise(self._context.call(nanoseconds))]
        finally:
            self._context.dispose(lambda: gl.DeleteQueries(len(queries), queries))

    def _profile_on_host(self) -> list[float]:
        self._context.call(self._play, [])
        self._fence.wait()
        times = []
        for dispatch in self._job.dispatches:
            launch = self._context.call(Encoder(self._context.gl).encode, dispatch)
            begin = time.perf_counter()
            self._context.call(self._play, launch)
            self._fence.wait()
            times.append(time.perf_counter() - begin)
        return times

    def _play(self, steps: Sequence[Step]) -> None:
        with self._state_kept():
            for step in (self._edge, *steps, self._edge):
                step()
        self._fence.place()
        self._context.gl.check("timing kernels")

    def release(self) -> None:
        for part in (self._uploads, self._downloads, self._fence):
            self._context.dispose(part.delete)
