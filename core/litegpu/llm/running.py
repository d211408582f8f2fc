"""All that `llm` asks of the runtime: models on one device, and arrays that stay there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..api import inspection
from ..api.model import Function, Model
from ..bundles.sections import MAIN
from ..device.arrays import DeviceArray, contents_of
from ..errors import Error
from ..options import Options
from ..runtime.report import Report
from ..tflite.source import Snapshot
from .layout import Ends


class Programs:
    def __init__(self, files: Mapping[str, Snapshot], options: Options) -> None:
        self._files, self._closed = dict(files), False
        self._models = {MAIN: Model(self._files.pop(MAIN), options, half_caches=True, soon="decode")}
        self._device = self._models[MAIN].report.device
        self._options = replace(options, device=self._device.id) if self._device else options
        self.half = options.precision_loss_allowed
        self._up = self._down = 0

    def has(self, part: str) -> bool:
        return part in self._models or part in self._files

    def _model(self, part: str) -> Model:
        if part not in self._models:
            self._models[part] = Model(self._files[part], self._options)
        return self._models[part]

    def signatures(self, part: str) -> dict[str, Ends]:
        """Compiles none of them."""
        return {key: (each.inputs, each.outputs) for key, each in inspection.functions(self._model(part)).items()}

    def function(self, part: str, key: str) -> Function:
        return self._model(part).signature(key)

    def beside(self, name: str, make: Callable[[], bytes]) -> Function:
        """A model of our own, made at its first use."""
        if name not in self._models:
            self._models[name] = Model(make(), replace(self._options, precision_loss_allowed=False))
        return self._models[name]

    def zeros(self, function: Function, position: int) -> DeviceArray:
        return inspection.zeros_on_device(function, position)

    def call(self, function: Function, inputs: Sequence[Any], out: Sequence[Any] | None = None) -> list[DeviceArray]:
        """Does not wait for the results."""
        results = function.on_device(*inputs, out=out)
        up, down = inspection.traffic(function)
        self._up, self._down = self._up + up, self._down + down
        return results

    def fetch(self, array: DeviceArray) -> np.ndarray:
        values = array.numpy()
        # A few bytes have come with their call.
        self._down += values.nbytes if self._device and contents_of(array).mirror is None else 0
        return values

    def start_counting(self) -> None:
        self._up = self._down = 0

    def report(self, part: str, key: str) -> Report:
        """With the bytes that all calls have moved since `start_counting`, and all models' programs."""
        report = inspection.functions(self._model(part))[key].report
        compiled = sum(model.report.programs_compiled for model in self._models.values())
        return replace(report, bytes_up=self._up, bytes_down=self._down, programs_compiled=compiled)

    def check_open(self) -> None:
        if self._closed:
            raise Error("this model has been closed; load it again")

    def close(self) -> None:
        self._closed, self._files = True, {}
        for model in self._models.values():
            model.close()
