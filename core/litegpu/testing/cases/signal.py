"""The Fourier transform, and the parts of complex numbers."""

from __future__ import annotations

import numpy as np

from ...graph import Tensor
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
