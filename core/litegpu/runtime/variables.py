"""A model's state, which stays on the device between calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..backend.interfaces import Buffer, BufferView
from ..descriptors import DataType, Storage, View
from ..device.opened import Context
from ..errors import UnsupportedError
from ..graph import Graph, Node, Shape, Tensor
from .host import run_graph


class Variables:
    def __init__(self, context: Context | None) -> None:
        self.shapes: dict[str, Shape] = {}
        # Those that only the CPU touches.
        self.host: dict[str, np.ndarray] = {}
        self._context = context
        self._initial: dict[str, np.ndarray] = {}
        self._storages: dict[str, Storage] = {}
        self._buffers: dict[Storage, Buffer] = {}

    def call_once(self, node: Node) -> None:
        """An initialiser has no inputs, so its values are worked out at load, like any constant."""
        run_graph(Graph([node], [], []), [], self._initial)
        self.host.update(self._initial | self.host)

    def declare(self, key: str, initial: np.ndarray) -> bool:
        """Sets a variable's shape and reset value. If it had another shape, nothing compiled for that may run."""
        changed = self.shapes.get(key, initial.shape) != initial.shape
        self.shapes[key], self._initial[key] = initial.shape, initial
        storage = self._storages.pop(key, None) if changed else None
        if storage is not None and storage in self._buffers and self._context is not None:
            self._context.release(self._buffers.pop(storage))
        return changed

    def view(self, node: Node, value: Tensor) -> View:
        key = node.attrs["variable"]
        if node.attrs.get("initial") is not None:
            self._initial.setdefault(key, np.array(node.attrs["initial"]))
        stored = DataType.FLOAT32 if value.dtype.kind == "f" else DataType.INT32
        storage = self._storages.setdefault(key, Storage(key, value.size, stored, mutable=True))
        initial_size = self._initial[key].size if key in self._initial else value.size
        if (storage.size, initial_size, storage.data_type) != (value.size, value.size, stored):
            raise UnsupportedError(f"the variable {key!r} changes its size or type, which a device's cannot")
        return View.whole(storage)

    def on_device(self, key: object) -> bool:
        return key in self._storages

    def holds(self, storage: Storage) -> bool:
        return self._storages.get(storage.name) is storage

    def place(self, storage: Storage) -> BufferView:
        if storage not in self._buffers:
            assert self._context is not None
            with self._context.guard():
                buffer = self._context.track(self._context.device.allocate(storage.nbytes))
            try:
                self._initialise(storage, buffer)
            except BaseException:
                self._context.release(buffer)
                raise
            self._buffers[storage] = buffer
        return self._buffers[storage].view(0, storage.nbytes)

    def _initialise(self, storage: Storage, buffer: Buffer, value: np.ndarray | None = None) -> None:
        assert self._context is not None
        values = np.zeros(storage.nbytes // 4, storage.data_type.dtype)
        values[: storage.size] = np.reshape(self._initial.get(storage.name, 0) if value is None else value, -1)
        with self._context.guard():
            buffer.write(0, values)

    def read(self, key: str) -> np.ndarray:
        """The current value, as float32 or int32."""
        storage = self._storages.get(key)
        if storage is None or storage not in self._buffers:
            return self.host[key].copy()
        values = np.empty(storage.size, storage.data_type.dtype)
        assert self._context is not None
        with self._context.guard():
            self._buffers[storage].read(0, values)
        return values.reshape(self.shapes[key])

    def write(self, key: str, value: np.ndarray) -> None:
        storage = self._storages.get(key)
        if storage is not None and storage.size:
            self._initialise(storage, self.place(storage).buffer, value)
        else:
            # Should a later stage put it on the device, it starts there with this value.
            self.host[key] = self._initial[key] = value.copy()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what trial runs do to the state."""
        assert self._context is not None
        saved = {storage: np.empty(storage.nbytes, np.uint8) for storage in self._buffers}
        with self._context.guard():
            for storage, values in saved.items():
                self._buffers[storage].read(0, values)
        try:
            yield
        finally:
            for storage, buffer in self._buffers.items():
                if storage not in saved:
                    self._initialise(storage, buffer)
                    continue
                with self._context.guard():
                    buffer.write(0, saved[storage])

    def reset(self) -> None:
        self.host = dict(self._initial)
        for storage, buffer in self._buffers.items():
            self._initialise(storage, buffer)

    def close(self) -> None:
        self.host, self._initial = {}, {}
        while self._buffers and self._context is not None:
            self._context.release(self._buffers.popitem()[1])
