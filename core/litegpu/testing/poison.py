"""Runs a model so that a read of memory that nothing wrote, or an element left unwritten, shows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..api.inspection import runner_of
from ..api.model import Function
from ..runtime.executable import Executable

# NaN as a float of any width, and -1 as an integer.
_POISON = 0xFF


def _poisoned(nbytes: int) -> np.ndarray:
    return np.full(nbytes, _POISON, np.uint8)


def run_poisoned(model: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """One call, with the arena and the arrays for the results first filled with NaN. State is kept."""
    runner = runner_of(model)
    with runner.engine.lock:
        compiled = runner.prepare([np.shape(array) for array in inputs])
        for part in [compiled] if isinstance(compiled, Executable) else compiled.parts:
            for buffer in part.holdings.arena if isinstance(part, Executable) else ():
                buffer.write(0, _poisoned(buffer.size))
        if not isinstance(compiled, Executable):
            # Its output shapes are not known before the call.
            return model(*inputs)
        outputs = compiled.graph.outputs
        out = [_poisoned(t.size * t.dtype.itemsize).view(t.dtype).reshape(t.shape) for t in outputs]
        return model(*inputs, out=out)
