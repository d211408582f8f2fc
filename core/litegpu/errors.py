"""The errors litegpu raises. Each message names the cause and, where there is one, the remedy."""


class Error(Exception):
    """Base of every litegpu error."""


class ModelError(Error):
    """The file is missing, is no .tflite model, or is damaged."""


class UnsupportedError(Error):
    """The model is valid, but needs something that litegpu or the chosen device lacks."""


class DeviceError(Error):
    """A device could not be found, started or used."""


class InputError(Error, ValueError):
    """An argument or an input array is wrong."""


class PictureWarning(UserWarning):
    """Of a file with several pages or frames, only the first is used."""


class FallbackWarning(UserWarning):
    """The model runs on a software driver or on the CPU, for want of a GPU."""
