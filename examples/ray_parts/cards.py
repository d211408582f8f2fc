"""Finds the litegpu device that is the card which Ray has assigned."""

import subprocess
from collections.abc import Sequence
from typing import Any

import litegpu


def uuids_by_index() -> dict[str, str]:
    """NVIDIA's own numbering of the cards, which is the one that Ray uses."""
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise litegpu.DeviceError(f"nvidia-smi cannot say which card was assigned: {error}") from error
    rows = (line.partition(",") for line in listing.splitlines())
    return {index.strip(): uuid.strip() for index, _, uuid in rows}


def assigned_device(visible: str, devices: Sequence[Any]) -> str:
    """The id of the best device that is the card named in `visible`, a value of CUDA_VISIBLE_DEVICES.

    Graphics APIs ignore that variable, and number cards in their own ways, so only the UUID tells.
    """
    card = visible.split(",")[0].strip()
    uuid = uuids_by_index().get(card, "") if card.isdigit() else card
    # As in CUDA, the start of a UUID will do.
    digits = uuid.lower().removeprefix("gpu-").removeprefix("mig-").replace("-", "")
    matches = [device for device in devices if digits and device.info.uuid.startswith(digits)]
    if len({device.info.uuid for device in matches}) != 1:
        known = ", ".join(f"{device.id} ({device.info.uuid or 'no UUID'})" for device in devices) or "none"
        raise litegpu.DeviceError(f"CUDA_VISIBLE_DEVICES={visible!r} does not pick one card among these: {known}")
    return matches[0].id
