"""Large outputs, which the device may write straight into memory that is used again."""

import numpy as np
import pytest
from conftest import BACKENDS
from support.child import script

import litegpu
from litegpu.backend import copy
from litegpu.testing import GraphBuilder

X = np.arange(1 << 17, dtype=np.float32).reshape(256, -1)


@pytest.fixture
def model(backend):
    b = GraphBuilder()
    x = b.input(X)
    with litegpu.load(b.build(b.op("NEG", x), b.op("GREATER", x, 9.0, dtype=bool)), backend=backend) as model:
        yield model


@pytest.mark.parametrize(
    "part", [lambda y: y, lambda y: y[3:].T[::2], lambda y: memoryview(y[1]), lambda y: np.from_dlpack(y)]
)
def test_no_later_call_changes_any_part_that_is_kept(model, part):
    kept = [part(model(X + step)[0]) for step in range(24)]
    for _ in range(6):
        model(-X)
    model.close()
    for step, each in enumerate(kept):
        np.testing.assert_array_equal(each, part(-(X + step)))


def test_results_are_ordinary_arrays(model):
    y, above = model(X)
    assert type(y) is np.ndarray and y.flags.writeable and y.flags.c_contiguous
    np.testing.assert_array_equal(above, X > 9, strict=True)
    assert model(y, out=[y, above])[0] is y
    np.testing.assert_array_equal(y, X, strict=True)


def test_a_loop_pins_little_and_closing_frees_it(model, nothing_left_over):
    alive, counts = model._engine.context.alive, []
    before = set(alive)
    for step, (y, _) in enumerate(model.map(X + step for step in range(12))):
        np.testing.assert_array_equal(y, -(X + step))
        counts.append(len(alive))
    kept = [model(X) for _ in range(40)]
    assert max(counts[6:]) == max(counts[:6]) and len(alive - before) <= 4 * len(kept[0])
    model.close()
    assert alive <= before


@pytest.mark.parametrize("size", [(3 << 19) + 1, (9 << 20) - 4097])
def test_threads_copy_every_byte_and_no_more(monkeypatch, size):
    monkeypatch.setattr(copy, "_MOST_THREADS", 4)
    source = np.random.default_rng(0).integers(1, 256, size, np.uint8)
    for room in (size - 5, size + 5) * 5:
        target = np.zeros(room + 1, np.uint8)
        copy.copy_bytes(target[:room], source)
        end = min(room, size)
        assert np.array_equal(target[:end], source[:end]) and not target[end:].any()


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each != "gl"], indirect=True)
def test_the_host_copies_no_large_output_where_memory_can_be_pinned(model, backend, monkeypatch):
    if model.report.device.kind == "integrated":
        pytest.skip("an integrated GPU's memory is the host's")
    sizes = []
    monkeypatch.setattr(
        f"litegpu_{backend}.dispatch.copy_bytes", lambda dst, src: sizes.append(len(src)) or copy.copy_bytes(dst, src)
    )
    results = [model(X), *model.map([X])]
    assert all(np.array_equal(y, -X) for y, _ in results) and sizes.count(X.nbytes) == len(results)


def test_parent_and_child_keep_their_own_results(backend):
    source = """
        import os, numpy as np
        from litegpu.testing import GraphBuilder
        b, x = GraphBuilder(), np.ones(1 << 17, np.float32)
        model = litegpu.load(b.build(b.op("NEG", b.input(x))))
        (y,), (told, tell) = model(x), os.pipe()
        if not (child := os.fork()):
            os.read(told, 1)
            os._exit(int((y != -1).any()))
        y[:] = 0
        model(2 * x, out=[y])
        os.write(tell, b".")
        print(set(y.tolist()), os.waitpid(child, 0)[1])
    """
    assert script(source, backend) == ["{-2.0} 0"]
