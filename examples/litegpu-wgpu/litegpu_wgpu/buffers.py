"""Step 3: device memory.

A model has a few large buffers: an arena for its tensors, and one for its constants. The core cuts them
into views, which are only offsets and sizes, so there is nothing to write for those.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import wgpu

from litegpu.plugin import Buffer, DeviceError

# Any thread may call any method. wgpu holds writes back until the next submission, whoever makes it,
# so one thread at a time talks to it.
_lock = threading.RLock()


@contextmanager
def device_errors() -> Iterator[None]:
    """Surrounds every use of wgpu, and turns its failures into the one error that litegpu's users catch."""
    try:
        with _lock:
            yield
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise DeviceError(f"wgpu: {error}") from error


class WgpuBuffer(Buffer):
    def __init__(self, device: wgpu.GPUDevice, size: int) -> None:
        self.size = size
        self._queue = device.queue
        with device_errors():
            self.handle = device.create_buffer(size=size, usage="STORAGE | COPY_SRC | COPY_DST")

    def write(self, offset: int, data: np.ndarray) -> None:
        # The queue copies `data` at once, and keeps the write behind all that has been submitted.
        with device_errors():
            self._queue.write_buffer(self.handle, offset, as_bytes(data))

    def read(self, offset: int, out: np.ndarray) -> None:
        with device_errors():
            as_bytes(out)[:] = np.frombuffer(self._queue.read_buffer(self.handle, offset, out.nbytes), np.uint8)

    def release(self) -> None:
        with device_errors():
            self.handle.destroy()


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
