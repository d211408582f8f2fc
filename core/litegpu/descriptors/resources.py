"""Declarations of what a descriptor needs from the device. They hold no data."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, Flag
from functools import cached_property

import numpy as np

# What a kernel holds one int64 in: the low word is its x, the high one its y, and the rest means nothing.
LONG = "ivec4"


class Access(Flag):
    READ = 1
    WRITE = 2
    READ_WRITE = 3


class MemoryType(Enum):
    GLOBAL = "global"
    CONSTANT = "constant"


class DataType(Enum):
    """How values lie in memory. A dialect meets only the first four: the others are made of 32-bit words."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT32 = "int32"
    UINT32 = "uint32"
    INT8 = "int8"
    UINT8 = "uint8"
    INT64 = "int64"

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(self.value)

    @cached_property
    def scalar(self) -> str:
        """The kernel language's type for one such value, once it is read."""
        return "float" if self.dtype.kind == "f" else {"uint32": "uint", "int64": LONG}.get(self.value, "int")


@dataclass(frozen=True)
class GPUBufferDescriptor:
    """An array of elements of `element_size` (1 or 4) values. Single halves are never written."""

    data_type: DataType
    access: Access
    element_size: int
    memory_type: MemoryType = MemoryType.GLOBAL
    # The number of elements; given for constant memory only, which is read-only and 4-wide.
    length: int = 0
    # A hint for 4-wide halves: elements 2i and 2i + 1 are always read together, so one load may serve both.
    in_pairs: bool = False


@dataclass(frozen=True)
class GPUImage2DDescriptor:
    data_type: DataType
    access: Access


@dataclass
class GPUResources:
    ints: list[str] = field(default_factory=list)
    floats: list[str] = field(default_factory=list)
    buffers: dict[str, GPUBufferDescriptor] = field(default_factory=dict)
    images2d: dict[str, GPUImage2DDescriptor] = field(default_factory=dict)
