"""MediaPipe's warping operators. LiteRT has none of them, so they are held to geometry, and to the plain model."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import Image
from reference import run_litert

import litegpu
from litegpu.ops import OPS
from litegpu.ops.warping import CROP_MATRIX, RESAMPLER, TRANSFORM_IMAGE, TRANSFORM_POINTS, crop_of
from litegpu.passes import lower
from litegpu.runtime.steps import run_graph
from litegpu.testing import GraphBuilder, assert_close
from litegpu.testing.poison import run_poisoned
from litegpu.tflite import read_model

CROP = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2], "target_rotation_radians": 0.0}
CROP |= {"scale_x": 2.0, "scale_y": 1.0, "output_height": 4, "output_width": 8}


def options(**fields):
    return {"custom_options": bytes(flexbuffers.Dumps(fields))}


def check(b, outputs, want, backend):
    assert_close(run_graph(lower(b.graph(*outputs)), b.samples, {}), want, 1e-5)
    with litegpu.load(b.build(*outputs), backend=backend, cpu_fallback=False) as model:
        assert_close(run_poisoned(model, b.samples), want, 1e-5)


def test_a_crop_s_corners_map_to_the_box_around_its_landmarks(backend):
    b = GraphBuilder()
    # A level box of 4 by 2, and one whose base runs along (3, 4); the last landmark is not in the subset.
    landmarks = b.input(
        [[[1.0, 1, 9], [5, 1, 9], [2, 3, 9], [50, 50, 9]], [[0, 0, 9], [3, 4, 9], [-4, 3, 9], [0, 9, 9]]]
    )
    corners = b.input([[[0.0, 0, 7], [8, 0, 8], [8, 4, 9]]] * 2)
    matrices = [b.op(CROP_MATRIX, landmarks, **options(**CROP | {"target_rotation_radians": a})) for a in (0.0, np.pi)]
    level = np.float32([[[-1, 1, 7], [7, 1, 8], [7, 3, 9]], [[-1.5, -2, 7], [4.5, 6, 8], [0.5, 9, 9]]])
    upside_down = np.float32([[[7, 3, 7], [-1, 3, 8], [-1, 1, 9]], [[0.5, 9, 7], [-5.5, 1, 8], [-1.5, -2, 9]]])
    outputs = [b.op(TRANSFORM_POINTS, corners, matrix) for matrix in matrices]
    last_rows = np.tile(np.eye(4, dtype=np.float32)[2:], (2, 1, 1))
    check(b, [*outputs, b.op("SLICE", matrices[0], [0, 2, 0], [2, 2, 4])], [level, upside_down, last_rows], backend)


@pytest.mark.parametrize("channels", [3, 4])
def test_sampling_a_slope_gives_the_slope(channels, backend):
    b = GraphBuilder()
    slopes = b.random(2, 1, 1, 3, channels)

    def slope(x, y):
        return (np.stack([x, y, np.ones_like(x)], -1)[..., None] * slopes).sum(-2).astype(np.float32)

    image = b.input(slope(*np.meshgrid(np.arange(7.0), np.arange(5.0))))
    matrix = np.tile(np.eye(4), (2, 1, 1))
    matrix[:, :2] = [[[1.3, 0.4, 0, -0.7], [-0.2, 0.9, 0, 1.1]], [[0, 1.7, 0, 0.1], [0.8, 0, 0, 0.3]]]
    column, row = np.meshgrid(np.arange(6) + 0.5, np.arange(4) + 0.5)
    x, y = (matrix[:, i, 0, None, None] * column + matrix[:, i, 1, None, None] * row for i in (0, 1))
    x, y = x + matrix[:, 0, 3, None, None] - 0.5, y + matrix[:, 1, 3, None, None] - 0.5
    outputs = [b.op(TRANSFORM_IMAGE, image, b.input(matrix), **options(output_height=4, output_width=6))]
    outputs.append(b.op(RESAMPLER, image, b.input(np.stack([x, y], -1))))

    # Beyond the outermost centres, the first is zero at once, and the second fades to zero over a pixel.
    near_x, near_y = np.clip(x, 0, 6), np.clip(y, 0, 4)
    fade = (np.maximum(1 - abs(x - near_x), 0) * np.maximum(1 - abs(y - near_y), 0))[..., None].astype(np.float32)
    assert (fade == 0).any() and (fade == 1).any() and ((fade > 0) & (fade < 1)).any()
    check(b, outputs, [slope(x, y) * (fade == 1), slope(near_x, near_y) * fade], backend)


@pytest.mark.parametrize(("change", "message"), [({"subset_idxs": [4]}, "absent"), ({"scale_x": "wide"}, "scale_x")])
def test_bad_options_are_named(change, message):
    b = GraphBuilder()
    data = b.build(b.op(CROP_MATRIX, b.input(b.random(1, 4, 3)), shape=(1, 4, 4), **options(**CROP | change)))
    with pytest.raises(litegpu.ModelError, match=message):
        litegpu.load(data)


def test_a_user_s_own_version_takes_the_place_of_the_kernel(backend, monkeypatch):
    monkeypatch.setitem(OPS, RESAMPLER, OPS[RESAMPLER])
    litegpu.register_op("Resampler", lambda inputs, options: [inputs[0] + 1])
    b = GraphBuilder()
    data = b.build(b.op(RESAMPLER, b.input(b.random(1, 3, 3, 2)), b.random(1, 3, 3, 2), shape=(1, 3, 3, 2)))
    with litegpu.load(data, backend=backend) as model:
        assert_close(model(*b.samples), [b.samples[0] + 1])


@pytest.mark.in_turn
@pytest.mark.parametrize("half", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_attention_finds_the_lips_and_eyes_that_the_plain_model_does(half, backend, shared):
    photo = Image.open(shared / "images/astronaut.png").convert("RGB").crop((145, 40, 305, 200))
    face = np.asarray(photo.resize((192, 192)).rotate(12), np.float32)[None] / 255
    plain = run_litert((shared / "models/published/mp_face_landmark.tflite").read_bytes(), [face])[0].reshape(468, 3)
    path = shared / "models/refused/mp_face_landmark_with_attention.tflite"
    subsets = [crop_of(n).subset for n in read_model(path.read_bytes()).subgraphs[0].nodes if n.op == CROP_MATRIX]
    with litegpu.load(path, backend=backend, cpu_fallback=False, precision_loss_allowed=half) as model:
        _, *parts, left_iris, right_iris, _ = model(face)
    for part, subset in zip(parts, subsets, strict=True):
        distances = np.linalg.norm(part.reshape(-1, 2) - plain[subset, :2], axis=1)
        assert distances.mean() < 2
    for iris, subset in zip((left_iris, right_iris), subsets[1:], strict=True):
        assert np.linalg.norm(iris.ravel()[:2] - plain[subset[:16], :2].mean(0)) < 3
