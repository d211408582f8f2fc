"""The one place where tasks meet the runtime."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..device.arrays import DeviceArray, contents_of
from ..graph import Graph
from ..options import Options
from ..runtime.engine import Engine, memory_needed
from ..runtime.executable import Executable
from ..runtime.pipeline import pipelined
from ..runtime.redirecting import redirected
from ..runtime.report import Report
from ..runtime.runner import Runner

Arrays = list[np.ndarray]
# The first may be a DeviceArray.
Inputs = list[Any]

# Room for a 1080p frame of four channels. A larger frame makes a new plan, of the same kernels.
_FIRST_ROOM = 1 << 23
# Recordings, each for a frame size or for a buffer on the device. One for a size keeps host memory for its frame.
_SIZES_KEPT = 8


class _Sizes:
    """One graph, planned once with room for any frame so far, and recorded for each frame's own bytes."""

    def __init__(self, engine: Engine, graph: Graph, gives_mask: bool) -> None:
        self.runner = Runner(engine, graph)
        self._shapes = [tensor.shape for tensor in graph.inputs[1:]]
        self._gives_mask = gives_mask
        self._room = 0
        self._cuts: OrderedDict[Hashable, Executable] = OrderedDict()

    def whole(self, nbytes: int) -> Executable:
        room = max(self._room, _FIRST_ROOM, 1 << (nbytes - 1).bit_length())
        whole = self.runner.prepare([(room,), *self._shapes])
        assert isinstance(whole, Executable), "a task's shapes are all known"
        if room != self._room:
            self._room = room
            self._keep(0)
            whole.rest()
        return whole

    def prepare(self, inputs: Inputs) -> Executable:
        """A frame on the device that the host must read is replaced, in `inputs`, by its copy."""
        frame, (width, height) = inputs[0], inputs[1][:2].tolist()
        nbytes, buffer = math.prod(frame.shape), None
        if isinstance(frame, DeviceArray):
            whole, contents = self.whole(nbytes), contents_of(frame, self.runner.engine.context, "the frame")
            contents.wait()
            if contents.lease and whole.graph.inputs[0] not in whole.read_on_host():
                contents.lease.settle()
                buffer = contents.lease.buffer
            else:
                inputs[0] = frame.numpy().reshape(-1)
        key = nbytes, width * height, buffer
        if key not in self._cuts:
            whole = self.whole(nbytes)
            source, mask = whole.graph.inputs[0], {whole.graph.outputs[0]: -(-width * height // 4)}
            lengths = {source: nbytes} | (mask if self._gives_mask else {})
            self._keep(_SIZES_KEPT - 1)
            uploads = [each for batch in whole.batches for each in batch.uploads if each.tensor is source]
            blocks = {each.region.block: buffer for each in uploads if buffer}
            self._cuts[key] = redirected(whole, blocks, [source] if buffer else [], lengths)
        self._cuts.move_to_end(key)
        return self._cuts[key]

    def _keep(self, count: int) -> None:
        while len(self._cuts) > count:
            self._cuts.popitem(last=False)[1].rest()

    def forget(self) -> None:
        self._cuts.clear()
        self.runner.forget()


class Program:
    """A task's graphs on one device, where they share their weights. Each takes a frame's bytes and layout first."""

    def __init__(self, options: Options, graphs: Sequence[Graph], gives_mask: bool = False) -> None:
        """Compiles the first graph. With `gives_mask`, its first output has a byte for each pixel."""
        self._engine = engine = Engine(options, memory_needed(graphs))
        weakref.finalize(self, engine.close_when_safe).atexit = False
        self._sizes = {graph: _Sizes(engine, graph, gives_mask) for graph in graphs}
        self._latest = self._sizes[graphs[0]]
        try:
            self.compile(graphs[0])
        except BaseException:
            engine.close()
            raise

    def compile(self, graph: Graph) -> None:
        with self._engine.lock:
            self._engine.check_usable()
            self._sizes[graph].whole(1)

    def _prepare(self, graph: Graph, inputs: Inputs) -> Executable:
        self._engine.check_usable()
        self._latest = self._sizes[graph]
        return self._latest.prepare(inputs)

    def run(self, graph: Graph, inputs: Inputs) -> Arrays:
        with self._engine.lock:
            return self._sizes[graph].runner.execute(self._prepare(graph, inputs), inputs)

    def map(self, graph: Graph, calls: Iterable[Inputs]) -> Iterator[Arrays]:
        return pipelined(self._sizes[graph].runner, partial(self._prepare, graph), calls)

    @property
    def report(self) -> Report:
        return self._latest.runner.report

    def reset(self) -> None:
        with self._engine.lock:
            self._engine.check_usable()
            self._engine.variables.reset()

    def close(self) -> None:
        self._engine.close_after([sizes.forget for sizes in self._sizes.values()])
