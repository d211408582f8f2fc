"""A constant array in whatever order its kernel likes: packed weights and tables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import Constant
from .base import GPUObjectDescriptor, convert
from .resources import DataType, GPUBufferDescriptor, GPUResources


class BufferDescriptor(GPUObjectDescriptor):
    """Selectors: `Length()`, `Read(i)` and `GetPtr()`, counted in elements of `element_size` values.

    The type is that of `data`, unless its bytes are to be `read_as` another. Bytes must be 4-wide, and are read
    as ints unless `Read<float>` is asked.
    """

    def __init__(
        self,
        data: np.ndarray | Constant,
        element_size: int = 4,
        read_as: DataType | None = None,
        *,
        in_pairs: bool = False,
    ) -> None:
        self.value, self.element_size, self._in_pairs = Constant.of(data), element_size, in_pairs
        self.element_type = read_as or DataType(self.value.dtype.name)
        self.size, rest = divmod(self.value.nbytes, self.element_type.dtype.itemsize * element_size)
        self._bytes = self.element_type.dtype.itemsize == 1
        assert not rest and (element_size == 4 or not self._bytes)

    def get_gpu_resources(self) -> GPUResources:
        if self._bytes:
            buffer = GPUBufferDescriptor(DataType.INT32, self.access, 1)
        else:
            buffer = GPUBufferDescriptor(self.element_type, self.access, self.element_size, in_pairs=self._in_pairs)
        return GPUResources(["length"], buffers={"buffer": buffer})

    def scalars(self) -> dict[str, int | float]:
        return {"length": self.size}

    def perform_selector(self, selector: str, args: Sequence[str], template_args: Sequence[str] = ()) -> str:
        self._check(selector, args, {"Length": [0], "GetPtr": [0], "Read": [1]})
        if selector != "Read":
            return "@length" if selector == "Length" else "BUFFER_POINTER(@buffer)"
        value = f"READ_BUFFER(@buffer, {args[0]})"
        if self._bytes:
            value = f"unpack_{self.element_type.value}x4({value})"
            if tuple(template_args) == ("float",):
                return f"to_vec4({value})"
        return convert(value, self.element_type.scalar, template_args, self.element_size)
