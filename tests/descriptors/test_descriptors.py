"""Descriptors, the shared constant buffer and in-place fusion, without a device. Conformance runs them on one."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from litegpu import InputError
from litegpu.codegen.kernel import Kernel
from litegpu.codegen.selectors import resolve
from litegpu.codegen.slots import parse
from litegpu.descriptors import (
    Access,
    BufferDescriptor,
    DataType,
    GPUBufferDescriptor,
    GPUImage2DDescriptor,
    GPUResources,
    LinearStorageType,
    MemoryType,
    SelectorError,
    TensorLinearDescriptor,
)
from litegpu.device.shared_buffer import SharedBufferData
from litegpu.kernels.toolkit.context import Lowering
from litegpu.plugin import Buffer, GpuInfo
from litegpu.testing.conformance.rig import output, tensor

TEXTURE = LinearStorageType.TEXTURE_2D


def info(**fields):
    return GpuInfo(name="made up", kind="discrete", driver_version="", **fields)


def linear(*args, count=5, aligned_size=0, **fields):
    descriptor = TensorLinearDescriptor(*args, **fields)
    descriptor.upload_linear_data(np.arange(1, count + 1), aligned_size)
    return descriptor


@pytest.mark.parametrize("element_type", [DataType.FLOAT32, DataType.FLOAT16])
@pytest.mark.parametrize(("count", "aligned_size", "size"), [(1, 0, 1), (4, 0, 1), (5, 0, 2), (5, 2, 2), (5, 4, 4)])
def test_linear_data_is_padded_with_zeros_to_whole_vectors(count, aligned_size, size, element_type):
    descriptor = linear(element_type=element_type, count=count, aligned_size=aligned_size)
    assert descriptor.data.dtype == element_type.dtype
    assert descriptor.data.ravel().tolist() == [*range(1, count + 1)] + [0] * (4 * size - count)
    descriptor.release()
    assert descriptor.data is None
    assert descriptor.size == descriptor.scalars()["length"] == size


def test_linear_refuses_too_small_a_size_and_other_types():
    with pytest.raises(InputError, match="5 values need an aligned_size of 2 or more, not 1"):
        linear(aligned_size=1)
    with pytest.raises(InputError, match="float32 or float16, not int32"):
        linear(element_type=DataType.INT32)


def test_linear_declares_a_length_and_a_buffer_or_a_texture():
    buffer = GPUBufferDescriptor(DataType.FLOAT32, Access.READ, 4)
    assert linear().get_gpu_resources() == GPUResources(["length"], buffers={"buffer": buffer})
    constant = GPUBufferDescriptor(DataType.FLOAT32, Access.READ, 4, MemoryType.CONSTANT, 2)
    assert linear(memory_type=MemoryType.CONSTANT).get_gpu_resources().buffers == {"buffer": constant}
    image = GPUImage2DDescriptor(DataType.FLOAT16, Access.READ)
    assert linear(TEXTURE, DataType.FLOAT16).get_gpu_resources() == GPUResources(["length"], images2d={"tex2d": image})


@pytest.mark.parametrize(
    ("limits", "count", "storage_type", "memory_type"),
    [
        ({"max_textures": 4, "max_texture_size": 8}, 32, TEXTURE, MemoryType.GLOBAL),
        ({"max_textures": 4, "max_texture_size": 8}, 33, LinearStorageType.BUFFER, MemoryType.GLOBAL),
        ({"max_constant_buffers": 4, "max_constant_bytes": 64}, 16, LinearStorageType.BUFFER, MemoryType.CONSTANT),
        ({"max_constant_buffers": 4, "max_constant_bytes": 64}, 17, LinearStorageType.BUFFER, MemoryType.GLOBAL),
    ],
)
def test_what_fits_no_texture_or_constant_buffer_goes_in_a_global_one(limits, count, storage_type, memory_type):
    descriptor = Lowering(info(**limits)).linear(np.ones(count))
    assert (descriptor.storage_type, descriptor.memory_type) == (storage_type, memory_type)


def resolved(code, descriptor):
    shader, _ = resolve(Kernel("test", parse(code), {"x": descriptor, "n": 7}, 1, 1), 65535)
    return shader.body.splitlines()[-1]


FLOATS = np.zeros((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("descriptor", "call", "primitive"),
    [
        (linear(), "args.x.Length()", "2"),
        (linear(), "args.x.Read(min(i, args.x.Length() - args.n))", "READ_BUFFER(x_buffer, min(i, 2 - 7))"),
        (linear(), "args.x.GetPtr()[i]", "BUFFER_POINTER(x_buffer)[i]"),
        (linear(TEXTURE), "args.x.Read(i)", "READ_IMAGE(x_tex2d, i, 0)"),
        (BufferDescriptor(FLOATS, 1), "args.x.Read<int>(args.x.Length())", "int(READ_BUFFER(x_buffer, 24))"),
        (tensor(FLOATS), "args.x.Read(args.x.Dim<1>())", "READ_BUFFER(x_buffer, (3))"),
        (tensor(FLOATS), "args.x.Read4(a, b, c)", "READ_BUFFER(x_buffer, ((a) * 12 + (b) * 4 + (c)) >> 2)"),
    ],
)
def test_a_selector_reduces_to_a_primitive_access(descriptor, call, primitive):
    assert resolved(call, descriptor) == primitive


@pytest.mark.parametrize(
    ("descriptor", "call", "words"),
    [
        (linear(), "args.x.Write(v, i)", "TensorLinearDescriptor has no selector Write"),
        (linear(), "args.x.Read()", r"Read takes 1 argument\(s\), not 0"),
        (linear(TEXTURE), "args.x.Read(i, j)", r"Read takes 1 argument\(s\), not 2"),
        (linear(), "args.x.Length(i)", "Length takes 0"),
        (linear(), "args.x.GetPtr(i)", "GetPtr takes 0"),
        (linear(TEXTURE), "args.x.GetPtr()", "GetPtr needs BUFFER storage"),
        (linear(), "args.x.Read<double>(i)", "<double> is not one of"),
        (linear(), "args.y.Read(i)", "no object named y"),
        (linear(), "args.x", "no number named x"),
        (BufferDescriptor(FLOATS), "args.x.Read4(i)", "BufferDescriptor has no selector Read4"),
        (BufferDescriptor(FLOATS), "args.x.Read(i, j)", "takes 1"),
        (tensor(FLOATS), "args.x.Read(i, j)", "takes 1 or 3"),
        (tensor(FLOATS), "args.x.Dim<3>()", "an axis below 3"),
        (tensor(FLOATS), "args.x.Write(v, i)", "needs WRITE access"),
        (output(4), "args.x.Read(i)", "needs READ access"),
        (output(4, dtype=np.float16), "args.x.Write(v, i)", "whole 32-bit words"),
        (output(4, dtype=np.int8), "args.x.Write(v, i)", "whole 32-bit words"),
    ],
)
def test_a_wrong_call_is_an_error(descriptor, call, words):
    with pytest.raises(SelectorError, match=words):
        resolved(call, descriptor)


class HostBuffer(Buffer):
    def __init__(self, size):
        self.size, self.bytes, self.released = size, np.full(size, 0xFF, np.uint8), False

    def write(self, offset, data):
        self.bytes[offset : offset + data.nbytes] = data.view(np.uint8)

    def read(self, offset, out):
        out.view(np.uint8)[:] = self.bytes[offset : offset + out.nbytes]

    def release(self):
        self.released = True


def shared_buffer(**limits):
    device = SimpleNamespace(allocate_constants=HostBuffer)
    context = SimpleNamespace(
        info=info(**limits), device=device, guard=nullcontext, track=lambda each: each, release=HostBuffer.release
    )
    return SharedBufferData(context)


def stored(view, like):
    place, out = view.bind(), np.empty_like(like)
    place.buffer.read(place.offset, out)
    return out.tolist()


@pytest.mark.parametrize(("alignment", "offsets"), [(4, [0, 16, 304]), (64, [0, 64, 384]), (256, [0, 256, 768])])
def test_constants_are_appended_at_the_alignment(alignment, offsets):
    constants = shared_buffer(offset_alignment=alignment)
    assert constants.empty
    arrays = [np.arange(3, dtype=np.int8), np.arange(70, dtype=np.float32), np.ones(5, np.float16)]
    views = [constants.add(array) for array in arrays]
    constants.create_buffers()
    assert [view.bind().offset for view in views] == offsets
    assert len({view.bind().buffer for view in views}) == 1 and not constants.empty
    assert [stored(*pair) for pair in zip(views, arrays, strict=True)] == [array.tolist() for array in arrays]


def test_identical_constants_are_stored_once():
    constants, values = shared_buffer(offset_alignment=16), np.arange(8, dtype=np.float32)
    first = constants.add(values)
    assert constants.add(values.reshape(2, 4).copy()) == first != constants.add(values.reshape(2, 4).T)
    constants.create_buffers()
    assert constants.add(values) == first and constants.nbytes == 64


def test_constants_spill_at_the_size_limit():
    constants = shared_buffer(offset_alignment=256, max_buffer_bytes=512)
    arrays = [np.full(count, count, np.int32) for count in (10, 64, 1, 128)]
    views = [constants.add(array) for array in arrays]
    constants.create_buffers()
    assert [(view.bind().buffer.size, view.offset) for view in views] == [(512, 0), (512, 256), (16, 0), (512, 0)]
    assert [stored(*pair) for pair in zip(views, arrays, strict=True)] == [array.tolist() for array in arrays]


def test_views_own_nothing_and_a_buffer_goes_with_its_last_user():
    constants, values = shared_buffer(), np.ones(4, np.float32)
    constants.add(values, "first")
    constants.create_buffers()
    view = constants.add(values, "second").bind()
    assert not hasattr(view, "release")
    constants.leave("first")
    assert not view.buffer.released
    constants.leave("second")
    assert view.buffer.released and constants.empty
    with pytest.raises(ValueError, match="outside a buffer"):
        view.buffer.view(8, 16)
