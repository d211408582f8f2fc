"""Whatever code does with a run-time size, its result holds wherever the guards do."""

import functools
import math

import numpy as np
import pytest

from litegpu.graph.sizes import MARK, Size, at_most, baked, divides, evaluate, larger, tracing, typical, varies


@functools.cache
def remembered(n):
    return n * 3 + 1


ARITHMETIC = [
    lambda n: -(-n * 5 // 4) + 100 % n,
    lambda n: math.prod([n, 6, n]) // n - sum([n, 2]),
    lambda n: (n << 2 | 1) & 0xF0 >> 1,
    lambda n: divmod(n, 3)[1] + divmod(50, n)[0] + abs(7 - n) + larger(n, 9),
    lambda n: f"{n * 2} and {[n]}",
]
BRANCHES = [
    lambda n: 4 if n % 4 == 0 else 1,
    lambda n: min(n, 9) + max(n % 3, 1),
    lambda n: n.bit_length(),
    lambda n: isinstance(n, int) and bool(n - 5),
    lambda n: sorted([n, 7, 12])[0],
]
CONVERSIONS = [
    lambda n: len(range(n)) + len([0] * n) + len("ab" * n),
    lambda n: n in {5, 6},
    lambda n: int(n / 3 + 0.5 * n + n**2),
    lambda n: int(np.prod([n, 2])) + int(np.int64(2) * n) + np.zeros(n).size + int((np.arange(20) < n).sum()),
    lambda n: math.gcd(n, 12),
    lambda n: repr([np.int32([2]) * n, np.float32([1]) / n, np.float32(3) - n]),
    lambda n: f"{n:03d}" + baked(f"{n + 9}"),
    remembered,
]


def traced(function, size):
    """The result for each size up to 40, or None where the guards fail."""
    with tracing() as trace:
        result = function(trace.inputs([(1, size)], [(0, 1)])[0][1])
    found = {}
    for other in range(1, 41):
        values = evaluate(list(trace.rows), [(1, other)])
        if values is not None and type(result) is str:
            found[other] = MARK.sub(lambda mark, values=values: str(values[int(mark[1])]), result)
        elif values is not None:
            found[other] = values[result.row] if type(result) is Size else result
    return found


@pytest.mark.parametrize("function", ARITHMETIC + BRANCHES + CONVERSIONS)
def test_results_are_those_of_plain_numbers(function):
    for size in range(1, 21):
        found = traced(function, size)
        assert size in found and found == {other: function(other) for other in found}


@pytest.mark.parametrize("function", ARITHMETIC)
def test_arithmetic_holds_for_the_whole_bucket(function):
    assert list(traced(function, 5)) == list(range(1, 17))


def test_a_branch_holds_for_the_sizes_that_take_it():
    assert traced(BRANCHES[0], 8) == dict.fromkeys([4, 8, 12, 16], 4)


def test_what_is_the_same_for_all_sizes_is_a_plain_number():
    with tracing() as trace:
        ((_, n),) = trace.inputs([(1, 20)], [(0, 1)])
        assert not varies(n * 64 % 4, n * 6 // n) and n * 64 // 64 is n
        assert divides(4, n * 8) and not divides(4, n)
        assert (typical(n * 2), at_most(n * 2)) == (90, 256)
    assert evaluate(list(trace.rows), [(1, 127)])
    assert not any(evaluate(list(trace.rows), [shape]) for shape in [(1, 129), (2, 127), (1, 127, 1)])
