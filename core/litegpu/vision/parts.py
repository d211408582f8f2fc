"""What each kind of task is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..graph import Graph, Tensor
from ..ops.frames import FrameLayout
from .findings import Result
from .network import Network
from .task_graph import Builder

Arrays = list[np.ndarray]


@dataclass
class Pipeline:
    """`graph` takes a frame, its layout and the region that `network` is to see. `read` names its outputs."""

    network: Network
    graph: Graph
    read: Callable[[Arrays, FrameLayout], Result]
    labels: tuple[str, ...] = ()
    fit: str = "stretch"
    # The one output is a byte for each of the frame's pixels.
    gives_mask: bool = False


def fitting(network: Network, default: str, padding: float = 0) -> tuple[str, float | None]:
    """How the frame meets the input's shape, and the grey that then lies around it."""
    fit = network.settings.fit or default
    return fit, padding if fit == "letterbox" else None


def bounds(b: Builder, points: Tensor) -> list[Tensor]:
    """The least and the greatest x and y of each subject's points, cut to the frame."""
    size = b.op("CAST", b.op("SLICE", b.layout, [0], [2], dtype=np.int32))
    ends = (b.op(name, b.columns(points, (0, 1)), [1]) for name in ("REDUCE_MIN", "REDUCE_MAX"))
    return [b.op("MINIMUM", b.op("RELU", end), size) for end in ends]
