"""Runs models for a checker that watches the driver, and prints the names of the kernels.

python checked_run.py BACKEND SHAPE NAME...     # SHAPE is a key of SHAPES; NAME is a case, a network or a path
"""

import sys

import numpy as np

import litegpu
from litegpu.testing import RASPBERRY_PI_5, networks, register_limited
from litegpu.testing.cases import CASES

# An old validation layer cannot judge matrix units.
SHAPES = {
    "software": {"matrix_shape": None},
    "discrete": {"kind": "discrete", "compute_units": 64, "matrix_shape": None},
    "small": RASPBERRY_PI_5,
}


def run(name, shape):
    if name in CASES:
        data, inputs = CASES[name].make()
    else:
        data, inputs = networks.mobilenet_v2() if name == "mobilenet_v2" else name, None
    with litegpu.load(data, backend="checked", precision_loss_allowed=shape == "discrete") as model:
        if inputs is None:
            inputs = [np.zeros(np.abs(spec.shape), spec.dtype) for spec in model.inputs]
        model(*inputs)
        if "--once" not in sys.argv:
            list(model.map([tuple(inputs)] * 2))
            model.reset()
        for replay in getattr(model._runner.latest, "replays", ()):
            print("\n".join(f"kernel {dispatch.name}" for dispatch in replay.dispatches))
    print("ran", name, flush=True)


if __name__ == "__main__":
    backend, shape, *names = (argument for argument in sys.argv[1:] if argument != "--once")
    register_limited(backend, "checked", **SHAPES[shape])
    for name in names:
        run(name, shape)
