"""`outputs=` and `shapes=`: a caller's own ends and sizes for a model's main graph."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import Graph, ModelDef, Shape, Signature, Tensor
from ..passes.remove_dead_nodes import remove_dead_nodes

Name = str | int


def _name(value: Any, where: str) -> Name:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise InputError(f"{where} names tensors by str or by int, not by {type(value).__name__}")
    return operator.index(value)


def output_names(outputs: Any) -> tuple[Name, ...] | None:
    if outputs is None:
        return None
    several = isinstance(outputs, Iterable) and not isinstance(outputs, str | bytes)
    if isinstance(outputs, set | frozenset):
        raise InputError("outputs= must be a list, since the results come in its order")
    names = tuple(_name(each, "outputs=") for each in (outputs if several else [outputs]))
    if not names:
        raise InputError("outputs= is empty; name at least one tensor, or leave it out")
    return names


def with_outputs(model: ModelDef, names: Sequence[Name]) -> ModelDef:
    """What they do not need is gone, so it may even be an operator that litegpu does not know."""
    main = model.subgraphs[0]
    signatures = {key: each for key, each in model.signatures.items() if each.graph is main}
    keys = {key: tensor for each in signatures.values() for key, tensor in each.outputs.items()}
    available = {*main.inputs, *main.producers(), *(tensor for tensor in main.tensors if tensor.is_constant)}
    outputs = [_find(name, main, keys, available) for name in names]
    pruned = replace(remove_dead_nodes(replace(main, outputs=outputs)), tensors=main.tensors)
    kept = {
        key: Signature(pruned, each.inputs, {own: t for own, t in each.outputs.items() if t in outputs})
        for key, each in signatures.items()
    }
    return replace(model, subgraphs=[pruned, *model.subgraphs[1:]], signatures=model.signatures | kept)


def _find(name: Name, graph: Graph, keys: Mapping[str, Tensor], available: set[Tensor]) -> Tensor:
    if isinstance(name, int):
        if not 0 <= name < len(graph.tensors):
            raise InputError(f"outputs= asks for tensor {name}, but the model has 0 to {len(graph.tensors) - 1}")
        found = [graph.tensors[name]]
    else:
        found = [keys[name]] if name in keys else [tensor for tensor in graph.tensors if tensor.name == name]
    if not found:
        near = difflib.get_close_matches(str(name), [*keys, *(tensor.name for tensor in graph.tensors)])
        hint = f"did you mean {' or '.join(map(repr, near))}?" if near else "name one of its tensors, or give an index"
        raise InputError(f"outputs= asks for {name!r}, which the model does not have; {hint}")
    if len(found) > 1:
        raise InputError(f"the tensors {[t.index for t in found[:8]]} are all named {name!r}; give an index instead")
    if found[0] not in available:
        raise InputError(f"outputs= asks for tensor {name!r}, which no operator of the model computes")
    return found[0]


def input_shapes(shapes: Any, aliases: Mapping[str, int], indices: Sequence[int]) -> dict[int, Shape]:
    """By the inputs' positions."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes= must map inputs' names to shapes, not be a {type(shapes).__name__}")
    positions: dict[Name, int] = {**{index: position for position, index in enumerate(indices)}}
    positions.update(aliases.items())
    found: dict[int, Shape] = {}
    for given, sizes in shapes.items():
        if (name := _name(given, "shapes=")) not in positions:
            known = ", ".join(f"{alias!r} (tensor {indices[position]})" for alias, position in aliases.items())
            raise InputError(f"shapes= names {name!r}, but the model's inputs are {known or 'none'}")
        try:
            shape = tuple(map(operator.index, sizes))
        except TypeError as error:
            raise InputError(f"the shape of {name!r} must be a tuple of ints, not {sizes!r}") from error
        if min(shape, default=0) < 0:
            raise InputError(f"the shape of {name!r} must have no negative size, but is {list(shape)}")
        if found.setdefault(positions[name], shape) != shape:
            raise InputError(f"shapes= gives input {name!r} two shapes")
    return found
