"""CUDA tensors by DLPack. Where there is no CUDA, host memory plays its part."""

import ctypes
import gc

import numpy as np
import pytest
from support.models import dense, expected, lookup, sample

import litegpu
from litegpu.device import dlpack
from litegpu.plugin import register_backend, unregister_backend
from litegpu.testing import assert_close
from litegpu.testing.limited import LimitedDevice, WrapperPlugin

X = sample()


class CudaTensor:
    """Like PyTorch's."""

    def __init__(self, array, ordinal=0):
        self.array, self.ordinal = array, ordinal

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        tensor = dlpack._Tensor.from_address(dlpack._pointer_in(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = dlpack.CUDA, self.ordinal
        return capsule

    def __array__(self, *arguments, **options):
        raise TypeError("use .cpu() first")

    def cpu(self):
        return self.array


class SharingDevice(LimitedDevice):
    waits = 0

    def __init__(self, inner, info):
        super().__init__(inner, type(info)(**{**vars(info), "shares_cuda_memory": True}))

    def allocate_shared(self, size):
        buffer, mirror = self.allocate(size), np.zeros(size, np.uint8)

        def wait():
            SharingDevice.waits += 1

        buffer.cuda_place, buffer.show = lambda: (0, mirror.ctypes.data), lambda: buffer.read(0, mirror)
        buffer.copy_from_cuda = lambda at, count: buffer.write(0, np.frombuffer(ctypes.string_at(at, count), np.uint8))
        buffer.wait_for_cuda = wait
        return buffer


@pytest.fixture
def sharing(backend):
    yield register_backend(WrapperPlugin(backend, "sharing", {}, SharingDevice))
    unregister_backend("sharing")


def seen_by_cuda(array):
    tensor = dlpack.dense_tensor(array)
    for buffer in array._context.pool.lent:
        buffer.show()
    size = int(np.prod(tensor.shape)) * tensor.dtype.itemsize
    return np.frombuffer(ctypes.string_at(tensor.address, size), tensor.dtype).reshape(tensor.shape)


def test_tensors_go_in_and_out_without_the_host(sharing):
    with litegpu.load(dense(), backend=sharing) as model:
        (y,) = model.on_device(CudaTensor(sample(batch=3)[1:]))
        assert (model.report.bytes_up, model.report.bytes_down, model.report.notes) == (0, 0, [])
        assert y.__dlpack_device__() == (dlpack.CUDA, 0)
        assert_close([seen_by_cuda(y)], [expected(sample(batch=3)[1:])], 1e-5)
        waits = SharingDevice.waits
        model.on_device(y)
        assert SharingDevice.waits > waits


def test_memory_that_cuda_had_is_used_again_only_after_one_wait(sharing):
    with litegpu.load(dense(), backend=sharing) as model:
        x = litegpu.to_device(X, backend=sharing)
        for given in (x, CudaTensor(X), x):
            seen_by_cuda(model.on_device(x)[0])
            before = SharingDevice.waits
            kept = model.on_device(given), model.on_device(x)
            assert SharingDevice.waits == before + 1
            del kept


def test_no_capsule_is_given_for_a_failed_call(sharing):
    with litegpu.load(lookup(), backend=sharing) as model, pytest.raises(litegpu.InputError, match="GATHER"):
        model.on_device(np.int32([0, 99, 1]))[0].__dlpack__()


def test_a_capsule_keeps_its_memory_from_being_used_again(sharing):
    array = litegpu.to_device(CudaTensor(X), backend=sharing)
    context, tensor = array._context, dlpack.dense_tensor(array)
    array.close()
    assert not context.pool.dropped
    del tensor
    gc.collect()
    assert len(context.pool.dropped) == 1


@pytest.mark.parametrize("dtype", [np.int64, np.float16, np.uint8, np.bool_])
def test_each_type_keeps_its_own_width_for_cuda(sharing, dtype):
    values = np.arange(8).astype(dtype)
    array = litegpu.to_device(CudaTensor(values), backend=sharing)
    np.testing.assert_array_equal(seen_by_cuda(array), values, strict=True)


@pytest.mark.parametrize(
    "tensor", [CudaTensor(np.asfortranarray(X)), CudaTensor(X.astype(np.float64)), CudaTensor(X, ordinal=1)]
)
def test_what_cannot_be_shared_goes_through_the_host_with_a_note(sharing, tensor):
    with litegpu.load(dense(), backend=sharing) as model:
        assert_close([model.on_device(tensor)[0].numpy()], [expected(X)], 1e-5)
        assert "'x' went through the host" in model.report.notes[0]


@pytest.mark.parametrize("call", ["__call__", "on_device"])
def test_without_the_capability_all_goes_through_the_host(backend, call):
    register_backend(WrapperPlugin(backend, "apart", {"shares_cuda_memory": False}, LimitedDevice))
    try:
        with litegpu.load(dense(), backend="apart") as model:
            (y,) = getattr(model, call)(CudaTensor(X))
            assert_close([np.from_dlpack(y)], [expected(X)], 1e-5)
            assert "went through the host" in model.report.notes[0]
    finally:
        unregister_backend("apart")


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_real_card_is_shared(library):
    xp = pytest.importorskip(library)
    if library == "torch" and not xp.cuda.is_available():
        pytest.skip("PyTorch has no CUDA here")
    place = {"device": "cuda"} if library == "torch" else {}
    with litegpu.load(dense(), backend="vk") as model:
        # CUDA makes each input just before the call.
        results = [xp.from_dlpack(model.on_device(xp.asarray(sample(seed), **place) * 1)[0]) for seed in range(50)]
        assert (model.report.bytes_up, model.report.bytes_down, model.report.notes) == (0, 0, [])
    assert_close([np.float32(y.tolist()) for y in results], [expected(sample(seed)) for seed in range(50)], 1e-5)
    large = np.arange(1 << 20, dtype=np.float32)
    np.testing.assert_array_equal(litegpu.to_device(xp.asarray(large, **place) * 1, backend="vk").numpy(), large)
