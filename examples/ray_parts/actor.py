"""What runs on each of Ray's workers."""

import os
from typing import Any

import litegpu
from litegpu import vision

from .cards import assigned_device


class Classifier:
    """It gets the model's bytes, and opens its device where it lands."""

    def __init__(self, data: bytes, has_gpu: bool) -> None:
        device = assigned_device(os.environ.get("CUDA_VISIBLE_DEVICES", ""), litegpu.devices()) if has_gpu else None
        # The MobileNets take values from -1 to 1.
        self.task = vision.load(data, kind="classification", mean=127.5, scale=127.5, device=device)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        device = self.task.report.device
        found = {"path": row["path"], "device": device.id if device else "cpu", "class": -1, "score": 0.0, "error": ""}
        try:
            best = self.task(row["path"]).classes[0]
        except litegpu.InputError as error:
            return found | {"error": str(error)}
        return found | {"class": best.index, "score": best.score}
