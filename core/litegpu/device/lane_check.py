"""Tries `lanes_mad` on a device. A plugin may have to take a driver's layout of fragments on trust."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np

from ..backend.interfaces import Device, Dispatch, Job, ProgramSource
from ..backend.shader import Binding, Shader
from ..descriptors import Access, DataType, GPUBufferDescriptor
from ..errors import DeviceError

_SHADER = Shader(
    (
        Binding("halves", GPUBufferDescriptor(DataType.UINT32, Access.READ, 4)),
        Binding("sums", GPUBufferDescriptor(DataType.FLOAT32, Access.READ_WRITE, 4)),
    ),
    (),
    "",
    """\
uvec4 a = READ_BUFFER(halves, LOCAL_ID);
uvec4 b = READ_BUFFER(halves, 32 + LOCAL_ID);
vec4 c = READ_BUFFER(sums, LOCAL_ID);
WRITE_BUFFER(sums, LOCAL_ID, lanes_mad(c, a, b.x, b.y));""",
    32,
)


def _by_lanes(matrix: np.ndarray) -> np.ndarray:
    """Each lane's pair from every eight by eight square, those of one column of squares first."""
    rows, columns = matrix.shape
    return matrix.reshape(rows // 8, 8, columns // 8, 4, 2).transpose(1, 3, 2, 0, 4).reshape(32, -1)


def lanes_multiply(device: Device) -> bool:
    a, b, c = (np.random.default_rng(seed).integers(-9, 10, (16, 16 if seed == 0 else 8)) for seed in range(3))
    halves = np.stack([_by_lanes(a), np.tile(_by_lanes(b.T), 2)]).astype(np.float16)
    sums, got = _by_lanes(c).astype(np.float32), np.zeros((32, 4), np.float32)
    try:
        (program,) = device.compile([ProgramSource(_SHADER, device.dialect.program(_SHADER))])
    except DeviceError:
        return False
    with ExitStack() as cleanup:
        cleanup.callback(program.release)
        views = []
        for array in (halves, sums):
            buffer = device.allocate(array.nbytes)
            cleanup.callback(buffer.release)
            buffer.write(0, array)
            views.append(buffer.view(0, array.nbytes))
        recording = device.record(Job((), (Dispatch(program, tuple(views), (1, 1), True),), (views[1],)))
        cleanup.callback(recording.release)
        recording.run([], [got.reshape(-1).view(np.uint8)])
    return np.array_equal(got, _by_lanes(c + a @ b))
