"""Strings, hash tables and random numbers run on the CPU, and the report says why."""

import numpy as np
import pytest
from reference import LiteRT, run_litert

import litegpu
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases.control import subgraph

LABELS = np.array([b"cat", b"", "caf\u00e9".encode(), b"dog"], object)


def reasons(model):
    return {op.op: op.reason for op in model.report.cpu_ops}


def listed(arrays):
    return [array.tolist() for array in arrays]


def test_labels_are_gathered_for_scores_from_the_gpu(backend):
    b = GraphBuilder()
    data = b.build(
        b.op("GATHER", LABELS, b.op("ARG_MAX", b.input(b.random(9, 4)), 1, dtype=np.int32, output_type=np.int32))
    )
    with litegpu.load(data, backend=backend) as model:
        assert listed(model(*b.samples)) == listed(run_litert(data, b.samples))
        assert reasons(model) == {"GATHER": "a GPU holds no strings"}
    with pytest.raises(litegpu.UnsupportedError, match="holds no strings"):
        litegpu.load(data, backend=backend, cpu_fallback=False)


def test_strings_are_moved_and_compared(backend):
    b = GraphBuilder()
    x = b.input(LABELS[[3, 2, 2, 0]])
    grid = b.op("TILE", b.op("RESHAPE", x, [2, 2]), [2, 1])
    outputs = [
        b.op("SLICE", grid, [1, 0], [2, 2]),
        b.op("GATHER_ND", grid, [[3, 1]]),
        b.op("FILL", [2], LABELS[0, ...]),
    ]
    outputs += [b.op("SHAPE", grid, dtype=np.int32, out_type=np.int32), b.op("EQUAL", x, LABELS, dtype=bool)]
    data = b.build(*outputs)
    with litegpu.load(data, backend=backend) as model:
        assert listed(model(*b.samples)) == listed(run_litert(data, b.samples))
        assert model(["cat", "x", "caf\u00e9", "Dog"])[-1].tolist() == [True, False, True, False]


def table(b, number, keys, values):
    types = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
    return b.op("HASHTABLE", dtype=object, table_id=number, **types)


def test_a_vocabulary_in_both_directions(backend):
    words, ids = LABELS[[0, 2, 3, 0]], np.array([2, 0, 2**40, 1])

    def fill(b):
        for number, pair in enumerate([(words, ids), (ids, words), (words[:1], ids[:1])]):
            b.op("HASHTABLE_IMPORT", table(b, number % 2, *pair), *pair, shape=[])
        return []

    b = GraphBuilder()
    b.op("CALL_ONCE", subgraphs=[subgraph(fill, [])], shape=[])
    found = b.op(
        "HASHTABLE_FIND", table(b, 0, words, ids), b.input(LABELS.reshape(2, 2)), np.array([-1]), dtype=np.int64
    )
    back = b.op("HASHTABLE_FIND", table(b, 1, ids, words), found, np.array([b"?"], object))
    data = b.build(found, back, b.op("HASHTABLE_SIZE", table(b, 0, words, ids), dtype=np.int64))
    want = listed(run_litert(data, b.samples))
    assert want[0] == [[2, -1], [0, 2**40]]
    with litegpu.load(data, backend=backend) as model:
        for _ in range(2):
            assert listed(model(*b.samples)) == want
            model.reset()
        assert listed(model([["cat", ""], ["caf\u00e9", "dog"]])) == want
        assert reasons(model) == dict.fromkeys(["HASHTABLE_FIND", "HASHTABLE_SIZE"], "hash tables stay on the CPU")


def test_lookup_in_sorted_keys(backend):
    b = GraphBuilder()
    wanted, keys = b.input([7, -3, 8, 99, -50]), [-3, 0, 7, 20]
    rows = b.op("HASHTABLE_LOOKUP", wanted, keys, b.random(4, 3), dtype=[np.float32, np.uint8])
    data = b.build(*rows, *b.op("HASHTABLE_LOOKUP", wanted, keys, LABELS, dtype=[object, np.uint8]))
    with litegpu.load(data, backend=backend) as model:
        assert listed(model(*b.samples)) == listed(run_litert(data, b.samples))


def draws(b, **seeds):
    logits = b.input([[0, 1, -np.inf, 0.5], [2, np.nan, 0, 1]])
    floats = [
        b.op("RANDOM_UNIFORM", [3, 7], dtype=np.float32, **seeds),
        b.op("RANDOM_STANDARD_NORMAL", [5, 4], dtype=np.float32, **seeds),
    ]
    return b.build(*floats, b.op("MULTINOMIAL", logits, 25, dtype=np.int64, **seeds))


def test_seeded_draws_are_litert_s_call_after_call(backend):
    b = GraphBuilder()
    data = draws(b, seed=1234, seed2=-7)
    with litegpu.load(data, backend=backend) as model:
        for _ in range(2):
            judge = LiteRT(data)
            for _ in range(3):
                assert_close(model(*b.samples), judge(b.samples), 1e-5)
            model.reset()
        assert set(reasons(model).values()) == {"random numbers are drawn on the CPU"}


def test_unseeded_draws_differ_between_calls_and_models(backend):
    b = GraphBuilder()
    data = draws(b)
    with litegpu.load(data, backend=backend) as first, litegpu.load(data, backend=backend) as second:
        results = [model(*b.samples) for model in (first, first, second)]
    assert len({array.tobytes() for arrays in results for array in arrays}) == 9


@pytest.mark.parametrize(("algorithm", "length"), [("THREEFRY", 2), ("PHILOX", 2), ("DEFAULT", 3)])
def test_random_bits(algorithm, length, backend):
    b = GraphBuilder()
    state, outputs = b.input(np.array([2**63 + 12345, 2**32 - 2, 77][:length], np.uint64)), []
    for dtype in (np.uint32, np.int64):
        forms = {"shape": [(length,), (3, 5)], "dtype": [np.uint64, dtype]}
        state, bits = b.op("STABLEHLO_RNG_BIT_GENERATOR", state, algorithm=algorithm, **forms)
        outputs += [state, bits]
    data = b.build(*outputs)
    with litegpu.load(data, backend=backend) as model:
        assert listed(model(*b.samples)) == listed(run_litert(data, b.samples))
