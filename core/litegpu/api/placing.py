"""`litegpu.to_device`, and the checks of arrays that are on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device.arrays import DeviceArray, all_usable, contents_of, from_cuda, upload
from ..device.opened import Context, out_of_memory
from ..errors import InputError
from ..graph import Tensor
from ..options import Options
from ..runtime.engine import resolve_options, start_device
from .conversion import TensorSpec, as_array, is_foreign


def to_device(array: Any, device: str | None = None, *, options: Options | None = None, **fields: Any) -> DeviceArray:
    """A copy of `array` on the device that `litegpu.load` picks, given the same options."""
    context = start_device(resolve_options(options, fields if device is None else {**fields, "device": device}))
    try:
        if is_foreign(array) and (copied := from_cuda(context, array)):
            return copied
        values = as_array(array)
        if values.dtype.kind not in "biufc":
            raise TypeError(f"a device holds numbers, not {values.dtype if values.ndim else type(array).__name__}")
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return DeviceArray(context, values.shape, values.dtype, upload(context, values))
    except MemoryError as error:
        raise out_of_memory(error) from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"this cannot be put on {context.entry.id}: {error}") from error


def check_inputs(specs: Sequence[TensorSpec], arrays: Sequence[object], context: Context) -> None:
    if not all_usable(arrays, context):
        for spec, array in zip(specs, arrays, strict=True):
            if isinstance(array, DeviceArray):
                contents_of(array, context, f"input {spec.key!r}")


def device_targets(out: Any, count: int, context: Context) -> list[DeviceArray | None]:
    """The arrays given as `out=`; None stands for a new one."""
    if out is None:
        return [None] * count
    targets = list(out) if isinstance(out, list | tuple) else [out]
    if len(targets) != count:
        raise InputError(f"out= needs {count} DeviceArray(s) or Nones, one for each output, not {len(targets)}")
    given = [target for target in targets if isinstance(target, DeviceArray)]
    if len(set(given)) + len([None for each in targets if each is None]) == count and all_usable(given, context):
        return targets
    for position, target in enumerate(targets):
        if target is None:
            continue
        if not isinstance(target, DeviceArray):
            raise InputError(f"out[{position}] must be a DeviceArray or None, not {type(target).__name__}")
        contents_of(target, context, f"out[{position}]")
        if any(target is other for other in targets[:position]):
            raise InputError(f"out[{position}] is given for an earlier output too")
    return targets


def check_fit(targets: Sequence[DeviceArray | None], outputs: Sequence[Tensor | np.ndarray]) -> None:
    for position, (target, output) in enumerate(zip(targets, outputs, strict=True)):
        if target and (target.shape != output.shape or target.dtype != output.dtype):
            raise InputError(
                f"out[{position}] must be {output.dtype}{list(output.shape)}, not {target.dtype}{list(target.shape)}"
            )
