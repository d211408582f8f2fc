"""Constants as recipes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from litegpu.graph import Constant, Dequantized, Tensor

SHAPE = (4, 1, 6, 8)


def factorised(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


@given(st.data())
@settings(derandomize=True, deadline=None, max_examples=300)
def test_rearranging_a_dequantised_constant_rearranges_its_real_values(data):
    rng = np.random.default_rng(0)
    table = [data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])) for size in SHAPE]
    stored, scale, zero = rng.integers(-8, 8, SHAPE, np.int8), rng.integers(1, 9, table) / 8, rng.integers(-8, 8, table)
    symmetric, stretch = data.draw(st.booleans()), np.ones(np.array(SHAPE) // table)
    want = (stored - (0 if symmetric else np.kron(zero, stretch))) * np.kron(scale, stretch)
    value = Dequantized(Constant.of(stored), Constant.of(scale), None if symmetric else Constant.of(zero), 4)
    for step in data.draw(st.lists(st.sampled_from(["reshape", "transpose", "pad", "join"]), max_size=4)):
        if step == "reshape":
            shape = factorised(data.draw, want.size)
            value, want = value.reshape(shape), want.reshape(shape)
        elif step == "transpose":
            order = data.draw(st.permutations(range(want.ndim)))
            value, want = value.transpose(order), want.transpose(order)
        elif step == "pad":
            widths = [(0, data.draw(st.integers(0, 1))) for _ in want.shape]
            value, want = value.pad(widths), np.pad(want, widths)
        else:
            axis = data.draw(st.integers(0, want.ndim - 1))
            value, want = value.join([value], axis), np.concatenate([want, want], axis)
    assert value.shape == want.shape and value.peak >= np.abs(want).max()
    np.testing.assert_array_equal(value.array(), want.astype(np.float32), strict=True)


def test_keys_follow_the_bytes_and_what_is_done_to_them():
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    first, twin = Constant.of(values), Constant.of(values.copy())
    assert first.key == twin.transpose((1, 0)).reshape((1, 4, 3)).transpose((0, 2, 1)).key
    others = [Constant.of(values + 1), Constant.of(values.view(np.int32)), first.astype(np.float16)]
    others += [first.transpose((1, 0)), first.reshape((4, 3)).transpose((1, 0)), first.part(0, 1, 2)]
    assert len({each.key for each in [first, *others]}) == 7


def test_a_long_chain_needs_no_recursion():
    one = value = Constant.of(np.ones(4, np.float32))
    for _ in range(5000):
        value = value.arithmetic("+", one)
    assert value.array().tolist() == [5001] * 4 and value.key != one.key


def test_a_tensor_takes_and_gives_arrays():
    tensor = Tensor("t", (2,), np.dtype(np.int32), None, np.array([1, 2], np.int32))
    assert tensor.like(data=tensor.data * 2).data.tolist() == [2, 4] and not tensor.like(data=None).is_constant
    tensor.data = None
    assert tensor.data is None and tensor.value is None
