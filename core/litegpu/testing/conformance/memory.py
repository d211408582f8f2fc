"""Checks of buffers, views and textures."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...backend.interfaces import Job
from ...descriptors import Access, DataType, GPUImage2DDescriptor, GPUObjectDescriptor, GPUResources
from ...errors import UnsupportedError
from ...graph import Constant
from ...parallel import in_parallel
from ..compare import assert_close, require
from .registry import check, needs
from .rig import POISON, Rig, output, per_index, raw, tensor

# What OpenGL ES 3.1 guarantees; the kernels count on no more.
_MINIMUMS = {"max_work_group_size": 128, "shared_memory_bytes": 16384, "max_storage_buffers": 4}


@check("buffers/info")
def _info(rig: Rig) -> None:
    info, listed = rig.info, rig.context.entry.info
    require((info.name, info.kind) == (listed.name, listed.kind), "the open device is not the one that was listed")
    for field, least in _MINIMUMS.items():
        require(getattr(info, field) >= least, f"GpuInfo.{field} must be {least} or more")
    require(info.offset_alignment.bit_count() == 1, "GpuInfo.offset_alignment must be a power of two")


@check("buffers/write_and_read")
def _write_and_read(rig: Rig) -> None:
    for size in (4, 1000, min(5 << 20, rig.info.max_buffer_bytes)):
        buffer, data = rig.own(rig.device.allocate(size)), rig.random(size, dtype=np.uint8)
        require(buffer.size == size, f"a buffer of {size} bytes says that it has {buffer.size}")
        buffer.write(0, data)
        assert_close(rig.contents(buffer), data, name=f"a buffer of {size} bytes")


@check("buffers/ranges_of_any_array")
def _ranges(rig: Rig) -> None:
    buffer, want = rig.poisoned(256), np.full(256, POISON, np.uint8)
    for offset, data in ((4, rig.random(3, 5)), (200, rig.random(2, 7, dtype=np.float16))):
        want[offset : offset + data.nbytes] = raw(data)
        data.flags.writeable = False
        buffer.write(offset, data)
        back = np.zeros_like(data)
        buffer.read(offset, back)
        assert_close(back, data, 0, name=f"what was written at {offset}")
    assert_close(rig.contents(buffer), want, name="the buffer around two writes")


@check("buffers/shared_with_cuda")
def _shared_with_cuda(rig: Rig) -> None:
    source, target = (rig.own(rig.device.allocate_shared(256)) for _ in range(2))
    data, want = rig.random(256, dtype=np.uint8), np.full(256, POISON, np.uint8)
    source.write(0, data)
    target.write(0, want)
    assert_close(rig.contents(source), data, name="a buffer from allocate_shared")
    try:
        _, address = source.cuda_place()
    except UnsupportedError:
        address = 0
    require(rig.info.shares_cuda_memory or not address, "it has cuda_place, but GpuInfo.shares_cuda_memory is off")
    if address:
        target.copy_from_cuda(address + 16, 101)
        target.wait_for_cuda()
        want[:101] = data[16:117]
    assert_close(rig.contents(target), want, name="a buffer that CUDA copied to")


@check("buffers/constants")
def _constants(rig: Rig) -> None:
    values, step = rig.random(8, 1024, dtype=np.int32), 4096
    buffer = rig.own(rig.device.allocate_constants(values.nbytes))
    writes = (partial(buffer.write, at * step, row) for at, row in enumerate(values))
    in_parallel(writes, threads=1 if rig.info.shares_gl_buffers else 4)
    src, dst = tensor(values.ravel()), output(values.size, dtype=np.int32)
    rig.places[src.view.storage] = buffer.view(0, values.nbytes)
    rig.run(per_index(values.size, "args.dst.Write(args.src.Read(i), i);", src=src, dst=dst))
    assert_close(rig.result(dst), values.ravel(), name="a buffer from allocate_constants")


@check("buffers/views_of_one_buffer")
def _views(rig: Rig) -> None:
    """As in the arena: one dispatch reads some ranges of a buffer and writes another."""
    a, b = rig.random(12, dtype=np.int32), rig.random(12, dtype=np.int32)
    args = {"a": tensor(a), "dst": output(12, dtype=np.int32), "b": tensor(b)}
    step = max(rig.info.offset_alignment, 64)
    arena, want = rig.poisoned(5 * step), np.full(5 * step, POISON, np.uint8)
    for slot, (argument, data) in enumerate(zip(args.values(), (a, a ^ b, b), strict=True), start=1):
        rig.places[argument.view.storage] = arena.view(slot * step, 48)
        want[slot * step : slot * step + 48] = raw(data)
    arena.write(step, a)
    arena.write(3 * step, b)
    rig.run(per_index(12, "args.dst.Write(args.a.Read(i) ^ args.b.Read(i), i);", **args))
    assert_close(rig.contents(arena), want, name="a buffer with three views")


@check("buffers/transfers_of_a_job")
def _transfers(rig: Rig) -> None:
    inputs = [rig.random(size, dtype=np.uint8) for size in (1, 64, 1001)]
    views = tuple(rig.place(np.zeros_like(data)) for data in inputs)
    views = tuple(v.buffer.view(v.offset, -(-data.size // 4) * 4) for v, data in zip(views, inputs, strict=True))
    outputs = [np.zeros_like(data) for data in reversed(inputs)]
    rig.own(rig.device.record(Job(views, (), views[::-1]))).run(inputs, outputs)
    assert_close(outputs[::-1], inputs, name="download")
    for view, data in zip(views, inputs, strict=True):
        everything = rig.contents(view.buffer)
        assert_close(everything[view.offset : view.offset + data.size], data, name="an upload")
        outside = np.delete(everything, slice(view.offset, view.offset + view.size))
        require((outside == POISON).all(), "an upload wrote outside its view")


@check("buffers/as_many_as_declared")
def _many(rig: Rig) -> None:
    values = rig.random(min(rig.info.max_storage_buffers, 64) - 1, 5, dtype=np.int32)
    sources, dst = {f"in{k}": tensor(row) for k, row in enumerate(values)}, output(*values.shape, dtype=np.int32)
    code = "\n".join(f"args.dst.Write(args.{name}.Read(i), {k}, i);" for k, name in enumerate(sources))
    rig.run(per_index(5, code, dst=dst, **sources))
    assert_close(rig.result(dst), values)


class _Image(GPUObjectDescriptor):
    """A texture of several rows, with `Read(x, y)`."""

    def __init__(self, texels: np.ndarray) -> None:
        self.value, self._type = Constant.of(texels), DataType(texels.dtype.name)

    def get_gpu_resources(self) -> GPUResources:
        return GPUResources(images2d={"tex2d": GPUImage2DDescriptor(self._type, Access.READ)})

    def perform_selector(self, selector: str, args: Sequence[str], template_args: Sequence[str] = ()) -> str:
        return f"READ_IMAGE(@tex2d, {args[0]}, {args[1]})"


def _texels(dtype: str, rig: Rig) -> None:
    needs(rig.info.max_textures, "textures")
    # Devices may flush subnormal halves to zero.
    flushed = float(np.finfo(dtype).smallest_normal)
    # An odd width, and the greatest one.
    images = [rig.random(3, 5, 4, dtype=dtype), rig.random(1, rig.info.max_texture_size, 4, dtype=dtype)]
    for texels in images:
        height, width, _ = texels.shape
        dst = output(*texels.shape)
        code = f"args.dst.Write4(args.image.Read(i % {width}, i / {width}), 4 * i);"
        rig.run(per_index(height * width, code, image=_Image(texels), dst=dst))
        assert_close(rig.result(dst), texels.astype(np.float32), 0, atol=flushed, name=f"a {width}x{height} texture")


for _dtype in ("float32", "float16"):
    check(f"textures/{_dtype}")(partial(_texels, _dtype))
