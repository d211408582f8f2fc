"""A detector with a landmark model, in pictures and in videos."""

import numpy as np
import pytest
from support.vision_models import RING, UNIT, face_bundle, fixed, red_finder, spot_marker, spots

from litegpu import InputError, ModelError, vision
from litegpu.testing import GraphBuilder
from litegpu.testing.describing import with_metadata, zipped

GREEN = (0, 255, 0)


def centres(result):
    """A square of 8 from pixel 16 has its middle at pixel 19.5."""
    return [(points[:, :2].mean(0) - 3.5).round().tolist() for points in result.landmarks]


def test_each_subject_gets_its_landmarks(load_on_each):
    task = load_on_each(face_bundle())
    result = task(spots((40, 24), (88, 56)))
    assert (task.kind, centres(result)) == ("landmarks", [[40, 24], [88, 56]])
    # The box of 32 pixels grows by half, so each of the model's 32 pixels is one and a half of the frame's.
    points = result.landmarks[0]
    assert np.allclose(points - [*points[:, :2].mean(0), 0], 1.5 * RING, atol=1e-2)
    assert result.detections[0].box == pytest.approx((*points[:, :2].min(0), *points[:, :2].max(0)))
    assert task(spots()).landmarks == []


def test_the_crop_turns_with_the_keypoints(load):
    upended = red_finder(((0, -4), (0, 4), *[(0, 0)] * 4))
    (points,) = load(spot_marker(), detector=upended)(spots((40, 24))).landmarks
    assert np.allclose(points[:, :2] - points[:, :2].mean(0), 1.5 * RING[:, [1, 0]] * [-1, 1], atol=1e-2)


def test_a_model_with_its_batch_built_in_and_a_limit(load):
    frame = spots((8, 24), (56, 64), (104, 24))
    assert centres(load(face_bundle(batched=False), max_results=2)(frame)) == [[8, 24], [104, 24]]
    assert len(load(face_bundle(), kind="detection")(frame).detections) == 3


@pytest.mark.parametrize("most", [1, 4])
def test_map_follows_what_the_detector_would_lose(load_on_each, most):
    """The subject turns green, which only the landmark model sees."""
    task = load_on_each(face_bundle(), max_results=most)
    frames = [spots((40, 24)), *(spots((40 + 4 * i, 24), colour=GREEN) for i in range(1, 9))]
    assert task(frames[1]).landmarks == []
    found = [centres(result) for result in task.map([*frames, spots(), frames[-1], spots((88, 56))])]
    assert np.abs(np.array(found[:9])[:, 0] - [[40 + 4 * i, 24] for i in range(9)]).max() <= 1
    assert found[9:] == [[], [], [[88, 56]]]
    assert centres(next(task.map([frames[1]]))) == []


def test_a_tracked_subject_is_not_found_twice_and_a_new_one_joins(load):
    frames = [spots((40, 24))] * 3 + [spots((40, 24), (104, 64))] * 2
    assert [len(result.landmarks) for result in load(face_bundle()).map(frames)] == [1, 1, 1, 2, 2]


def test_one_subject_is_steadied(load):
    task, frames = load(face_bundle(), max_results=1), [spots((40, 24))] * 30
    frames[-1] = spots((40, 24))
    frames[-1][24:32, 48] = (80, 0, 0)

    def last_step(fps, frames=frames):
        *_, before, after = (result.landmarks[0][:, 0].mean() for result in task.map(frames, fps=fps))
        return after - before

    assert 0 < last_step(30) < 0.5 * last_step(0.01)
    after_a_pause = [*frames[:-2], (frames[-2], 100), frames[-1]]
    assert last_step(30, after_a_pause) == pytest.approx(last_step(0.01), rel=0.1)


def test_one_body_s_visibility_is_steadied(load):
    """Each point is as visible as the crop is red. Without red, nobody is there."""
    b, points = GraphBuilder(), np.zeros((39, 5), np.float32)
    points[33:35, :2] = (16, 16), (16, 3.2)
    red = b.op("REDUCE_MAX", b.op("RESHAPE", b.input(b.random(1, 32, 32, 3)), [1, -1]), [1], keep_dims=True)
    logits = b.op("MUL", red, np.tile(np.float32([0, 0, 0, 5, 0]), 39))
    task = load(with_metadata(b.build(b.op("ADD", logits, points.ravel()), b.op("MUL", red, 5.0)), UNIT))
    frames = [np.full((32, 32, 3), (level, 0, 0), np.uint8) for level in (255, 51, 51, 0, 51)]
    high, low = 1 / (1 + np.exp([-5, -1]))
    want = [high, 0.9 * high + 0.1 * low, 0.81 * high + 0.19 * low, low]
    assert [each[0] for result in task.map(frames) for each in result.visibility] == pytest.approx(want, abs=1e-4)


def test_faces_merge_sooner_as_boxes_than_for_landmarks(load):
    """Their boxes of 16 lie 4 apart on either axis, which is an overlap of 0.39."""
    frame = spots((40, 24), (48, 32))
    assert len(load(red_finder())(frame).detections) == 1
    assert len(load(face_bundle())(frame).landmarks) == 2
    assert len(load(face_bundle(), overlap=0.3)(frame).landmarks) == 1


def test_two_crops_of_one_hand_give_one(load):
    """All points lie on a wide grid, so both crops put them in nearly the same places."""
    grid = [(16 + 400 * (i % 5 - 2), 16 + 400 * (i // 5 - 2), 4) for i in range(21)]
    hand = with_metadata(fixed([np.ravel(grid)], [[0.9]], [[0.8]], [np.ravel(grid)]), UNIT)
    task = load(hand, detector=red_finder([(0, 4), (0, 0), (0, -4), *[(0, 0)] * 4]), max_results=2)
    assert [(each.label, round(each.score, 2)) for each in task(spots((8, 24), (104, 24))).detections] == [
        ("Right", 0.9)
    ]


def test_a_landmark_model_alone_takes_the_frame_for_its_crop(load):
    task = load(spot_marker())
    frame = spots((20, 4), size=(32, 16))
    assert centres(task(frame)) == [[20, 4]]
    assert centres(task(spots((40, 24), (88, 56)), crop=(70, 40, 110, 80))) == [[88, 56]]
    assert [centres(result) for result in task.map([frame] * 2)] == [[[20, 4]]] * 2


def test_movenet_s_points(load):
    model = with_metadata(fixed([[[[0.5, 0.25, 0.9]] * 17]]), UNIT)
    result = load(model)(np.zeros((100, 200, 3), np.uint8))
    assert np.allclose(result.landmarks, [[[50, 50, 0]] * 17], atol=1e-4) and np.allclose(result.visibility, 0.9)


def test_keywords_stand_in_for_what_a_bundle_lacks(load):
    with pytest.raises(InputError, match=r"the landmark model does not say .* mean="):
        vision.load(face_bundle(described=False))
    assert centres(load(face_bundle(described=False), mean=0, scale=255)(spots((40, 24)))) == [[40, 24]]


def test_models_that_do_not_belong_together():
    with pytest.raises(ModelError, match="not made for the landmarks of a face"):
        vision.load(spot_marker(), detector=red_finder([(0, 0)] * 7))
    with pytest.raises(ModelError, match=r"lacks face_landmarks_detector\.tflite"):
        vision.load(zipped({"face_detector.tflite": red_finder()}))
    with pytest.raises(InputError, match="at most 32"):
        vision.load(face_bundle(), max_results=33)
