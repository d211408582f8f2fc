"""A read-only row of 4-vectors: biases and other per-channel constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..graph import Constant
from .base import GPUObjectDescriptor, SelectorError, convert
from .resources import DataType, GPUBufferDescriptor, GPUImage2DDescriptor, GPUResources, MemoryType


class LinearStorageType(Enum):
    BUFFER = "buffer"
    TEXTURE_2D = "texture_2d"


@dataclass(eq=False)
class TensorLinearDescriptor(GPUObjectDescriptor):
    """Selectors: `Length()`, `Read(i)` and, for buffers, `GetPtr()`. All count whole 4-vectors."""

    storage_type: LinearStorageType = LinearStorageType.BUFFER
    element_type: DataType = DataType.FLOAT32
    memory_type: MemoryType = MemoryType.GLOBAL
    size: int = 0

    def __post_init__(self) -> None:
        if self.element_type not in (DataType.FLOAT32, DataType.FLOAT16):
            raise InputError(f"a linear tensor holds float32 or float16, not {self.element_type.value}")

    def upload_linear_data(self, values: ArrayLike | Constant, aligned_size: int = 0) -> None:
        """Keeps `values`, padded with zeros to `aligned_size` 4-vectors, or to as few as hold them."""
        given = values if isinstance(values, Constant) else Constant.of(np.array(values))
        flat = given.reshape((given.size,)).astype(self.element_type.dtype)
        needed = -(-flat.size // 4)
        if aligned_size and aligned_size < needed:
            raise InputError(f"{flat.size} values need an aligned_size of {needed} or more, not {aligned_size}")
        self.size = aligned_size or needed
        self.value = flat.pad([(0, 4 * self.size - flat.size)]).reshape((self.size, 4))

    def get_gpu_resources(self) -> GPUResources:
        if self.storage_type is LinearStorageType.TEXTURE_2D:
            return GPUResources(["length"], images2d={"tex2d": GPUImage2DDescriptor(self.element_type, self.access)})
        length = self.size if self.memory_type is MemoryType.CONSTANT else 0
        buffer = GPUBufferDescriptor(self.element_type, self.access, 4, self.memory_type, length)
        return GPUResources(["length"], buffers={"buffer": buffer})

    def scalars(self) -> dict[str, int | float]:
        return {"length": self.size}

    def perform_selector(self, selector: str, args: Sequence[str], template_args: Sequence[str] = ()) -> str:
        in_buffer = self.storage_type is LinearStorageType.BUFFER
        self._check(selector, args, {"Length": [0], "GetPtr": [0], "Read": [1]})
        if selector == "Read":
            value = f"READ_BUFFER(@buffer, {args[0]})" if in_buffer else f"READ_IMAGE(@tex2d, {args[0]}, 0)"
            return convert(value, "float", template_args, 4)
        if selector == "GetPtr" and not in_buffer:
            raise SelectorError("TensorLinearDescriptor.GetPtr needs BUFFER storage, not a texture")
        return "@length" if selector == "Length" else "BUFFER_POINTER(@buffer)"
