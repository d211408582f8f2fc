"""Moves a graph's inputs and outputs from and to the caller's device memory, in the caller's type and layout."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..descriptors import Access, DataType, Storage, View
from ..graph import Graph, Shape, Tensor
from ..kernels.toolkit.context import Lowering
from ..kernels.toolkit.expression import emit_copy
from ..kernels.toolkit.template import ceil_div, digits, fill

_PACK_HALVES = """
    float low = {low};
    float high = {high};
    value_0 = int(pack_half2(low, high));
"""
# The last word's upper half is the caller's.
_KEEP_TAIL = "if (out_index == {last}) value_0 = (value_0 & 65535) | (args.dst.Read(out_index) & (-65536));"


def as_bhwc(shape: Shape) -> Shape:
    """Up to four axes as batch, height, width and channels. The first is the batch, as in LiteRT's GPU delegate."""
    batch, *rest = shape or (1,)
    return (batch, *[1] * (3 - len(rest)), *rest)


def stored_count(shape: Shape, sliced: bool) -> int:
    """How many values the caller's memory holds, padding included."""
    if not sliced:
        return math.prod(shape)
    batch, height, width, channels = as_bhwc(shape)
    return batch * height * width * ceil_div(channels, 4) * 4


@dataclass(frozen=True)
class Port:
    """The graph's input or output number `position`, which lies in the caller's memory."""

    is_output: bool
    position: int
    half: bool
    # DHWC4: channels are cut into slices of four, which form the outermost axis, and the batch comes next to last.
    sliced: bool
    # How much of that memory is bound: whole words, and no less than the tensor needs.
    nbytes: int

    def storage(self, graph: Graph) -> Storage:
        tensor = (graph.outputs if self.is_output else graph.inputs)[self.position]
        count = stored_count(tensor.shape, self.sliced)
        if self.half and self.is_output:
            return Storage(tensor.name, ceil_div(count, 2), DataType.INT32)
        return Storage(tensor.name, count, DataType.FLOAT16 if self.half else DataType.FLOAT32)


def read_port(ctx: Lowering, tensor: Tensor, port: Port, storage: Storage) -> None:
    # Kernels may read a storage in whole vectors.
    if not port.sliced and port.nbytes >= storage.nbytes:
        ctx.views[tensor] = View.whole(storage)
        return
    place = "out_index"
    if port.sliced:
        batch, height, width, _ = shape = as_bhwc(tensor.shape)
        b, y, x, c = digits("out_index", shape)
        place = f"((({c} / 4 * {height} + {y}) * {width} + {x}) * {batch} + {b}) * 4 + {c} % 4"
    source = ctx.read(ctx.alias(tensor, (storage.size,), View.whole(storage)))
    ctx.emit_per_element("unpack", f"value_0 = args.src.Read({place});", {"src": source, "dst": ctx.write(tensor)})


def write_port(ctx: Lowering, tensor: Tensor, port: Port, storage: Storage) -> None:
    """Padding lanes become zero, and nothing past the tensor's end changes."""
    target = ctx.alias(tensor, (storage.size,), View.whole(storage))
    if not port.half and not port.sliced:
        return emit_copy(ctx, tensor, target)
    dst = ctx.write(target)
    if port.half:
        low, high = (_element(tensor, port, f"out_index * 2 + {half}") for half in (0, 1))
        body = fill(_PACK_HALVES, low=low, high=high)
        dst = replace(dst, compute_type="int")
        if stored_count(tensor.shape, port.sliced) % 2:
            body += fill(_KEEP_TAIL, last=storage.size - 1)
            dst = replace(dst, access=Access.READ | Access.WRITE)
    else:
        body = f"value_0 = {_element(tensor, port, 'out_index')};"
    ctx.emit_per_element("pack", body, {"src": ctx.read(tensor, (tensor.size,)), "dst": dst})


def _element(tensor: Tensor, port: Port, place: str) -> str:
    """An expression for the value that belongs at `place` of the caller's memory."""
    if not port.sliced:
        return f"({place} < {tensor.size} ? args.src.Read({place}) : 0.0f)"
    batch, height, width, channels = as_bhwc(tensor.shape)
    d, y, x, b, lane = digits(place, (ceil_div(channels, 4), height, width, batch, 4))
    index = f"(({b} * {height} + {y}) * {width} + {x}) * {channels} + {d} * 4 + {lane}"
    return f"({d} * 4 + {lane} < {channels} ? args.src.Read({index}) : 0.0f)"
