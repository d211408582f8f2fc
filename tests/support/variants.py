"""Forces a product onto one kind of variant, also one that only a big GPU would choose."""

import random
from dataclasses import replace

import pytest

from litegpu.compiler import fusion
from litegpu.kernels.product.blocked import DIRECT, STAGED, TILED, Blocking
from litegpu.kernels.product.lanes import Lanes
from litegpu.kernels.product.matrix_units import Fragments
from litegpu.kernels.product.variants import ranked

KINDS = {
    "direct": lambda v: isinstance(v, Blocking) and (v.mode, v.split) == (DIRECT, 1),
    "staged": lambda v: isinstance(v, Blocking) and v.mode == STAGED,
    "staged early": lambda v: isinstance(v, Blocking) and v.early,
    "staged with spare threads": lambda v: isinstance(v, Blocking) and v.spare and v.deep == 1,
    "staged and shared unevenly": lambda v: isinstance(v, Blocking) and v.spare and 1 < v.deep < v.rows * v.vectors,
    "tiled": lambda v: isinstance(v, Blocking) and (v.mode, v.split) == (TILED, 1),
    "split": lambda v: isinstance(v, Blocking) and v.split > 1,
    "matrix": lambda v: isinstance(v, Fragments),
    "lanes": lambda v: isinstance(v, Lanes) and v.deep == 1,
    "deep lanes": lambda v: isinstance(v, Lanes) and v.deep > 1 and v.split == 1,
    "split lanes": lambda v: isinstance(v, Lanes) and v.split > 1,
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))]


def use_variants(monkeypatch, kind, seed):
    def pick(size, info):
        variants = ranked(size, replace(info, kind="discrete"), 100_000)
        return [random.Random(seed).choice([variant for variant in variants if KINDS[kind](variant)])]

    monkeypatch.setattr(fusion, "ranked", pick)
