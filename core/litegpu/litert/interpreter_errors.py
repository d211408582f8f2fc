"""Errors that are both litegpu's and of the built-in type that LiteRT raises in the same place."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class ModelValueError(ModelError, ValueError):
    pass


class UnsupportedValueError(UnsupportedError, ValueError):
    pass


class InputTypeError(InputError, TypeError):
    pass


class StateError(Error, RuntimeError):
    pass


class ModelRuntimeError(ModelError, RuntimeError):
    pass


class UnsupportedRuntimeError(UnsupportedError, RuntimeError):
    pass


class DeviceRuntimeError(DeviceError, RuntimeError):
    pass


class InputRuntimeError(InputError, RuntimeError):
    pass


class _Translation:
    """A context in which litegpu's errors become those of the first matching kind."""

    def __init__(self, kinds: Mapping[type[Error], type[Error]]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for plain, both in self._kinds.items() if error else ():
            if isinstance(error, both):
                return
            if isinstance(error, plain):
                raise both(*error.args).with_traceback(error.__traceback__) from error.__cause__


loading = _Translation(
    {ModelError: ModelValueError, UnsupportedError: UnsupportedValueError, DeviceError: DeviceRuntimeError}
)
running = _Translation(
    {
        ModelError: ModelRuntimeError,
        UnsupportedError: UnsupportedRuntimeError,
        DeviceError: DeviceRuntimeError,
        InputError: InputRuntimeError,
        Error: StateError,
    }
)
