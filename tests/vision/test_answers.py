"""Classes, embeddings, masks and boxes."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from reference import run_litert
from support.vision_models import UNIT, colour_map, colours, fixed, labelled_colours, red_finder, redness, spots

import litegpu
from litegpu import InputError, ModelError, vision
from litegpu.testing import GraphBuilder
from litegpu.testing.describing import flatbuffer, labelled_output, with_metadata

RAW = {"mean": 0, "scale": 255}
PLAIN = np.full((10, 20, 3), (51, 204, 102), np.uint8)


def scored(found):
    return [(each.label, round(each.score, 3)) for each in found]


def boxes(result):
    return [[round(edge, 1) for edge in each.box] for each in result.detections]


def test_classes(load_on_each):
    task = load_on_each(labelled_colours())
    assert (task.kind, task.labels) == ("classification", ("red", "green", "blue"))
    assert scored(task(PLAIN).classes) == [("green", 0.8), ("blue", 0.4), ("red", 0.2)]


def test_keywords_for_classes(load):
    assert scored(load(colours(), max_results=1, **RAW)(PLAIN).classes) == [("class 1", 0.8)]
    assert scored(load(colours(), labels=list("rgb"), threshold=0.3, **RAW)(PLAIN).classes) == [("g", 0.8), ("b", 0.4)]
    assert scored(load(labelled_colours(), activation="softmax")(PLAIN).classes)[0] == ("green", 0.451)
    with pytest.raises(InputError, match="2 labels, but the model scores 3"):
        load(colours(), labels=["a", "b"], **RAW)


def calibrating(transform, lines, threshold=None):
    units = [{0: np.uint8(2), 1: {0: np.int8(transform), 1: np.float32(0.05)}}]
    units += [{0: np.uint8(3), 1: {0: np.float32(threshold)}}] if threshold else []
    return {4: units, 6: [{0: "calibration.txt", 2: np.int8(4)}]}, {"calibration.txt": lines}


@pytest.mark.parametrize(("transform", "value"), [(0, 0.2), (1, np.log(0.2)), (2, np.log(0.2 / 0.8))])
def test_score_calibration(load, transform, value):
    """Green has no line, and blue is below its least score."""
    output, files = calibrating(transform, "0.9,2,3\r\n\r\n1,1,1,0.5\r\n")
    found = load(with_metadata(colours(), UNIT, [output], files))(PLAIN).classes
    assert [each.index for each in found] == [0, 1, 2]
    assert [each.score for each in found] == pytest.approx([0.9 / (1 + np.exp(-2 * value - 3)), 0.05, 0.05], abs=1e-5)


def test_the_files_threshold_and_a_damaged_calibration(load):
    output, files = calibrating(0, "1,1,0\n\n\n", threshold=0.1)
    assert len(load(with_metadata(colours(), UNIT, [output], files))(PLAIN).classes) == 1
    with pytest.raises(ModelError, match="line 2"):
        load(with_metadata(colours(), UNIT, [output], {"calibration.txt": "1,1,0\nnone\n1,1,0"}))


def test_embeddings(load):
    task = load(with_metadata(colours(), UNIT, [{0: "feature vector"}]))
    assert task.kind == "embedding" and task(PLAIN).embedding == pytest.approx([0.2, 0.8, 0.4], 1e-4)
    b = GraphBuilder()
    inner = b.op("MEAN", b.input(b.random(1, 8, 8, 3)), [1, 2])
    task = load(b.build(b.op("SOFTMAX", inner)), output=inner.name, **RAW)
    assert task(PLAIN).embedding == pytest.approx([0.2, 0.8, 0.4], 1e-4)


def patches():
    frame, classes = np.zeros((97, 131, 3), np.uint8), np.zeros((97, 131), np.uint8)
    frame[10:50, 20:70, 0], frame[60:90, 80:120, 1] = 255, 255
    classes[10:50, 20:70], classes[60:90, 80:120] = 1, 2
    return frame, classes


@pytest.mark.parametrize("planar", [False, True])
def test_masks_by_argmax(load_on_each, planar):
    frame, want = patches()
    task = load_on_each(colour_map(planar))
    result = task(frame)
    assert (task.kind, result.mask.dtype, result.mask_labels) == (
        "segmentation",
        np.uint8,
        ("background", "red", "green"),
    )
    assert np.mean(result.mask != want) < 0.06
    for rotation in (90, 180):
        assert np.mean(task(frame, rotation=rotation).mask != want) < 0.06
    cropped = task(frame, crop=(0, 0, 60, 97)).mask
    assert cropped[30, 59] == 1 and not cropped[:, 60:].any()


def test_masks_by_threshold_and_soft_ones(load):
    frame = np.full((33, 47, 3), 102, np.uint8)
    assert not load(redness())(frame).mask.any()
    assert (load(redness(), threshold=0.3)(frame).mask == 1).all()
    assert (load(redness(), soft=True)(frame).mask == 102).all()
    sigmoid = with_metadata(redness(), UNIT, custom={"SEGMENTER_METADATA": flatbuffer({0: np.int8(1)})})
    assert (load(sigmoid, soft=True)(frame).mask == round(255 / (1 + np.exp(-0.4)))).all()
    shares = np.exp([4, 3.2, 3.2])
    assert (load(colour_map(), soft=True)(frame).mask == round(255 * shares[1:].sum() / shares.sum())).all()
    frame, want = patches()
    assert np.mean(load(colour_map(), fit="letterbox")(frame).mask != want) < 0.06


def test_a_model_that_picks_its_own_classes(load):
    b = GraphBuilder()
    model = b.build(b.op("ARG_MAX", b.input(b.random(1, 8, 8, 3)), 3, dtype=np.int32, output_type=np.int32))
    frame = np.zeros((40, 40, 3), np.uint8)
    frame[:, :20, 0] = frame[:, 20:, 2] = 255
    assert set(load(model, **RAW)(frame).mask.ravel()) == {0, 2}


def test_weighted_boxes_in_a_letterboxed_frame(load_on_each):
    """A cell is 8 pixels of this frame. The second subject fills two, whose boxes merge."""
    task = load_on_each(red_finder())
    result = task(spots((16, 24), (88, 56), (96, 56)))
    assert (task.kind, scored(result.detections)) == ("detection", [("face", 0.953)] * 2)
    assert boxes(result) == [[4, 12, 36, 44], [80, 44, 112, 76]]
    assert result.detections[1].keypoints[:2] == pytest.approx(np.array([[88, 60], [104, 60]]), abs=1e-3)
    assert task(spots()).detections == []
    assert boxes(task(spots((0, 0)))) == [[0, 0, 20, 20]]
    turned = task(spots((16, 25)), rotation=90).detections[0]
    assert turned.keypoints[:2] == pytest.approx(np.array([[20, 36], [20, 20]]), abs=1e-3)


ANCHORS = np.array([[0.25, 0.5, 0.2, 0.4], [0.26, 0.5, 0.2, 0.4], [0.75, 0.25, 0.1, 0.1]], np.float32)
# y, x, height and width.
ENCODINGS = [[[0, 0, 0, 0], [0, 0, 0, 0], [10, -8, 5 * np.log(2), 0]]]
LOGITS = [[[2, -9], [-9, 1], [-9, 3]]]
DECODED = [[120, 25, 140, 45], [30, 30, 70, 70]]


def test_anchors_from_the_metadata_or_from_keywords(load):
    frame, model = np.zeros((100, 200, 3), np.uint8), fixed(LOGITS, ENCODINGS)
    anchors = [dict(enumerate(anchor)) for anchor in ANCHORS]
    decoding = dict(enumerate(np.float32([8, 10, 4, 5]), 6)) | {10: np.True_, 11: np.True_}
    custom = {"DETECTOR_METADATA": flatbuffer({1: {0: {0: anchors}}, 2: decoding})}
    described = with_metadata(
        model, UNIT, [labelled_output(name="score"), {0: "location"}], {"labels.txt": "cat\ndog"}, custom
    )
    result = load(described)(frame)
    assert (scored(result.detections), boxes(result)) == ([("dog", 0.953), ("cat", 0.881)], DECODED)
    assert boxes(load(model, anchors=ANCHORS, box_scales=(8, 10, 4, 5), **RAW)(frame)) == DECODED
    assert len(load(described, overlap=0.95)(frame).detections) == 3
    with pytest.raises(InputError, match="pass anchors= and box_scales="):
        load(model, **RAW)
    with pytest.raises(InputError, match=r"pass box_scales=\."):
        load(model, anchors=ANCHORS, **RAW)
    with pytest.raises(InputError, match=r"\[3, 4\]"):
        load(model, anchors=ANCHORS[:2], box_scales=(1, 1, 1, 1), **RAW)


def test_a_face_detectors_own_options(load):
    grid = {4: np.float32(0.5), 5: np.float32(0.5), 6: np.int32([4]), 7: np.float32([1]), 8: np.True_}
    decoding = {4: np.int32(4), 5: np.int32(6), 6: np.int32(2), 12: np.True_, 13: np.True_}
    options = flatbuffer({1: grid, 2: decoding | dict.fromkeys(range(7, 11), np.float32(128))})
    model = with_metadata(red_finder(), UNIT, custom={"FACE_DETECTOR_METADATA": options})
    assert boxes(load(model)(spots((16, 24)))) == [[12, 20, 28, 36]]


@pytest.mark.parametrize(("unit", "boxes_last"), [(1, True), (32, True), (1, False)])
def test_yolos_head(load, unit, boxes_last):
    """Boxes of one class suppress each other, and those of two do not."""
    rows = np.zeros((21, 6))
    rows[:4] = [[16, 16, 8, 4, 0.9, 0.1], [16, 16, 8, 4.2, 0.8, 0], [16, 16, 8, 4, 0, 0.7], [28, 12, 2, 2, 0.2, 0]]
    rows[:, :4] /= unit
    task = load(fixed([rows.T if boxes_last else rows], shape=(1, 3, 32, 32)), labels=["cat", "dog"], **RAW)
    result = task(np.zeros((160, 320, 3), np.uint8))
    assert (scored(result.detections), boxes(result)) == ([("cat", 0.9), ("dog", 0.7)], [[120, 60, 200, 100]] * 2)


def test_a_models_own_boxes_by_the_metadatas_names(load):
    found = {
        "score": [[0.9, 0.2, 0.8]],
        "location": [[[0.1, 0.2, 0.5, 0.6]] * 3],
        "number of detections": [2],
        "category": [[1, 0, 0]],
    }
    outputs = [{0: name} for name in found]
    outputs[1] |= {3: {0: np.uint8(3), 1: {0: np.uint32([0, 1, 2, 3])}}}
    calibration, files = calibrating(0, "\n1,0,0")
    outputs[0] |= calibration
    result = load(with_metadata(fixed(*found.values()), UNIT, outputs, files))(np.zeros((100, 200, 3), np.uint8))
    assert (scored(result.detections), boxes(result)) == ([("class 1", 0.5)], [[20, 20, 100, 60]])


def test_an_ssd_stays_on_the_device_and_gives_litert_s_boxes(load_on_each):
    b = GraphBuilder()
    cells = b.op("CONV_2D", b.input(b.random(1, 8, 8, 3)), b.random(8, 1, 1, 3), b.random(8))
    encodings, logits = b.op("SPLIT", 2, b.op("RESHAPE", cells, [1, 64, 8]), num_splits=2)
    anchors = np.concatenate([b.rng.uniform(0.3, 0.7, (64, 2)), np.full((64, 2), 0.2)], axis=1)
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.1}
    options |= {"nms_iou_threshold": 0.3} | dict.fromkeys(("y_scale", "x_scale", "h_scale", "w_scale"), 10.0)
    name, options = "CUSTOM:TFLite_Detection_PostProcess", bytes(flexbuffers.Dumps(options))
    model = b.build(
        *b.op(name, encodings, b.op("LOGISTIC", logits), anchors, dtype=[np.float32] * 4, custom_options=options)
    )
    frame = b.rng.integers(0, 256, (8, 8, 3), np.uint8)
    corners, classes, scores, _ = run_litert(model, [frame[None] / np.float32(255)])
    found = load_on_each(model, threshold=0, **RAW)(frame).detections
    assert [each.index for each in found] == classes[0].tolist()
    assert np.allclose([each.score for each in found], scores[0], atol=1e-5)
    assert np.allclose([each.box for each in found], 8 * corners[0][:, [1, 0, 3, 2]], atol=1e-4)


def test_a_kind_that_the_file_does_not_tell():
    with pytest.raises(InputError, match="pass kind="):
        vision.load(fixed([[1, 2]], [[1, 2, 3]]), **RAW)


def test_without_a_gpu(monkeypatch):
    monkeypatch.setenv("LITEGPU_DISABLE", "vk,cl,gl")
    monkeypatch.delenv("LITEGPU_BACKEND", raising=False)
    with (
        pytest.warns(litegpu.FallbackWarning),
        vision.load(red_finder()) as finder,
        vision.load(colour_map()) as mapper,
    ):
        assert finder.report.device is None
        assert [boxes(result) for result in finder.map([spots((16, 24))])] == [[[4, 12, 36, 44]]]
        assert np.mean(mapper(litegpu.to_device(patches()[0])).mask != patches()[1]) < 0.06
