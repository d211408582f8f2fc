"""A class, or a share of foreground, for each pixel of the frame."""

from __future__ import annotations

import math

import numpy as np

from ..bundles.head_options import mask_activation
from ..errors import InputError, UnsupportedError
from ..graph import Tensor
from ..ops import OPS
from ..ops.frames import FrameLayout
from .findings import Result
from .network import Network
from .parts import Arrays, Pipeline, fitting
from .settings import given

_MOST_CLASSES = 256


def maps(network: Network) -> dict[int, tuple[int, int, int, bool]]:
    """The outputs that have the input's proportions: their height, width and channels, and if channels come first."""
    found = {}
    for position, shape in enumerate(network.shapes):
        shape = shape[1:] if shape[:1] == (1,) and len(shape) > 2 else shape
        if len(shape) not in (2, 3):
            continue
        readings = [(*shape, 1, False)] if len(shape) == 2 else [(*shape, False), (*shape[1:], shape[0], True)]
        for height, width, channels, planar in readings[:: -1 if network.planar else 1]:
            if min(height, width) > 1 and math.isclose(width / height, network.width / network.height, rel_tol=0.1):
                found[position] = (height, width, channels, bool(planar))
                break
    return found


def segmentation(network: Network) -> Pipeline:
    b, settings, candidates = network.builder(), network.settings, maps(network)
    if not candidates:
        raise InputError(f"no output has scores for each pixel; their shapes are {network.outputs_text}")
    position, (height, width, channels, planar) = next(iter(candidates.items()))
    if channels > _MOST_CLASSES:
        raise UnsupportedError(f"a mask holds at most {_MOST_CLASSES} classes, but the model scores {channels}")
    fit, border = fitting(network, "stretch")
    scores, stored = network.look(b, b.regions, border)[position], network.graph.outputs[position]
    if planar:
        scores = b.op("TRANSPOSE", b.reshape(scores, channels, height, width), (1, 2, 0))
    scores = b.reshape(scores, height, width, channels)
    activation = settings.activation or mask_activation(network.metadata)

    if channels == 1 and stored.dtype.kind != "f" and stored.quant is None:
        # The model has chosen the classes itself.
        rule, labels = "nearest", tuple(map(network.labels().name, range(_MOST_CLASSES)))
        foreground = b.op("MINIMUM", scores, 1.0)
    elif channels == 1:
        rule, labels = "above", ("background", *(network.labels().names or ["foreground"])[-1:])
        scores = foreground = b.activate(scores, activation)
    else:
        rule, labels = "best", network.labels(channels).names
        shares = b.activate(scores, activation or (None if _gives_shares(network, stored) else "softmax"))
        foreground = b.op("SUB", 1.0, b.columns(shares, [0]))
    if settings.soft:
        rule, scores = "soft", foreground
    attrs = {"rule": rule, "threshold": given(settings.threshold, 0.5)}
    words = b.op("FRAME_MASK", scores, b.frame, b.layout, b.regions, dtype=np.int32, **attrs)

    def read(outputs: Arrays, layout: FrameLayout) -> Result:
        mask = outputs[0].view(np.uint8)[: layout.height * layout.width].reshape(layout.height, layout.width)
        return Result(mask=mask, mask_labels=() if settings.soft else labels)

    return Pipeline(network, b.graph(words), read, labels, fit, gives_mask=True)


def _gives_shares(network: Network, tensor: Tensor) -> bool:
    """Whether the model applies its own softmax or sigmoid."""
    made = network.graph.producers()
    while tensor in made and (
        OPS[made[tensor].op].moves_data or made[tensor].op.startswith("RESIZE") or "QUANT" in made[tensor].op
    ):
        tensor = made[tensor].input(0)
    return tensor in made and made[tensor].op in ("SOFTMAX", "LOGISTIC")
