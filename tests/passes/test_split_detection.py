"""An SSD's usual post-processing runs on the device."""

import numpy as np
import pytest
from reference import run_litert

import litegpu
from litegpu.ops import OPS
from litegpu.ops.detection import POSTPROCESS
from litegpu.testing import assert_close
from litegpu.testing.cases import CASES


@pytest.mark.parametrize("half", [False, True])
def test_the_host_gets_only_the_detections(backend, half):
    data, inputs = CASES["detection_of_computed_scores"].make()
    # Halves would round these differences away.
    scores = next(array for array in inputs if array.shape[-1] == 5)
    scores += np.random.default_rng(0).uniform(0, 1e-5, scores.shape).astype(np.float32)
    with litegpu.load(data, backend=backend, precision_loss_allowed=half) as model:
        assert_close(model(*inputs), run_litert(data, inputs), 1e-6)
        (replay,) = model._runner.latest.replays
        assert sum(view.size for view in replay.job.downloads) == 4 * (6 * 12 + 1)
        assert model.report.cpu_ops == []


def test_a_registered_implementation_still_gets_every_score(monkeypatch, backend):
    data, inputs = CASES["detection_of_computed_scores"].make()
    seen, want = [], run_litert(data, inputs)
    monkeypatch.setitem(OPS, POSTPROCESS, OPS[POSTPROCESS])
    litegpu.register_op(
        "TFLite_Detection_PostProcess",
        lambda arrays, options: seen.append(arrays[1].shape) or want,
        shapes=lambda shapes, options: [array.shape for array in want],
    )
    with litegpu.load(data, backend=backend) as model:
        assert_close(model(*inputs), want)
    assert seen == [(1, 60, 5)]
