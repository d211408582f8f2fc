"""A graph tensor as a kernel's argument."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from ..graph import Constant, Shape
from ..graph.sizes import larger
from .addressing import Layout, flat_index
from .base import GPUObjectDescriptor, SelectorError, convert, vector_of
from .resources import LONG, Access, DataType, GPUBufferDescriptor, GPUResources


@dataclass(eq=False)
class Storage:
    """A block of device memory, yet to be placed. Its type may narrow until source is generated."""

    name: str
    size: int
    data_type: DataType
    # Contents, for a constant.
    value: Constant | None = field(default=None, repr=False)
    # Written more than once: state, and values carried around a loop.
    mutable: bool = False
    # `narrow_type` would do.
    may_narrow: bool = False
    narrow_type: DataType = DataType.FLOAT16

    @property
    def nbytes(self) -> int:
        # Whole 16-byte vectors, so that any element size can bind it.
        return larger(-(-self.size * self.data_type.dtype.itemsize // 16), 1) * 16


@dataclass(frozen=True)
class View:
    storage: Storage
    layout: Layout

    @staticmethod
    def whole(storage: Storage) -> View:
        return View(storage, Layout.dense(storage.size))

    @property
    def is_whole(self) -> bool:
        return self.layout == Layout.dense(self.storage.size)


@dataclass(eq=False)
class TensorDescriptor(GPUObjectDescriptor):
    """An element is named by its row-major index, or by one coordinate for each axis of `shape`.

    `Read(i)` and `Write(value, i)` move one value. `Read4(i)` and `Write4(value, i)` move the four
    from a row-major index that is a multiple of 4; with coordinates, they lie in one row. `ReadHalf8(i)`
    gives eight as packed halves; `ReadBytes4(i)` and `ReadBytes16(i)` give the low bytes of integers, in an int
    and a uvec4. All work on any layout, in one access where it allows. `Length()` is the number of elements,
    and `Dim<axis>()` the size of an axis.

    An int64 moves alone. Read as an int, it stops at the ends of that range, so a bad index stays a bad one.
    """

    view: View
    shape: Shape
    logical_type: np.dtype
    # "float", "int" or LONG: what the kernel reads and writes, whatever is stored.
    compute_type: str
    access: Access = Access.READ
    # Values in each element of the bound buffer.
    lanes: int = 1

    @property
    def storage_type(self) -> DataType:
        return self.view.storage.data_type

    def for_selectors(self, selectors: Set[str]) -> TensorDescriptor:
        used, layout = selectors - {"Length", "Dim"}, self.view.layout
        if LONG in (self.compute_type, self.storage_type.scalar):
            return replace(self, lanes=1)
        if used == {"ReadHalf8"} and self.storage_type is DataType.FLOAT16 and layout.aligned(8):
            return replace(self, lanes=8)
        if used == {"ReadBytes16"} and self.storage_type.dtype.itemsize == 1 and layout.aligned(16):
            return replace(self, lanes=16)
        return replace(self, lanes=4 if not used & {"Read", "Write"} and layout.aligned(4) else 1)

    def get_gpu_resources(self) -> GPUResources:
        if self.lanes > 4:
            buffer = GPUBufferDescriptor(DataType.UINT32, self.access, 4)
        elif self.storage_type.dtype.itemsize in (1, 8):
            buffer = GPUBufferDescriptor(DataType.INT32, self.access, 1)
        else:
            buffer = GPUBufferDescriptor(self.storage_type, self.access, self.lanes)
        return GPUResources(["length"], buffers={"buffer": buffer})

    def scalars(self) -> dict[str, int | float]:
        return {"length": self.view.layout.size}

    def perform_selector(self, selector: str, args: Sequence[str], template_args: Sequence[str] = ()) -> str:
        rank = max(len(self.shape), 1)
        reads = dict.fromkeys(("Read", "Read4", "ReadHalf8", "ReadBytes4", "ReadBytes16"), (1, rank))
        self._check(
            selector, args, {"Length": [0], "Dim": [0], "Write": (2, rank + 1), "Write4": (2, rank + 1), **reads}
        )
        if selector == "Length":
            return "@length"
        if selector == "Dim":
            if list(template_args) not in [[str(axis)] for axis in range(len(self.shape))]:
                raise SelectorError(f"TensorDescriptor.Dim needs an axis below {len(self.shape)}, as in Dim<0>()")
            return str(self.shape[int(template_args[0])])
        if selector.startswith("Write"):
            return self._store(args[0], self._address(args[1:])) if selector == "Write" else self._write4(args)
        if selector == "ReadHalf8":
            return self._read_half8(args)
        if selector == "Read4" and self.storage_type is DataType.INT64:
            (wanted,) = template_args or [self.compute_type]
            values = [convert(self._load(self._address(args, lane)), LONG, [wanted], 1) for lane in range(4)]
            return f"{vector_of(wanted)}({', '.join(values)})"
        if selector.startswith("ReadBytes"):
            return self._read_bytes4(args) if selector == "ReadBytes4" else self._read_bytes16(args)
        value, lanes = (self._load(self._address(args)), 1) if selector == "Read" else (self._read4(args), 4)
        return convert(value, self.storage_type.scalar, template_args or [self.compute_type], lanes)

    def _address(self, coordinates: Sequence[str], step: int = 0) -> str:
        layout = self.view.layout
        if not step:
            return layout.address(self.shape, coordinates)
        if layout.whole_runs(16 if step > 7 else 8 if step > 3 else 4):
            return f"{layout.address(self.shape, coordinates)} + {step * layout.inner[1]}"
        return layout.address(self.shape, [f"{flat_index(self.shape, coordinates)} + {step}"])

    def _load(self, address: str) -> str:
        if self.storage_type is DataType.INT64:
            return f"ivec4(READ_BUFFER(@buffer, ({address}) * 2), READ_BUFFER(@buffer, ({address}) * 2 + 1), 0, 0)"
        if self.storage_type.dtype.itemsize == 1:
            return f"pick_{self.storage_type.value}(READ_BUFFER(@buffer, ({address}) >> 2), {address})"
        return f"READ_BUFFER(@buffer, {address})"

    def _read4(self, coordinates: Sequence[str], step: int = 0) -> str:
        vector = vector_of(self.storage_type.scalar)
        if self.lanes == 4:
            value = f"READ_BUFFER(@buffer, ({self._address(coordinates, step)}) >> 2)"
            return f"unpack_{self.storage_type.value}x4({value})" if self.storage_type.dtype.itemsize == 1 else value
        if self.view.layout.inner[1] == 0 and self.view.layout.whole_runs(4):
            return f"{vector}({self._load(self._address(coordinates, step))})"
        return f"{vector}({', '.join(self._load(self._address(coordinates, step + lane)) for lane in range(4))})"

    def _read_half8(self, coordinates: Sequence[str]) -> str:
        if self.lanes == 8:
            return f"READ_BUFFER(@buffer, ({self._address(coordinates)}) >> 3)"
        return f"pack_half8({self._read4(coordinates)}, {self._read4(coordinates, 4)})"

    def _read_bytes4(self, coordinates: Sequence[str], step: int = 0) -> str:
        if self.lanes == 4 and self.storage_type.dtype.itemsize == 1:
            return f"READ_BUFFER(@buffer, ({self._address(coordinates, step)}) >> 2)"
        return f"pack_bytes({self._read4(coordinates, step)})"

    def _read_bytes16(self, coordinates: Sequence[str]) -> str:
        if self.lanes == 16:
            return f"READ_BUFFER(@buffer, ({self._address(coordinates)}) >> 4)"
        return f"uvec4({', '.join(f'uint({self._read_bytes4(coordinates, step)})' for step in range(0, 16, 4))})"

    def _store(self, value: str, address: str) -> str:
        if self.storage_type.dtype.itemsize < 4:
            raise SelectorError("a thread must own whole 32-bit words: halves and bytes are written 4-wide")
        value = convert(value, self.compute_type, [self.storage_type.scalar], 1)
        if self.storage_type is DataType.INT64:
            words = [f"WRITE_BUFFER(@buffer, ({address}) * 2 + {k}, both_words.{c});" for k, c in enumerate("xy")]
            return f"{{ {LONG} both_words = {value}; {' '.join(words)} }}"
        return f"WRITE_BUFFER(@buffer, {address}, {value})"

    def _write4(self, args: Sequence[str]) -> str:
        value, coordinates = f"({args[0]})", args[1:]
        if self.lanes != 4:
            stores = [self._store(f"{value}.{c}", self._address(coordinates, k)) for k, c in enumerate("xyzw")]
            return f"{{ {'; '.join(stores)}; }}"
        value = convert(value, self.compute_type, [self.storage_type.scalar], 4)
        if self.storage_type is DataType.FLOAT16:
            # An attention mask must stay finite, or its softmax turns into NaN.
            value = f"within_halves({value})"
        elif self.storage_type.dtype.itemsize == 1:
            value = f"pack_bytes({value})"
        return f"WRITE_BUFFER(@buffer, ({self._address(coordinates)}) >> 2, {value})"
