"""WHERE on the device, against LiteRT."""

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.testing import GraphBuilder, assert_close, quantization


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 1, 4, 5), np.float32), ((70, 90), bool), ((9,), np.int64), ((2, 5), np.int8), ((0, 3), bool)],
)
def test_any_number_of_results_without_another_compile(shape, dtype, backend):
    b = GraphBuilder()
    x = b.input(np.zeros(shape, dtype), quantization(0.5, 3) if dtype == np.int8 else None)
    data = b.build(b.op("WHERE", x, dtype=np.int64, shape=(1, len(shape))))
    truths = {np.float32: [np.nan, 1e-30, -2], np.int64: [2**32, -1]}.get(dtype, [3, 1])
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        compiled = set()
        for share in (1, 0.5, 0.1, 0):
            inputs = [np.where(b.rng.random(shape) < share, b.rng.choice(truths, shape), -0.0).astype(dtype)]
            assert_close(model(*inputs), run_litert(data, inputs))
            compiled.add(model.report.programs_compiled)
        assert len(compiled) == 1
