"""Loops that gather their results, as TensorFlow's converter writes them, stay on the device."""

import numpy as np
import pytest
from delegated import one_backend

import litegpu
from litegpu.testing import GraphBuilder, assert_close, quantization
from litegpu.testing.cases.control import call, counts_to_limit


def written(b, items, index, item, step=1, rows=1):
    """The converter's form of `items[index] = item`."""

    def bounds(first, rest):
        first, others = b.op("RESHAPE", first, [1]), [rest] * (items.rank - 1)
        return b.op("CONCATENATION", first, others, axis=0) if others else first

    head = b.op("SLICE", items, [0] * items.rank, bounds(index, -1), shape=items.shape)
    tail = b.op("SLICE", items, bounds(b.op("ADD", index, step), 0), [-1] * items.rank, shape=items.shape)
    row = b.op("RESHAPE", item, [rows, *items.shape[1:]])
    return b.op("CONCATENATION", head, row, tail, axis=0, shape=items.shape)


@pytest.mark.parametrize(("shape", "quant"), [((5, 2, 3), None), ((5,), None), ((5, 6), quantization(0.1, 3))])
def test_a_loop_that_fills_a_list(shape, quant, backend):
    def body(b, count, limit, items, source):
        return [b.op("ADD", count, 1), limit, written(b, items, count, b.op("GATHER", source, count)), source]

    b = GraphBuilder()
    lists = [b.input((b.random(*shape) * 30).astype(np.int8 if quant else np.float32), quant) for _ in "ab"]
    data = b.build(call(b, "WHILE", [counts_to_limit, body], b.constant(0), b.input(3), *lists)[2])
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        assert_close(model(*b.samples), [np.concatenate([b.samples[1][:3], b.samples[0][3:]])], 0)


@one_backend
def test_an_index_outside_a_list_of_any_length(backend):
    b = GraphBuilder()
    data = b.build(written(b, b.input(b.random(4, 3), signature=(-1, 3)), b.input(0), b.input(b.random(3))))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for length in (4, 6, 7):
            items, item = b.random(length, 3), b.random(3)
            assert_close(model(items, length - 1, item), [np.concatenate([items[:-1], [item]])], 0)
            with pytest.raises(litegpu.InputError, match=f"outside 0 to {length - 1}"):
                model(items, length, item)


@one_backend
@pytest.mark.parametrize(("step", "rows"), [(0, 1), (2, 1), (1, 2)])
def test_what_changes_the_length_is_no_write(step, rows, backend):
    b = GraphBuilder()
    data = b.build(written(b, b.input(b.random(5, 3)), b.input(1), b.input(b.random(rows * 3)), step, rows))
    with litegpu.load(data, backend=backend) as model:
        items, _, item = b.samples
        assert_close(model(*b.samples), [np.concatenate([items[:1], item.reshape(rows, 3), items[1 + step :]])], 0)
