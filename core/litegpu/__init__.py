"""Run TensorFlow Lite models on any GPU."""

from .api.model import Model, load
from .api.placing import to_device
from .backend.choice import devices
from .device.arrays import DeviceArray
from .errors import DeviceError, Error, FallbackWarning, InputError, ModelError, UnsupportedError
from .litert.adoption.installing import install
from .litert.delegate import Delegate
from .litert.interpreter import Interpreter
from .ops.custom import register_op
from .options import Options
from .version import __version__

__all__ = [
    "Delegate",
    "DeviceArray",
    "DeviceError",
    "Error",
    "FallbackWarning",
    "InputError",
    "Interpreter",
    "Model",
    "ModelError",
    "Options",
    "UnsupportedError",
    "__version__",
    "devices",
    "install",
    "load",
    "register_op",
    "to_device",
]
