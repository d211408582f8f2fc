"""Detection post-processing and non-maximum suppression on the device, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from reference import run_litert

import litegpu
from litegpu.ops import OPS
from litegpu.ops.detection import POSTPROCESS
from litegpu.passes import lower
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.cases import CASES
from litegpu.testing.poison import run_poisoned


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


def agrees(b, outputs, backend, calls=None):
    data = b.build(*outputs)
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for inputs in calls or [b.samples]:
            assert_close(run_poisoned(model, inputs), want := run_litert(data, inputs), 1e-5)
            assert_close(run_graph(lower(b.graph(*outputs)), inputs, {}), want, 1e-5)


def scattered(rng, count):
    centres, sizes = rng.random((count, 2)), rng.uniform(0.05, 0.4, (count, 2))
    return np.concatenate([centres, sizes], 1)


def post_processed(b, count, classes, **options):
    options = {"num_classes": classes, "nms_score_threshold": 0.6, "nms_iou_threshold": 0.4} | options
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    inputs = b.input(b.random(1, count, 4)), b.input(b.rng.random((1, count, classes + 1))), scattered(b.rng, count)
    return b.op(POSTPROCESS, *inputs, dtype=[np.float32] * 4, custom_options=bytes(flexbuffers.Dumps(options)))


@pytest.mark.parametrize(
    ("count", "classes", "most", "each", "regular"),
    [
        (700, 30, 100, 100, True),
        (3, 1, 9, 5, True),
        (5, 2, 9, 2, False),
        pytest.param(1917, 90, 100, 100, True, marks=pytest.mark.sweep),
        pytest.param(1917, 90, 25, 3, False, marks=pytest.mark.sweep),
        pytest.param(20000, 2, 50, 1, False, marks=pytest.mark.sweep),
    ],
)
def test_post_processing_at_other_sizes(count, classes, most, each, regular, backend):
    b = GraphBuilder()
    limits = {"max_classes_per_detection": 1 if regular else each, "detections_per_class": each}
    data = b.build(*post_processed(b, count, classes, max_detections=most, use_regular_nms=regular, **limits))
    with litegpu.load(data, backend=backend, cpu_fallback=False) as model:
        for inputs in b.samples, [b.samples[0], b.samples[1] / 2]:
            got, want = run_poisoned(model, inputs), run_litert(data, inputs)
            # LiteRT leaves unused places as it found them.
            used = int(want[3][0]) * limits["max_classes_per_detection"]
            assert_close(
                [each[:, :used] for each in got[:3]] + got[3:], [each[:, :used] for each in want[:3]] + want[3:]
            )
            assert not any(each[:, used:].any() for each in got[:3])


def suppressed(b, boxes, scores, most, *limits):
    types = [np.int32, np.float32, np.int32] if len(limits) == 3 else [np.int32] * 2
    name = f"NON_MAX_SUPPRESSION_V{2 + len(limits)}"
    return b.op(name, b.input(boxes), b.input(scores), most, *map(b.input, limits), dtype=types)


def test_thresholds_that_come_with_each_call(backend):
    b = GraphBuilder()
    outputs = suppressed(b, b.rng.random((300, 4)), b.random(300), 40, 0.5, 0.5, 0.5)
    # A threshold of 1 leaves all to the decay, and under a negative one, negative scores are chosen too.
    limits = [(0.5, 0.5, 0.5), (1, 0.01, 0.3), (0.2, -np.inf, 0), (0.1, -9, 0.5), (0, 0, 0), (0.5, 99, 1)]
    agrees(b, outputs, backend, [[*b.samples[:2], *map(np.array, np.float32(each))] for each in limits])
    with (
        litegpu.load(b.build(*outputs), backend=backend) as model,
        pytest.raises(litegpu.InputError, match="sigma"),
    ):
        model(*b.samples[:4], np.float32(-1))


def test_an_overlap_of_exactly_the_threshold_counts(backend):
    b = GraphBuilder()
    pair = np.float32([[0, 0, 1, 1]] * 2)
    outputs = suppressed(b, pair, [2.0, 1.0], 2, 0.5, 0.0)
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False) as model:
        for inner, outer in np.sort(b.rng.integers(1, 4000, (60, 2)).astype(np.float32)):
            pair[:, 3], overlap = (inner, outer), inner / outer
            counts = [
                model(pair, b.samples[1], each, 0.0)[1] for each in (overlap, np.nextafter(overlap, np.float32(2)))
            ]
            assert counts == [1, 2]


def test_a_box_without_area_and_no_boxes_at_all(backend):
    b = GraphBuilder()
    boxes, scores = [[0.0, 0, 1, 1], [2, 2, 2, 3], [5, 5, 6, 6], [7, 7, 8, 8]], [0.9, 0.8, 0.7, 0.1]
    agrees(b, suppressed(b, boxes, scores, 6, 0.5, 0.5), backend)
    b = GraphBuilder()
    agrees(b, suppressed(b, np.zeros((0, 4)), np.zeros(0), 3, 0.5, 0.5), backend)


def test_a_mask_and_then_a_limit_that_the_graph_works_out(backend):
    b = GraphBuilder()
    boxes, scores, most = b.input(b.rng.random((50, 4))), b.input(b.rng.random(50)), b.input(5)
    kept = b.op("WHERE", b.op("GREATER", scores, 0.5, dtype=bool), dtype=np.int64, shape=(1, 1))
    boxes, scores = b.op("GATHER_ND", boxes, kept), b.op("GATHER_ND", scores, kept)
    found = b.op("NON_MAX_SUPPRESSION_V4", boxes, scores, most, 0.3, 0.0, dtype=[np.int32] * 2, shape=[(1,), ()])
    calls = [[b.samples[0], b.samples[1] * gain, np.array(limit, np.int32)] for gain, limit in [(1, 5), (2, 9), (0, 2)]]
    agrees(b, found, backend, calls)
