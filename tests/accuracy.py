"""The accuracy rule for whole models, shared by the tests and the benchmarks.

Error is ‖got - want‖ / ‖want‖ for each output, on dequantised values, where `want` is LiteRT's CPU
result. d is that distance between LiteRT's two CPU paths, with and without XNNPACK.
"""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from reference import LiteRT

from litegpu.testing.compare import relative_error
from litegpu.tflite import read_model, write_model

FP32_LIMIT = 1e-4
FP16_LIMIT = 2e-2
QUANTIZED_LIMIT = 5e-2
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
    model = read_model(data)
    graph = model.subgraphs[0]
    shapes = [tuple(shape) for shape in shapes or (tensor.shape for tensor in graph.inputs)]
    calls = 8 if _is_quantized(model) else 4 if _has_state(model) else 2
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

    return [[sample(call, position) for position in range(len(shapes))] for call in range(calls)]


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
    if truth.detects:
        return _check_detections(name, got, truth.want)
    if name.startswith("movenet"):
        return _check_keypoints(name, got, truth.want)
    if truth.quantized:
        return _check_quantized(name, got, truth)
    return _check_floats(name, got, truth, fp16)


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


def _is_quantized(model):
    return any(tensor.quant for graph in model.subgraphs for tensor in graph.tensors)


def _has_state(model):
    graph = model.subgraphs[0]
    return any(t.is_variable for t in graph.tensors) or any(n.op == "ASSIGN_VARIABLE" for n in graph.walk())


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


@dataclass
class _Truth:
    # Each of these three has a list of arrays for each call.
    inputs: list
    want: list
    # Without XNNPACK; `want` again where only one of the paths runs the model.
    other: list
    quants: list
    quantized: bool
    detects: bool
    sees_photos: bool


_TRUTHS = {}


def truth_of(name, data, shared, shapes=None):
    name = Path(name).stem
    key = (name, hashlib.sha1(data).digest(), shared, shapes and tuple(map(tuple, shapes)))
    if key not in _TRUTHS:
        inputs = sample_inputs(name, data, shared, shapes)
        results = _both_paths(data, inputs)
        model = read_model(data)
        graph = model.subgraphs[0]
        _TRUTHS[key] = _Truth(
            inputs,
            want=results[0],
            other=results[-1],
            quants=[tensor.quant for tensor in graph.outputs],
            quantized=_is_quantized(model),
            detects=any(node.op == "CUSTOM:TFLite_Detection_PostProcess" for node in graph.nodes),
            sees_photos=shared is not None and any(_channel_axis(x.shape) for x in inputs[0]),
        )
    return _TRUTHS[key]


def _both_paths(data, inputs):
    results = []
    for xnnpack in (True, False):
        try:
            judge = LiteRT(data, xnnpack)
            results.append([judge(arrays) for arrays in inputs])
        except RuntimeError:
            # MediaPipe's operators need XNNPACK, and XNNPACK refuses some resized models.
            if not xnnpack and not results:
                raise
    return results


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
        _require(np.isfinite(got).all(), f"{name}: output {i} holds NaN or infinity")


def _check_floats(name, got, truth, fp16):
    exceptions, usual = (FP16_EXCEPTIONS, FP16_LIMIT) if fp16 else (FP32_EXCEPTIONS, FP32_LIMIT)
    floor = next((limit for start, limit in exceptions.items() if name.startswith(start)), usual)
    worst = 0.0
    for call, results in enumerate(zip(got, truth.want, truth.other, strict=True)):
        for i, (output, want, other) in enumerate(zip(*results, strict=True)):
            where = f"{name}: output {i} of call {call}"
            if want.dtype.kind in "iub" and not fp16:
                wrong = np.count_nonzero(output != want)
                _require(not wrong, f"{where} differs at {wrong} of {want.size} elements")
            else:
                spread = 0.0 if fp16 else relative_error(other, want)
                worst = max(worst, _check_error(where, relative_error(output, want), floor, spread))
    return worst


def _check_error(where, error, floor, spread):
    limit = max(floor, 3 * spread) if np.isfinite(spread) else floor
    _require(error <= limit, f"{where} has error {error:.3g}, above {limit:.3g} (d = {spread:.3g})")
    return error


def _stacked(calls, position, quant):
    values = np.concatenate([outputs[position].ravel() for outputs in calls]).astype(np.float64)
    return (values - quant.zero_point[0]) * quant.scale[0] if quant else values


def _check_quantized(name, got, truth):
    worst = 0.0
    for i, quant in enumerate(truth.quants):
        output, want, other = (_stacked(calls, i, quant) for calls in (got, truth.want, truth.other))
        error, spread = relative_error(output, want), relative_error(other, want)
        worst = max(worst, _check_error(f"{name}: output {i}", error, QUANTIZED_LIMIT, spread))
    if truth.sees_photos and len(truth.quants) == 1 and truth.want[0][0].ndim == 2:
        for call, (photo, _) in enumerate(PHOTOS):
            scores, want, other = (calls[call][0][0] for calls in (got, truth.want, truth.other))
            # Quantised scores tie, and LiteRT's two paths may each have their own winner.
            winners = (want == want.max()) | (other == other.max())
            _require(
                winners[scores == scores.max()].any(),
                f"{name}: the top class of {photo} is {scores.argmax()}, expected {want.argmax()}",
            )
    return worst


def _detections(outputs):
    boxes, classes, scores, count = outputs
    return list(zip(boxes[0], classes[0], scores[0], strict=True))[: int(count[0])]


def _iou(a, b):
    overlap = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return overlap / max(np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - overlap, 1e-12)


def _check_detections(name, got, want):
    """Each confident detection, on either side, has a partner. Returns the largest gap in score."""
    gaps = []
    for call, sides in enumerate(zip(map(_detections, got), map(_detections, want), strict=True)):
        for whose, (own, partners) in (("our", sides), ("LiteRT's", sides[::-1])):
            for box, label, score in own:
                if score >= 0.5:
                    near = [abs(s - score) for b, c, s in partners if c == label and _iou(box, b) >= 0.8]
                    gaps.append(min(near, default=np.inf))
                    _require(
                        gaps[-1] <= 0.05,
                        f"{name}: in call {call}, {whose} detection of class {label:.0f} at {box} with "
                        f"score {score:.3f} has no partner (the nearest score is {gaps[-1]:.3f} away)",
                    )
    _require(gaps, f"{name}: nothing was detected, so nothing was checked")
    return float(max(gaps))


def _check_keypoints(name, got, want):
    """Returns the median distance of the confident keypoints."""
    got, want = (np.concatenate([outputs[0].reshape(-1, 3) for outputs in calls]) for calls in (got, want))
    confident = want[:, 2] >= 0.3
    _require(confident.any(), f"{name}: no keypoint was found, so nothing was checked")
    median = float(np.median(np.linalg.norm((got - want)[confident, :2], axis=1)))
    _require(median <= 0.015, f"{name}: the median distance of keypoints is {median:.4f}, above 0.015")
    return median
