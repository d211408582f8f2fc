"""Runs models for a checker that watches the driver.

python checked_run.py BACKEND SHAPE NAME... [--once] [--without-barriers]

SHAPE is a key of SHAPES, and NAME a case or a path.
"""

import os
import sys

import numpy as np

import litegpu
from litegpu.compiler import linking
from litegpu.testing import RASPBERRY_PI_5, register_limited
from litegpu.testing.cases import CASES

# An old validation layer cannot judge matrix units.
SHAPES = {
    "software": {"matrix_shape": None, "integer_matrix_shape": None},
    "discrete": {"kind": "discrete", "compute_units": 64, "matrix_shape": None, "integer_matrix_shape": None},
    "small": RASPBERRY_PI_5,
}


def run(name, shape):
    data, inputs = CASES[name].make() if name in CASES else (name, None)
    with litegpu.load(data, backend="checked", precision_loss_allowed=shape == "discrete") as model:
        if inputs is None:
            inputs = [np.zeros(np.abs(spec.shape), spec.dtype) for spec in model.inputs]
        model(*inputs)
        if "--once" not in sys.argv:
            list(model.map([tuple(inputs)] * 2))
            arrays = [x if x.dtype == object else litegpu.to_device(x, backend="checked") for x in inputs]
            model.on_device(*arrays, out=model.on_device(*arrays))
            model.reset()
    print("ran", name, flush=True)


if __name__ == "__main__":
    backend, shape, *names = (argument for argument in sys.argv[1:] if not argument.startswith("--"))
    if "--without-barriers" in sys.argv:
        os.environ["LITEGPU_CACHE_DIR"] = os.devnull
        linking.barriers = lambda kernels, places: [False] * len(kernels)
    register_limited(backend, "checked", **SHAPES[shape])
    for name in names:
        run(name, shape)
