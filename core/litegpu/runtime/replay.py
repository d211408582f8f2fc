"""The hot path: a recorded batch, and the host's side of its transfers."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np

from ..backend.interfaces import Job, Recording
from ..device.opened import Context
from ..errors import InputError
from ..graph import Origin, Tensor
from ..kernels.toolkit.context import Batch, fits_int32

Values = MutableMapping[Tensor, np.ndarray]

_BYTE = np.dtype(np.uint8)
_CLEAR_FLAG = np.zeros(4, np.uint8)


@dataclass(frozen=True)
class DispatchInfo:
    """What is remembered of a kernel, for profiles and dumps."""

    name: str
    origins: tuple[Origin, ...]
    source: str
    groups: int
    threads: int
    # Of all that it binds.
    nbytes: int
    barrier: bool
    choice: str | None


def _wire_type(tensor: Tensor, stored: np.dtype) -> np.dtype:
    """The type in which a tensor's bytes are those of its storage."""
    return tensor.dtype if tensor.dtype.itemsize == stored.itemsize or tensor.dtype.kind == "c" else stored


class Replay:
    def __init__(
        self, context: Context, batch: Batch, job: Job, recording: Recording, dispatches: list[DispatchInfo]
    ) -> None:
        self._context = context
        self.job, self.recording, self.dispatches = job, recording, dispatches
        self._uploads = [(t, _wire_type(t, s.data_type.dtype)) for t, s in batch.uploads.items() if t.size]
        self._downloads = [(t, _wire_type(t, s.data_type.dtype)) for t, s in batch.downloads.items()]
        self._converted = [tensor for tensor, wire in self._downloads if wire != tensor.dtype]
        self._errors = batch.errors if batch.flag else None

    def run(self, values: Values, targets: Mapping[Tensor, np.ndarray]) -> None:
        payload = self._payload(values)
        raw = self._landing(values, targets)
        # Not `guard`, which costs two microseconds.
        try:
            self.recording.run(payload, raw)
        except Exception as error:
            raise self._context.failure(error)  # noqa: B904
        self._settle(values, raw)

    def submit(self, recording: Recording, values: Values) -> None:
        payload = self._payload(values)
        with self._context.guard():
            recording.submit(payload)

    def collect(self, recording: Recording, values: Values) -> None:
        raw = self._landing(values, {})
        with self._context.guard():
            recording.collect(raw)
        self._settle(values, raw)

    def profile(self) -> list[float]:
        with self._context.guard():
            return self.recording.profile()

    def _payload(self, values: Values) -> list[np.ndarray]:
        raw = []
        for tensor, wire in self._uploads:
            array = values[tensor]
            if array.dtype != wire:
                if array.dtype.kind == "i" and not fits_int32(array):
                    raise InputError(f"{tensor.name!r} has values beyond the 32 bits that a GPU's integers hold")
                array = array.astype(wire)
            raw.append(array.ravel().view(_BYTE))
        if self._errors:
            raw.append(_CLEAR_FLAG)
        return raw

    def _landing(self, values: Values, targets: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
        raw = []
        for tensor, wire in self._downloads:
            array = targets.get(tensor)
            if array is None or array.dtype != wire:
                array = np.empty(tensor.shape, wire)
            values[tensor] = array
            raw.append(array.ravel().view(_BYTE))
        if self._errors:
            raw.append(np.empty(4, np.uint8))
        return raw

    def _settle(self, values: Values, raw: list[np.ndarray]) -> None:
        if self._errors and (code := int(raw[-1].view(np.int32)[0])):
            raise InputError(self._errors[code - 1])
        for tensor in self._converted:
            with np.errstate(over="ignore"):
                values[tensor] = values[tensor].astype(tensor.dtype)
