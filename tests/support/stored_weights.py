"""Quantised matrices in each form that a file can store."""

import numpy as np

from litegpu.plugin import GpuInfo
from litegpu.testing import quantization
from litegpu.tflite.flatbuffer import decode, encode

CARD = GpuInfo(name="card", kind="discrete", driver_version="1", subgroup_size=32, matrix_shape=(16, 16, 16))

# The stored type, the rows and depth, and how many rows and how much of the depth one scale serves; 0 is all.
FORMS = {
    "int8 by row": ("INT8", 131, 130, 1, 0, False),
    "int8 asymmetric": ("INT8", 132, 128, 1, 0, True),
    "int8 in blocks": ("INT8", 130, 132, 1, 12, False),
    "uint8 whole": ("UINT8", 129, 129, 0, 0, True),
    "int4 by row": ("INT4", 131, 133, 1, 0, False),
    "int4 in blocks": ("INT4", 134, 128, 1, 32, False),
    "uint4 in asymmetric blocks": ("UINT4", 130, 144, 1, 16, True),
    "int2 in blocks": ("INT2", 129, 160, 1, 32, False),
    "int2 in small blocks": ("INT2", 140, 126, 1, 6, True),
}


class Stored:
    """A quantised constant, and its real values by the schema's formula."""

    def __init__(self, b, kind, rows, depth, by_row, block, asymmetric):
        self.kind, self.bits = kind, int(kind[-1])
        low = 0 if kind[0] == "U" else -(2 ** (self.bits - 1))
        self.values = b.rng.integers(low, low + 2**self.bits, (rows, depth)).astype(np.uint8 if low == 0 else np.int8)
        table = (rows, depth // block) if block else (rows, 1) if by_row else (1, 1)
        scale = b.rng.integers(8, 99, table) / 2 ** (9 + self.bits)
        zero = b.rng.integers(low, low + 2**self.bits, table) * asymmetric
        self.real = (self.values - zero.repeat(depth // table[1], 1)) * scale.repeat(depth // table[1], 1)
        quant = quantization(scale, zero, block_size=block) if block else quantization(scale.ravel(), zero.ravel())
        self.tensor = b.constant(self.values, quant)
        self.nbytes = self.values.size * self.bits / 8 + scale.size * (4 + 2 * asymmetric)

    def narrowed(self, data):
        """The builder stores bytes."""
        model = decode(data)
        fields = np.unpackbits(self.values.view(np.uint8).reshape(-1, 1), 1, self.bits, "little")
        for tensor in (t for graph in model["subgraphs"] for t in graph["tensors"] if t["name"] == self.tensor.name):
            tensor["type"] = self.kind
            model["buffers"][tensor["buffer"]]["data"] = np.packbits(fields.ravel(), bitorder="little")
        return encode(model)
