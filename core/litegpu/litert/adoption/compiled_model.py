"""LiteRT's `CompiledModel`, on top of the stand-in interpreter."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ...runtime.report import Report
from ...tflite.flatbuffer import decode
from ..interpreter_errors import InputRuntimeError, StateError, running
from . import compiled_settings
from .compiled_settings import *  # noqa: F403
from .stand_in import Interpreter
from .tensor_buffer import TensorBuffer

__all__ = ["CompiledModel", "TensorBuffer", *compiled_settings.__all__]

Details = dict[str, Any]

# LiteRT's key for the main graph of a file without signatures.
_PLACEHOLDER = "<placeholder signature>"
_HOST_MEMORY = 1


@dataclass
class _Entry:
    """A signature. Its tensors' details are by name, in the graph's order."""

    key: str
    inputs: dict[str, Details]
    outputs: dict[str, Details]
    # None for a file's only graph, which the interpreter runs itself.
    runner: Any


class CompiledModel:
    """Runs wherever the stand-in interpreter would, whichever accelerator is asked for."""

    def __init__(self, source: Mapping[str, Any], hardware_accel: Any, environment: Any, options: Any) -> None:
        if hardware_accel is not None and options is not None:
            raise InputError("Pass either options or hardware_accel, not both.")
        self.environment = environment or compiled_settings.Environment()
        threads = max(options.cpu_options.num_threads, 1) if options else 1
        with running:
            self._held: Interpreter | None = Interpreter(**source, num_threads=threads)
        model = decode(self._interpreter._source.snapshot().data)
        records = model["signature_defs"] or [{"signature_key": _PLACEHOLDER, "subgraph_index": 0}]
        self._entries = []
        for record in records:
            key, alone = record["signature_key"], len(records) == 1 and record["subgraph_index"] == 0
            graph = model["subgraphs"][record["subgraph_index"]]
            sides = [_ports(graph, side, record.get(side)) for side in ("inputs", "outputs")]
            runner = None if alone else self._interpreter.get_signature_runner(key)
            self._entries.append(_Entry(key, sides[0], sides[1], runner))
        if self._entries[0].runner is None:
            # The stored sizes of open axes need not make a valid graph.
            is_open = any(-1 in each["shape_signature"] for each in self._interpreter.get_input_details())
            with suppress(RuntimeError) if is_open else running:
                self._interpreter.allocate_tensors()
        for entry in self._entries:
            self._describe(entry, entry.inputs)
            self._describe(entry, entry.outputs)

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: Any = None,
        environment: Any = None,
        options: Any = None,
    ) -> CompiledModel:
        return cls({"model_path": model_path}, hardware_accel, environment, options)

    @classmethod
    def from_buffer(
        cls, model_data: bytes, hardware_accel: Any = None, environment: Any = None, options: Any = None
    ) -> CompiledModel:
        return cls({"model_content": bytes(model_data)}, hardware_accel, environment, options)

    @property
    def report(self) -> Report:
        return self._interpreter.report

    def is_fully_accelerated(self) -> bool:
        return self.report.device is not None and not self.report.cpu_ops

    def get_num_signatures(self) -> int:
        return len(self._entries)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {each.key: {"inputs": list(each.inputs), "outputs": list(each.outputs)} for each in self._entries}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        key = self._entry(index).key
        return {"key": key, **self.get_signature_list()[key]}

    def get_signature_index(self, key: str) -> int:
        return next((index for index, entry in enumerate(self._entries) if entry.key == key), -1)

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Details]:
        return {name: dict(details) for name, details in self._entry(signature_key).inputs.items()}

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Details]:
        return {name: dict(details) for name, details in self._entry(signature_key).outputs.items()}

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> dict[str, Any]:
        return _requirements(_pick(self._entry(signature_index).inputs, input_index, "input"))

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> dict[str, Any]:
        return _requirements(_pick(self._entry(signature_index).outputs, output_index, "output"))

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return _buffer_for(_pick(self._entry(signature_key).inputs, input_name, "input"))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return _buffer_for(_pick(self._entry(signature_key).outputs, output_name, "output"))

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return list(map(_buffer_for, self._entry(signature_index).inputs.values()))

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return list(map(_buffer_for, self._entry(signature_index).outputs.values()))

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        self._resize(self._entry(signature_index), input_index, dims, strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        self._resize(self._entry(signature_key), input_name, dims, strict)

    def run_by_name(
        self, signature_key: str, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
    ) -> None:
        entry = self._entry(signature_key)
        inputs = [_pick(input_map, name, "input buffer") for name in entry.inputs]
        self._run(entry, inputs, [_pick(output_map, name, "output buffer") for name in entry.outputs])

    def run_by_index(
        self, signature_index: int, input_buffers: Sequence[TensorBuffer], output_buffers: Sequence[TensorBuffer]
    ) -> None:
        self._run(self._entry(signature_index), input_buffers, output_buffers)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
        self._held = None

    def __enter__(self) -> CompiledModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _interpreter(self) -> Interpreter:
        if self._held is None:
            raise StateError("this model has been closed; load it again")
        return self._held

    def _entry(self, which: int | str) -> _Entry:
        return _pick({entry.key: entry for entry in self._entries}, which, "signature")

    def _known(self, entry: _Entry) -> dict[int, Details]:
        """The interpreter's details of the inputs and outputs, by tensor index."""
        if entry.runner is None:
            found = self._interpreter.get_input_details() + self._interpreter.get_output_details()
        else:
            found = [*entry.runner.get_input_details().values(), *entry.runner.get_output_details().values()]
        return {details["index"]: details for details in found}

    def _describe(self, entry: _Entry, ports: Mapping[str, Details]) -> None:
        known = self._known(entry)
        for port in ports.values():
            port.update(
                dtype=np.dtype(known[port["index"]]["dtype"]).name, shape=known[port["index"]]["shape"].tolist()
            )

    def _resize(self, entry: _Entry, which: int | str, dims: Sequence[int], strict: bool) -> None:
        port, shape = _pick(entry.inputs, which, "input"), [int(size) for size in dims]
        allowed = self._known(entry)[port["index"]]["shape_signature"].tolist()
        fits = len(shape) == len(allowed) and all(free in (-1, n) for free, n in zip(allowed, shape, strict=True))
        if min(shape, default=0) < 0 or (strict and not fits):
            raise InputRuntimeError(f"Cannot resize input {which!r} from {allowed} to {shape}")
        port["shape"] = shape
        if entry.runner is None:
            self._interpreter.resize_tensor_input(port["index"], shape)
            # The shapes may fit together only once the other inputs have been resized too.
            with suppress(RuntimeError):
                self._interpreter.allocate_tensors()
                self._describe(entry, entry.outputs)

    def _run(self, entry: _Entry, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> None:
        if (len(inputs), len(outputs)) != (len(entry.inputs), len(entry.outputs)):
            raise InputRuntimeError(
                f"signature {entry.key!r} takes buffers for the inputs {list(entry.inputs)} and the outputs "
                f"{list(entry.outputs)}, but got {len(inputs)} and {len(outputs)}"
            )
        interpreter, pairs = self._interpreter, zip(entry.inputs.items(), inputs, strict=True)
        arrays = {name: buffer._view(port["shape"], port["dtype"]) for (name, port), buffer in pairs}
        if entry.runner is None:
            interpreter.allocate_tensors()
            for name, array in arrays.items():
                interpreter.set_tensor(entry.inputs[name]["index"], array)
            interpreter.invoke()
            results = {name: interpreter.get_tensor(port["index"]) for name, port in entry.outputs.items()}
        else:
            results = entry.runner(**arrays)
        for (name, port), buffer in zip(entry.outputs.items(), outputs, strict=True):
            buffer._receive(np.asarray(results[name]))
            port["shape"] = list(results[name].shape)


def _ports(graph: Mapping[str, Any], side: str, named: Sequence[Mapping[str, Any]] | None) -> dict[str, Details]:
    indices = [] if graph[side] is None else graph[side].tolist()
    names = {index: graph["tensors"][index]["name"] or "" for index in indices}
    pairs = [(each["name"], each["tensor_index"]) for each in named or ()]
    pairs = sorted(pairs, key=lambda pair: indices.index(pair[1])) or [(names[index], index) for index in indices]
    return {key: {"name": names[index], "index": index} for key, index in pairs}


def _pick(items: Mapping[str, Any], which: int | str, what: str) -> Any:
    """By name or by position."""
    if isinstance(which, str) and which in items:
        return items[which]
    if not isinstance(which, str) and 0 <= which < len(items):
        return list(items.values())[which]
    raise InputRuntimeError(f"there is no {what} {which!r}; there are: {', '.join(items) or 'none'}")


def _buffer_for(port: Details) -> TensorBuffer:
    return TensorBuffer(np.zeros(port["shape"], port["dtype"]), resizable=True)


def _requirements(port: Details) -> dict[str, Any]:
    size = math.prod(port["shape"]) * np.dtype(port["dtype"]).itemsize
    return {"buffer_size": size, "supported_types": [_HOST_MEMORY]}
