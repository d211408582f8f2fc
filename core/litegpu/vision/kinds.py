"""From a file to the pipeline for its kind of task."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import NamedTuple

from ..bundles.archive import is_archive
from ..bundles.task_file import landmark_models
from ..errors import InputError, ModelError
from ..graph import ModelDef
from ..tflite import read_model
from ..tflite.source import ModelSource, Source
from .classification import classification, embedding, vectors
from .detectors import detection, head_of
from .landmarks import is_landmark_model, landmarks
from .network import Network
from .parts import Pipeline
from .segmentation import maps, segmentation
from .settings import KINDS, Settings

_BUILDERS = {
    "classification": classification,
    "embedding": embedding,
    "detection": detection,
    "segmentation": segmentation,
}


class Choice(NamedTuple):
    kind: str
    # The model that gives the answer.
    network: Network
    pipeline: Pipeline


def choose(model: ModelSource, settings: Settings) -> Choice:
    source = Source(model).snapshot()
    data: bytes | memoryview = source.data
    detector: tuple[bytes | memoryview, ModelDef] | None = None
    if is_archive(data):
        if settings.detector is not None:
            raise InputError("a bundle has its own detector, so leave out detector=")
        try:
            first, data = landmark_models(data)
            detector, definition = (first, read_model(first)), read_model(data)
        except ModelError as error:
            raise ModelError(f"{model}: {error}" if isinstance(model, str | os.PathLike) else str(error)) from error
    else:
        definition = source.parse()
        if settings.detector is not None:
            other = Source(settings.detector).snapshot()
            detector = other.data, other.parse()
    if detector is None:
        network = Network(data, definition, settings)
        kind = settings.kind or _kind_of(network)
        return Choice(kind, network, landmarks(network, None) if kind == "landmarks" else _BUILDERS[kind](network))

    # The keywords that describe one model are the landmark model's, but for a scaling that the detector lacks.
    finder = Network(*detector, replace(settings, size=None, output=None), "the detector")
    if finder.metadata.mean is not None:
        finder.settings = replace(finder.settings, mean=None, scale=None)
    if settings.kind == "detection":
        return Choice("detection", finder, detection(finder))
    if settings.kind not in (None, "landmarks"):
        raise InputError(f"a detector with a landmark model gives landmarks or detection, not {settings.kind}")
    network = Network(data, definition, settings, "the landmark model")
    network.first_subgraph = len(finder.definition.subgraphs)
    return Choice("landmarks", network, landmarks(network, finder))


def _kind_of(network: Network) -> str:
    if network.settings.output is not None and network.settings.labels is None:
        return "embedding"
    if head_of(network):
        return "detection"
    if is_landmark_model(network):
        return "landmarks"
    if 0 in maps(network):
        return "segmentation"
    labelled = bool(network.labels())
    if vectors(network) and (labelled or len(network.shapes) == 1):
        names = f"{network.metadata.name} {network.metadata.output(0).name}".lower()
        return "embedding" if not labelled and ("embed" in names or "feature" in names) else "classification"
    raise InputError(
        f"the file does not say what kind of model it is, and its outputs ({network.outputs_text}) do not tell; "
        f"pass kind=, one of {', '.join(KINDS)}"
    )
