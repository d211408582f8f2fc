"""Buffer objects: device buffers, textures and pinned staging memory."""

from __future__ import annotations

from contextlib import suppress
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np
import pyopencl as cl

from litegpu.plugin import Buffer, Texture

from .api import check, handle, hold, let_go, lib, translated
from .queue import Queue


class ClBuffer(Buffer):
    def __init__(self, queue: Queue, size: int) -> None:
        self.size, self._queue = size, queue
        with translated(f"allocate {size} bytes"):
            self.memory: Any = hold(cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(size, 4)))
        try:
            # Drivers allocate on first use, which would report a full device in the middle of a run.
            self._transfer(lib.clEnqueueWriteBuffer, 0, np.zeros(4, np.uint8), f"allocate {size} bytes")
        except BaseException:
            self.release()
            raise

    def write(self, offset: int, data: np.ndarray) -> None:
        self._transfer(lib.clEnqueueWriteBuffer, offset, data, "write to a buffer")

    def read(self, offset: int, out: np.ndarray) -> None:
        self._transfer(lib.clEnqueueReadBuffer, offset, out, "read a buffer")

    def _transfer(self, function: Any, offset: int, array: np.ndarray, action: str) -> None:
        if not array.flags.c_contiguous:
            raise ValueError("a buffer is copied to and from contiguous arrays only")
        if not array.nbytes:
            return
        span = c_size_t(offset), c_size_t(array.nbytes), c_void_p(array.ctypes.data)
        with self._queue.lock:
            # The copy blocks, so that the driver never outlives the array; on an idle queue that is brief.
            self._queue.drain()
            check(function(self._queue.handle, handle(self.memory), True, *span, 0, None, None), action)

    def release(self) -> None:
        let_go(self.memory)
        self.memory = None


class ClTexture(Texture):
    def __init__(self, context: cl.Context, texels: np.ndarray) -> None:
        channel = cl.channel_type.HALF_FLOAT if texels.dtype == np.float16 else cl.channel_type.FLOAT
        height, width, _ = texels.shape
        with translated(f"create a texture of {width} by {height}"):
            self.memory: Any = cl.create_image(
                context,
                cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR,
                cl.ImageFormat(cl.channel_order.RGBA, channel),
                shape=(width, height),
                hostbuf=np.ascontiguousarray(texels),
            )
        hold(self.memory)

    def release(self) -> None:
        let_go(self.memory)
        self.memory = None


class Staging:
    """Host memory that the driver has pinned, so that the device copies to and from it directly."""

    def __init__(self, queue: Queue, size: int, own: np.ndarray | None = None) -> None:
        self._queue = queue
        source = cl.mem_flags.ALLOC_HOST_PTR if own is None else cl.mem_flags.USE_HOST_PTR
        with translated(f"allocate {size} bytes of staging memory"), queue.lock:
            memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | source, size, own)
            queue.drain()
            access: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: Any = cl.enqueue_map_buffer(queue.wrapper, memory, access, 0, (size,), np.dtype(np.uint8))
        self.bytes: np.ndarray = hold(mapped[0])

    def release(self) -> None:
        # The unmapping is queued, so copies that an interrupt left in flight still find their memory.
        mapping: Any = self.bytes.base
        let_go(self.bytes)
        with suppress(cl.Error):
            mapping.release()
            self._queue.wrapper.flush()
