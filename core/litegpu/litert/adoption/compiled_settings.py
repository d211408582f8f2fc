"""The settings of LiteRT's `CompiledModel`. They steer its own accelerators, and are accepted to no effect."""

from __future__ import annotations

import enum
from types import SimpleNamespace
from typing import Any

__all__ = [
    "CpuKernelMode",
    "CpuOptions",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "IntelOpenVinoOptions",
    "Options",
    "QualcommOptions",
]


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    DELEGATE = XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


class _Fields(SimpleNamespace):
    def __init__(self, *unnamed: Any, **fields: Any) -> None:
        super().__init__(**fields)

    @classmethod
    def create(cls, *unnamed: Any, **fields: Any) -> Any:
        return cls(*unnamed, **fields)


class CpuOptions(_Fields):
    num_threads = 0


class GpuOptions(_Fields):
    pass


class QualcommOptions(_Fields):
    pass


class IntelOpenVinoOptions(_Fields):
    GRAPH_BACKEND = SimpleNamespace(CPU=0, GPU=1, NPU=2)
    PERFORMANCE_MODE = SimpleNamespace(LATENCY=0, THROUGHPUT=1, CUMULATIVE_THROUGHPUT=2)


class EnvironmentOptions(_Fields):
    pass


class Environment(_Fields):
    def close(self) -> None:
        """It holds nothing."""

    def __enter__(self) -> Environment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Options(_Fields):
    def __init__(
        self,
        hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU,
        cpu_options: Any = None,
        gpu_options: Any = None,
        qualcomm_options: Any = None,
        intel_openvino_options: Any = None,
    ) -> None:
        super().__init__(
            hardware_accelerators=hardware_accelerators,
            cpu_options=cpu_options or CpuOptions(),
            gpu_options=gpu_options or GpuOptions(),
            qualcomm_options=qualcomm_options or QualcommOptions(),
            intel_openvino_options=intel_openvino_options or IntelOpenVinoOptions(),
        )
