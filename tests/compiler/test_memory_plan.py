"""The arena's layout, and the barriers that its reuse calls for."""

from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from litegpu.codegen.kernel import Kernel
from litegpu.compiler import memory_plan
from litegpu.compiler.memory_plan import Usage, plan_memory
from litegpu.compiler.plan import Region
from litegpu.compiler.schedule import barriers, waves
from litegpu.descriptors import Access, DataType, Storage, TensorDescriptor, View

USAGES = st.lists(st.tuples(st.integers(1, 1024), st.integers(0, 12), st.integers(0, 5)), max_size=25)


@given(USAGES, st.sampled_from([16, 256]), st.sampled_from([1024, 1 << 20]))
@settings(derandomize=True, deadline=None)
def test_tensors_alive_together_never_share_bytes(drawn, alignment, limit):
    usages = [Usage(size, first, first + length) for size, first, length in drawn]
    plan = plan_memory(usages, alignment, limit)
    placed = list(zip(usages, plan.places, strict=True))
    for usage, (buffer, offset) in placed:
        assert offset % alignment == 0 and offset + usage.size <= plan.buffer_sizes[buffer] <= limit
    for (a, (buffer, start)), (b, (other_buffer, other_start)) in combinations(placed, 2):
        if buffer == other_buffer and a.first <= b.last and b.first <= a.last:
            assert start + a.size <= other_start or other_start + b.size <= start
    assert plan.nbytes >= plan.peak


@given(USAGES, st.randoms(use_true_random=False))
@settings(derandomize=True, deadline=None)
def test_each_tensor_takes_the_lowest_free_address(drawn, random):
    usages = [Usage(size // 64 + 1, first, first + length) for size, first, length in drawn]
    order = random.sample(range(len(usages)), len(usages))
    nodes = [memory_plan._tree_nodes(usage.first, usage.last, 19) for usage in usages]
    addresses, taken = memory_plan._place(usages, nodes, order, 1 << 20), np.zeros((19, 500), bool)
    for size, first, last, address in ((*usages[index], addresses[index]) for index in order):
        steps = taken[first : last + 1]
        assert address == next(at for at in range(500) if not steps[:, at : at + size].any())
        steps[:, address : address + size] = True


def test_repairs_improve_on_the_greedy_orders(monkeypatch):
    rng = np.random.default_rng(0)
    problems = [
        [Usage(16 * int(rng.integers(1, 50)), step, step + int(rng.integers(1, 6))) for step in range(30)]
        for _ in range(20)
    ]
    repaired = np.array([plan_memory(usages, 16, 1 << 30).nbytes for usages in problems])
    monkeypatch.setattr(memory_plan, "_REPAIRS", 0)
    greedy = np.array([plan_memory(usages, 16, 1 << 30).nbytes for usages in problems])
    assert (repaired <= greedy).all() and (repaired < greedy).any()


def copy(source, target):
    def argument(storage, access):
        return TensorDescriptor(View.whole(storage), (4,), np.dtype(np.float32), "float", access)

    return Kernel("copy", (), {"src": argument(source, Access.READ), "dst": argument(target, Access.WRITE)}, 1, 1)


def test_barriers_follow_bytes_rather_than_tensors():
    a, b, c, d, e = storages = [Storage(name, 4, DataType.FLOAT32) for name in "abcde"]
    kernels = [copy(a, b), copy(c, d), copy(b, e)]
    assert waves(kernels) == [kernels[:2], kernels[2:]]
    places = {storage: Region("arena", 0, 16 * position, 16) for position, storage in enumerate(storages)}
    assert barriers(kernels, places) == [False, False, True]
    # The second kernel now overwrites what the first reads.
    assert barriers(kernels[:2], places | {d: places[a]}) == [False, True]
