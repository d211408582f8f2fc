"""A model's state, which stays on the device between calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..backend.interfaces import Buffer
from ..compiler.plan import Plan, Variable
from ..compiler.state import changed_variable
from ..device.opened import Context
from ..errors import UnsupportedError
from ..graph import Shape
from .steps import run_steps


class Variables:
    def __init__(self, context: Context) -> None:
        self.shapes: dict[str, Shape] = {}
        # Those that only the CPU touches.
        self.host: dict[str, np.ndarray] = {}
        self._context = context
        self._initial: dict[str, np.ndarray] = {}
        self._on_device: dict[str, Variable] = {}
        self._buffers: dict[str, Buffer] = {}

    def move_to(self, context: Context) -> None:
        assert not self._buffers, "the state is already on a device"
        self._context = context

    def adopt(self, plan: Plan) -> None:
        """Takes on the variables that a plan brings, if they fit those that are there."""
        # An initialiser has no inputs, so its values are worked out now, like any constant.
        assigned = dict(self._initial)
        run_steps(plan.initialisers, {}, assigned, {})
        initial = {v.key: np.array(v.initial) for v in plan.variables if v.initial is not None} | assigned
        on_device = {variable.key: variable for variable in plan.variables} | self._on_device
        for key, size, dtype, _ in plan.variables:
            if (on_device[key].size, on_device[key].dtype) != (size, dtype) or (
                key in initial and initial[key].size != size
            ):
                raise changed_variable(key)
        for key in plan.host_variables.keys() & on_device.keys():
            raise UnsupportedError(f"the variable {key!r} is on the GPU, but {plan.host_variables[key]}")
        self._initial, self._on_device = initial, on_device
        self.shapes.update(plan.variable_shapes)
        if plan.initialisers:
            self.host.update(assigned | self.host)

    def declare(self, key: str, initial: np.ndarray) -> bool:
        """Sets a variable's shape and reset value. If it had another shape, nothing compiled for that may run."""
        changed = self.shapes.get(key, initial.shape) != initial.shape
        self.shapes[key], self._initial[key] = initial.shape, initial
        if changed:
            self._on_device.pop(key, None)
        if changed and key in self._buffers:
            self._context.release(self._buffers.pop(key))
        return changed

    def place(self, key: str) -> Buffer:
        if key not in self._buffers:
            _, size, dtype, _ = self._on_device[key]
            nbytes = max(-(-size * dtype.itemsize // 16), 1) * 16
            with self._context.guard():
                buffer = self._context.track(self._context.device.allocate(nbytes))
            try:
                self._fill(key, buffer)
            except BaseException:
                self._context.release(buffer)
                raise
            self._buffers[key] = buffer
        return self._buffers[key]

    def _fill(self, key: str, buffer: Buffer, value: np.ndarray | None = None) -> None:
        _, size, dtype, _ = self._on_device[key]
        values = np.zeros(buffer.size // dtype.itemsize, dtype)
        values[:size] = np.reshape(self._initial.get(key, 0) if value is None else value, -1)
        with self._context.guard():
            buffer.write(0, values)

    def _fetch(self, key: str) -> np.ndarray:
        values = np.empty(self._on_device[key].size, self._on_device[key].dtype)
        with self._context.guard():
            self._buffers[key].read(0, values)
        return values

    def read(self, key: str) -> np.ndarray:
        """The current value, as float32, int32 or int64."""
        return self._fetch(key).reshape(self.shapes[key]) if key in self._buffers else self.host[key].copy()

    def write(self, key: str, value: np.ndarray) -> None:
        if key in self._on_device and self._on_device[key].size:
            self._fill(key, self.place(key), value)
        else:
            # Should a later stage put it on the device, it starts there with this value.
            self.host[key] = self._initial[key] = value.copy()

    @contextmanager
    def undone(self, always: bool = False) -> Iterator[None]:
        """Puts the state back if the block fails: each of a call's plans commits its own. Or `always`, for trials."""
        host, saved, keep = dict(self.host), {key: self._fetch(key) for key in self._buffers}, False
        try:
            yield
            keep = not always
        finally:
            if not keep:
                self.host = self._initial | host
                for key, buffer in self._buffers.items():
                    self._fill(key, buffer, saved.get(key))

    def reset(self) -> None:
        self.host = dict(self._initial)
        for key, buffer in self._buffers.items():
            self._fill(key, buffer)

    def close(self) -> None:
        self.host, self._initial = {}, {}
        while self._buffers:
            self._context.release(self._buffers.popitem()[1])
