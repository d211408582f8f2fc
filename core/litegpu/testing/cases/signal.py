"""The Fourier transform, and the parts of complex numbers."""

from __future__ import annotations

import numpy as np
from flatbuffers import flexbuffers

from ...graph import Tensor
from ...ops.signal import HADAMARD
from ..builder import GraphBuilder
from .registry import case
from .samples import floats


@case("rfft2d")
def _(b: GraphBuilder) -> list[Tensor]:
    # Padded in height and cropped in width, then the other way round.
    x = floats(b, 2, 3, 11)
    return [b.op("RFFT2D", x, lengths, dtype=np.complex64) for lengths in ([4, 8], [2, 16])]


@case("spectrogram")
def _(b: GraphBuilder) -> Tensor:
    spectrum = b.op("RFFT2D", floats(b, 2, 3, 1, 400), [1, 512], dtype=np.complex64)
    return b.op("COMPLEX_ABS", b.op("RESHAPE", spectrum, [2, 3, 257]), dtype=np.float32)


@case("complex_parts")
def _(b: GraphBuilder) -> list[Tensor]:
    z = b.input((b.random(3, 5) + 1j * b.random(3, 5)).astype(np.complex64))
    return [b.op(name, z, dtype=np.float32) for name in ("REAL", "IMAG", "COMPLEX_ABS")]


@case("rfft2d_long")
def _(b: GraphBuilder) -> list[Tensor]:
    wide, tall = b.input(b.random(2, 1, 8000)), b.input(b.random(4100, 3))
    return [b.op("RFFT2D", wide, [1, 8192], dtype=np.complex64), b.op("RFFT2D", tall, [4096, 4], dtype=np.complex64)]


@case("hadamard_rotation")
def _(b: GraphBuilder) -> list[Tensor]:
    outputs = []
    for size, shape in ((16, (1, 3, 32)), (512, (2, 1024)), (2, (3, 6)), (1, (2, 3))):
        options = bytes(flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1, -1]}))
        outputs.append(b.op(HADAMARD, b.input(b.random(*shape)), custom_options=options))
    return outputs
