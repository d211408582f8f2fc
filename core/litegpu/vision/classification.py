"""Tasks whose answer is one vector: the best classes, or an embedding."""

from __future__ import annotations

import math

import numpy as np

from ..errors import InputError
from ..ops.frames import FrameLayout
from .calibration import calibrated
from .findings import Category, Result
from .network import Network
from .parts import Arrays, Pipeline, fitting
from .settings import given

_DEFAULT_CLASSES = 5


def vectors(network: Network) -> list[int]:
    """The outputs with at most one long axis."""
    return [position for position, shape in enumerate(network.shapes) if 0 < math.prod(shape) == max(shape, default=1)]


def classification(network: Network) -> Pipeline:
    b, settings, metadata, candidates = network.builder(), network.settings, network.metadata, vectors(network)
    if not candidates:
        raise InputError(f"no output has a score for each class; their shapes are {network.outputs_text}")
    # Of several, the first that the labels fit.
    names, counts = network.labels(), {each: math.prod(network.shapes[each]) for each in candidates}
    position = next((each for each in candidates if names.for_classes(counts[each])), candidates[0])
    labels = network.labels(counts[position]).names
    fit, border = fitting(network, "stretch")
    scores = b.activate(b.reshape(network.look(b, b.regions, border)[position], -1), settings.activation)
    scores = calibrated(b, scores, metadata, position)
    most = min(given(settings.max_results, _DEFAULT_CLASSES), len(labels))
    best = b.ops("TOPK_V2", [scores, most], [np.float32, np.int32], ties_may_swap=True)
    threshold = given(settings.threshold, given(metadata.output(position).threshold, -math.inf))

    def read(outputs: Arrays, _: FrameLayout) -> Result:
        pairs = zip(outputs[0].tolist(), outputs[1].tolist(), strict=True)
        return Result([Category(labels[index], score, index) for score, index in pairs if score >= threshold])

    return Pipeline(network, b.graph(*best), read, labels, fit)


def embedding(network: Network) -> Pipeline:
    b, (fit, border) = network.builder(), fitting(network, "stretch")
    vector = b.reshape(network.look(b, b.regions, border)[(vectors(network) or [0])[0]], -1)
    return Pipeline(network, b.graph(vector), lambda outputs, _: Result(embedding=outputs[0]), fit=fit)
