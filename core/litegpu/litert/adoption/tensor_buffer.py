"""LiteRT's `TensorBuffer`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ..interpreter_errors import InputRuntimeError

__all__ = ["TensorBuffer"]


class TensorBuffer:
    """Bytes on the host. As in LiteRT, they may be written and read as any type."""

    def __init__(self, array: np.ndarray, resizable: bool = False) -> None:
        self._held: np.ndarray | None = array
        self._resizable = resizable

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> TensorBuffer:
        """The buffer is the array's own memory."""
        if not _checked(data_array).flags.c_contiguous:
            raise InputError("data_array must be C-contiguous to be used in place; use np.ascontiguousarray")
        return cls(data_array.reshape(-1))

    def write(self, data_array: np.ndarray) -> None:
        self._view(_checked(data_array).shape, data_array.dtype)[...] = data_array

    def read(self, num_elements: int, output_dtype: Any) -> np.ndarray:
        return self._view((num_elements,), _checked(np.empty(0, output_dtype)).dtype).copy()

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self._array.dtype.name, "shape": list(self._array.shape)}

    def destroy(self) -> None:
        self._held = None

    @property
    def _array(self) -> np.ndarray:
        if self._held is None:
            raise InputError("the TensorBuffer has been destroyed")
        return self._held

    def _view(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        size, raw = math.prod(shape) * np.dtype(dtype).itemsize, self._array.reshape(-1).view(np.uint8)
        if size > raw.size:
            raise InputRuntimeError(f"{np.dtype(dtype)}{list(shape)} is larger than the buffer's {raw.size} bytes")
        return raw[:size].view(dtype).reshape(shape)

    def _receive(self, result: np.ndarray) -> None:
        if self._resizable and result.shape != self._array.shape:
            self._held = np.array(result)
        else:
            self._view(result.shape, result.dtype)[...] = result


def _checked(array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise InputError(f"data_array must be a NumPy array, not {type(array).__name__}")
    # Taken as bytes, doubles would pass for twice as many floats.
    if array.dtype.kind in "OSU" or array.dtype == np.float64:
        raise InputError(f"Unsupported dtype: {array.dtype}; convert the array to the tensor's type")
    return array
