"""Holds named models to `litegpu.verify`'s judge, for the tests and the benchmarks: their inputs and their limits."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from litegpu.tflite import read_model, write_model
from litegpu.verify import answers
from litegpu.verify.judge import Judge
from litegpu.verify.subject import Subject

# Models that amplify rounding, by the start of their name.
FP32_EXCEPTIONS = {"mp_pose_landmark_": 1e-3}
FP16_EXCEPTIONS = {"mp_pose_landmark_": 1e-1, "mobilenet_v1_025_f32": 1e-1}
# Its unpooling flips on the ties that photos have.
JUDGED_ON_NOISE = ("mp_hair_segmentation",)
# Most noise ties too, to within rounding. Of 120 seeds, these leave LiteRT's maxima the widest lead.
UNTIED_SEEDS = (37, 87)

# Each view is a photo and the part of it to take: left, top, right and bottom, as fractions.
WHOLE = (0, 0, 1, 1)
PHOTOS = [(photo, WHOLE) for photo in ("astronaut.png", "pilots.jpg", "chelsea.png", "coffee.png")]
BOXES = [(0.1, 0, 0.9, 0.8), (0, 0, 0.8, 0.9), (0.05, 0, 0.75, 0.7), (0.1, 0.05, 1, 1)]
CROPS = [(photo, box) for box in BOXES for photo in ("astronaut.png", "pilots.jpg")]
# For each operator that looks values up: where its table and its indices are among its inputs.
LOOKUPS = {"GATHER": (0, 1), "GATHER_ND": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}


def sample_inputs(name, data, shared, shapes=None):
    """The inputs of each call that a model is judged on; `shapes` replaces those in the file.

    There are two calls, four if the model has state and eight if it is quantised. Without `shared`,
    image models get noise.
    """
    name = Path(name).stem
    subject = Subject(bytes(data))
    graph = subject.graph
    shapes = [tuple(shape) for shape in shapes or (tensor.shape for tensor in graph.inputs)]
    views = CROPS if name.startswith("movenet") else PHOTOS + CROPS
    saved = _saved_inputs(name, shared)
    rng = np.random.default_rng(0)

    def sample(call, position):
        tensor, shape = graph.inputs[position], shapes[position]
        valid = saved.get(f"input_{position}")
        if valid is not None:
            return np.resize(valid if call == 0 else rng.permuted(valid, axis=-1), shape)
        if _channel_axis(shape) is None or tensor.dtype not in (np.float32, np.uint8, np.int8):
            return _noise(rng, graph, tensor, shape)
        if name.startswith(JUDGED_ON_NOISE):
            return _from_pixels(np.random.default_rng(UNTIED_SEEDS[call]).uniform(0, 255, shape), tensor.dtype)
        if shared is None:
            return _from_pixels(rng.uniform(0, 255, shape), tensor.dtype)
        return _from_pixels(_pixels(shared, views[call:] + views[:call], shape), tensor.dtype)

    return [[sample(call, position) for position in range(len(shapes))] for call in range(subject.calls_to_judge)]


def check_model(name, data, run, shared, fp16=False, shapes=None):
    """Holds `run(inputs) -> outputs` to LiteRT, and returns the largest error.

    A model with state must be fresh or reset: it is judged over consecutive calls.
    """
    truth = truth_of(name, data, shared, shapes)
    got = [[np.array(output) for output in run([x.copy() for x in inputs])] for inputs in truth.inputs]
    return check_outputs(name, got, truth, fp16)


def check_outputs(name, got, truth, fp16=False):
    """As `check_model`, given the outputs for each of `truth.inputs`."""
    name = Path(name).stem
    for outputs, wanted in zip(got, truth.want, strict=True):
        _check_form(name, outputs, wanted)
    if name.startswith("movenet"):
        median = answers.keypoint_distance(got, truth.want)
        _require(
            median <= answers.KEYPOINT_LIMIT, f"{name}: the median distance of confident keypoints is {median:.4f}"
        )
        return median
    if places := truth.detection_outputs:
        _require(answers.detects_anything(truth.want, places), f"{name}: nothing was detected, so nothing was checked")
    exceptions = FP16_EXCEPTIONS if fp16 else FP32_EXCEPTIONS
    limit = next((limit for start, limit in exceptions.items() if name.startswith(start)), None)
    distances = truth.distances(got, fp16, limit)
    for position, distance in enumerate(distances):
        _require(distance.ok, f"{name}: output {position} has {distance}")
    if truth.is_quantized and truth.sees_photos and [output.ndim for output in got[0]] == [2]:
        for call, (photo, _) in enumerate(PHOTOS):
            scores, want, other = (calls[call][0][0] for calls in (got, truth.want, truth.other))
            problem = f"{name}: the top class of {photo} is {scores.argmax()}, expected {want.argmax()}"
            _require(answers.shares_top_class(scores, want, other), problem)
    return max(distance.error for distance in distances)


def expose_state(data):
    """The model with one more output for each value that it assigns to a variable.

    A model that mostly outputs zero can be judged this way.
    """
    model = read_model(data)
    graph = model.subgraphs[0]
    assigned = [node.input(1) for node in graph.nodes if node.op == "ASSIGN_VARIABLE"]
    graph.outputs = [*graph.outputs, *assigned]
    model.signatures = {}
    return write_model(model)


def _saved_inputs(name, shared):
    for path in Path(shared).glob(f"models/*/{name}.npz") if shared else ():
        with np.load(path) as arrays:
            return dict(arrays)
    return {}


def _channel_axis(shape):
    """3 or 1 for a batch of pictures, else None."""
    if len(shape) == 4:
        if shape[3] in (3, 4) and min(shape[1:3]) >= 16:
            return 3
        if shape[1] == 3 and min(shape[2:]) >= 16:
            return 1
    return None


@cache
def _photo(path):
    with Image.open(path) as image:
        return image.convert("RGB")


def _pixels(shared, views, shape):
    """Each item of the batch is another view."""
    axis = _channel_axis(shape)
    height, width, channels = shape[1:] if axis == 3 else (*shape[2:], 3)
    batch = np.zeros((shape[0], height, width, channels), np.uint8)
    for item in range(shape[0]):
        name, box = views[item % len(views)]
        photo = _photo(Path(shared) / "images" / name)
        box = tuple(np.multiply(box, photo.size * 2))
        batch[item, ..., :3] = photo.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.ascontiguousarray(np.moveaxis(batch, 3, axis))


def _from_pixels(pixels, dtype):
    """Floats span [0, 1], and integers their whole range."""
    if dtype == np.float32:
        return (pixels / 255).astype(dtype)
    return (pixels.astype(np.int32) + np.iinfo(dtype).min).astype(dtype)


def _noise(rng, graph, tensor, shape):
    if tensor.dtype.kind in "fc":
        return np.asarray(rng.standard_normal(shape), tensor.dtype)
    if tensor.dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if tensor.quant:
        bounds = np.iinfo(tensor.dtype)
        return np.asarray(rng.integers(bounds.min, bounds.max, shape, tensor.dtype, endpoint=True))
    return np.asarray(rng.integers(0, _index_bound(graph, tensor), shape), tensor.dtype)


def _index_bound(graph, tensor):
    """The length of the shortest table that the integers in `tensor` come to index."""
    derived, lengths = {tensor}, []
    for node in graph.nodes:
        if node.op in LOOKUPS:
            table, indices = (node.input(position) for position in LOOKUPS[node.op])
            if indices in derived:
                lengths.append(table.shape[node.attrs.get("axis", 0)])
        if node.op != "SHAPE" and derived.intersection(node.inputs):
            derived.update(output for output in node.outputs if output.dtype.kind in "iu")
    return min(lengths, default=16)


class _Truth(Judge):
    def __init__(self, name, data, shared, shapes):
        super().__init__(Subject(bytes(data)), sample_inputs(name, data, shared, shapes))
        _require(self.reference != "NumPy", f"{name}: {self.cpu.without_litert}")
        self.sees_photos = shared is not None and any(_channel_axis(x.shape) for x in self.inputs[0])


_TRUTHS = {}


def truth_of(name, data, shared, shapes=None):
    """The judge of a model, with its `inputs` and what it `want`s for each."""
    name = Path(name).stem
    key = (name, hashlib.sha1(data).digest(), shared, shapes and tuple(map(tuple, shapes)))
    if key not in _TRUTHS:
        _TRUTHS[key] = _Truth(name, data, shared, shapes)
    return _TRUTHS[key]


def _require(condition, problem):
    if not condition:
        raise AssertionError(problem)


def _check_form(name, outputs, wanted):
    _require(len(outputs) == len(wanted), f"{name}: {len(outputs)} outputs, expected {len(wanted)}")
    for i, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
        _require(
            (got.shape, got.dtype) == (want.shape, want.dtype),
            f"{name}: output {i} is {got.dtype}{got.shape}, expected {want.dtype}{want.shape}",
        )
