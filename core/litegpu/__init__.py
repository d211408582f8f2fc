"""Run TensorFlow Lite models on any GPU."""

from .errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from .options import Options
from .version import __version__

__all__ = ["DeviceError", "Error", "InputError", "ModelError", "Options", "UnsupportedError", "__version__"]
