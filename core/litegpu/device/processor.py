"""The host as a device. It can hold no tensor, so its plans are all host steps, and run as any other plan does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from ..backend.discovery import DeviceEntry, Plugin
from ..backend.info import GpuInfo
from ..backend.interfaces import Adapter, Device
from ..errors import DeviceError
from ..graph import Graph
from ..kernels.toolkit.registry import Build
from .opened import Context

_INFO = GpuInfo(name="the CPU", kind="software", driver_version="", max_buffer_bytes=0)


class _NoDevice(Device):
    info = _INFO

    def allocate(self, *_: object) -> NoReturn:
        raise DeviceError("there is no usable GPU")

    compile = record = allocate  # type: ignore[assignment]

    def release(self) -> None:
        """It holds nothing."""


class HostContext(Context):
    def __init__(self) -> None:
        super().__init__(
            DeviceEntry("cpu", "cpu", _INFO.name, _INFO.kind, _INFO, Adapter(_INFO, _NoDevice), Plugin("cpu"))
        )
        self.listed = self.dialect_digest = None

    @property
    def forked(self) -> bool:
        """NumPy survives a fork."""
        return False

    def own_passes(self) -> Sequence[Callable[[Graph], Graph]]:
        return ()

    def own_kernels(self) -> Mapping[str, Sequence[Build]]:
        return {}
