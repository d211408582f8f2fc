"""LiteRT's stock interpreter with litegpu's delegate, called as the judge is."""

import numpy as np
import pytest
from conftest import BACKENDS
from reference import LiteRT

import litegpu
from litegpu.kernels.toolkit.registry import KERNELS
from litegpu.litert.graph_reader import COMPOSITE, KEPT_BY_LITERT

# For what does not depend on the plugin.
one_backend = pytest.mark.parametrize("backend", BACKENDS[-1:], indirect=True)


def only_in_litert(b, x):
    """Swaps the two rows of `x` with an operator that has no kernel."""
    assert "HASHTABLE_LOOKUP" not in KERNELS
    return b.op("HASHTABLE_LOOKUP", [7, 3], [3, 7], x, shape=[x.shape, (2,)], dtype=[np.float32, np.uint8])[0]


class Delegated(LiteRT):
    def __init__(self, data, delegate=None, **fields):
        self.delegate = delegate or litegpu.Delegate(**fields)
        super().__init__(data, xnnpack=True, delegates=[self.delegate])

    @property
    def left(self):
        """The operators on the CPU, without those that steer or hold others."""
        return [op.op for op in self.delegate.report.cpu_ops if op.op not in (*KEPT_BY_LITERT, COMPOSITE)]
