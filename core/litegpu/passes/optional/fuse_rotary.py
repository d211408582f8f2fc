"""Replaces the operators of a rotary embedding by one, with the RMS normalisation of each head before it.

x * cos + CONCATENATION(-x[half:], x[:half]) * sin                                      become      ROTARY(x, cos, sin)
CONCATENATION(x[:half] * cos - x[half:] * sin, x[half:] * cos + x[:half] * sin)

A partial one, CONCATENATION(ROTARY(x[:turned]), x[turned:]), becomes one too.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from ...descriptors import Layout
from ...graph import Graph, Node, Tensor
from ...graph.sizes import varies
from .merge_slices import box_of
from .polynomials import VIEWS, moved
from .rewriting import Replacement, Sweep, fresh, has_constant_parameters, rewrite

# Each thread sums its head's squares for itself.
_LONGEST_NORMALISED = 256

Rotation = tuple[Tensor, Tensor, Tensor]


def fuse_rotary(graph: Graph) -> Graph:
    return rewrite(graph, _fuse, "CONCATENATION")


def _fuse(sweep: Sweep, node: Node) -> Replacement:
    result = node.output
    if node.op not in ("ADD", "CONCATENATION") or result.dtype != np.float32 or not result.rank:
        return None
    if varies(result.shape[-1]) or result.shape[-1] % 8:
        return None
    for x, cos, sin in (_whole if node.op == "ADD" else _by_halves)(sweep, node):
        if x.shape == result.shape and cos.shape == sin.shape and cos.shape[-1:] != (1,) and cos.rank:
            return _rotary(sweep, (x, cos, sin), x.shape[-1], result)
    return _partial(sweep, node) if node.op == "CONCATENATION" and _joins_rows(node) else None


def _rotary(sweep: Sweep, rotation: Rotation, turned: int, result: Tensor) -> list[Node]:
    nodes: list[Node] = []
    x, gains, attrs = _unnormalised(sweep, rotation[0], nodes)
    return [*nodes, Node("ROTARY", [x, *rotation[1:], gains], [result], attrs | {"turned": turned})]


def _partial(sweep: Sweep, join: Node) -> Replacement:
    """A converter may have moved a factor of the whole row into its two parts."""
    first, rest, factor = join.input(0), join.input(1), None
    for (a, one), (b, other) in product(_factors(sweep, first), _factors(sweep, rest)):
        if _number(one) is not None and _number(one) == _number(other) and a.rank == b.rank == first.rank:
            first, rest, factor = a, b, one
    inner = sweep.private_producer(first, "ROTARY")
    if inner is None or inner.attrs["epsilon"] is not None or not (x := _parted(sweep, inner.input(0), rest)):
        return None
    result = fresh(x, x.shape) if factor else join.output
    nodes = _rotary(sweep, (x, inner.input(1), inner.input(2)), inner.attrs["turned"], result)
    if factor:
        nodes.append(Node("MUL", [result, factor], [join.output], {"fused_activation_function": "NONE"}))
    return nodes


def _pairs(node: Node | None, either_way: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
    if node is not None and len(node.inputs) == 2:
        yield node.input(0), node.input(1)
        if either_way:
            yield node.input(1), node.input(0)


def _factors(sweep: Sweep, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(_pairs(sweep.private_producer(tensor, "MUL")))


def _parted(sweep: Sweep, low: Tensor, high: Tensor) -> Tensor | None:
    """The tensor whose last axis they are the two parts of."""
    first, second = box_of(sweep, low), box_of(sweep, high)
    if first.source is not second.source or not low.rank or low.shape[:-1] != high.shape[:-1]:
        return None
    *outer, cut = low.shape
    fits = first.source.shape == (*outer, cut + high.shape[-1]) and not any(first.start) and second.start[-1] == cut
    return first.source if fits else None


def _halved(sweep: Sweep, low: Tensor, high: Tensor) -> Tensor | None:
    return _parted(sweep, low, high) if low.shape == high.shape else None


def _number(tensor: Tensor) -> float | None:
    return tensor.known.array().item() if tensor.is_constant and tensor.size == 1 else None


def _negated(sweep: Sweep, tensor: Tensor) -> Tensor | None:
    if node := sweep.private_producer(tensor, "NEG"):
        return node.input(0)
    return next((x for x, sign in _factors(sweep, tensor) if _number(sign) == -1 and x.shape == tensor.shape), None)


def _joins_rows(node: Node | None) -> bool:
    return node is not None and len(node.inputs) == 2 and node.attrs["axis"] in (-1, node.output.rank - 1)


def _whole(sweep: Sweep, node: Node) -> Iterator[Rotation]:
    for straight, turned in _pairs(node):
        for swapped, sin in _factors(sweep, turned):
            join = sweep.private_producer(swapped, "CONCATENATION")
            high = _negated(sweep, join.input(0)) if join and _joins_rows(join) else None
            x = _halved(sweep, join.input(1), high) if join and high else None
            yield from ((x, cos, sin) for same, cos in _factors(sweep, straight) if x and same is x)


def _by_halves(sweep: Sweep, node: Node) -> Iterator[Rotation]:
    if not _joins_rows(node):
        return
    difference, total = sweep.private_producer(node.input(0), "SUB"), sweep.private_producer(node.input(1), "ADD")
    for kept, taken in _pairs(difference, either_way=False) if total else ():
        for low, cos in _factors(sweep, kept):
            for high, sin in _factors(sweep, taken):
                terms = ((_factors(sweep, a), _factors(sweep, b)) for a, b in _pairs(total))
                if any((high, cos) in a and (low, sin) in b for a, b in terms) and (x := _halved(sweep, low, high)):
                    yield x, cos, sin


def _unnormalised(sweep: Sweep, x: Tensor, nodes: list[Node]) -> tuple[Tensor, Tensor | None, dict[str, object]]:
    """`x` before an RMS normalisation of its rows, the gains after that, and attributes. New views go in `nodes`."""
    length, source, gains, views = x.shape[-1], x, None, list[Node]()
    # The rotation reads `x` itself more than once.
    while node := (sweep.producer if source is x else sweep.private_producer)(source, "NORMALIZE", "MUL", *VIEWS):
        if node.op == "NORMALIZE":
            rows = node.attrs["axes"] == (source.rank - 1,) and source.shape[-1] == length <= _LONGEST_NORMALISED
            if node.attrs["centred"] or not rows:
                break
            source = node.input(0)
            for view in reversed(views):
                nodes.append(view.like(inputs=[source, *view.inputs[1:]], outputs=[fresh(x, view.output.shape)]))
                source = nodes[-1].output
            return source, gains, {"gain": node.attrs["gain"], "epsilon": node.attrs["epsilon"]}
        if not has_constant_parameters(node) or node.input(0).size != x.size:
            break
        if node.op == "MUL":
            if gains or node.input(1).shape[-1:] != (length,) or node.input(1).size != length:
                break
            gains = node.input(1)
        elif (layout := moved(Layout.dense(x.size), node)) and layout.aligned(length):
            views.append(node)
        else:
            break
        source = node.input(0)
    return x, None, {"gain": None, "epsilon": None}
