"""Classifies a folder of pictures on a Ray cluster, with one actor for each GPU.

    python examples/ray_folder.py mobilenet_v2.tflite photos/ results.json

It needs Ray Data, which the `examples` extra installs. It joins the cluster that RAY_ADDRESS names, whose
machines must all see the folder, or else starts a local one. Without GPUs, actors take litegpu's best device.
"""

import argparse
import atexit
import json
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import litegpu
from litegpu.cli.inputs import files_in
from litegpu.cli.pictures import Scaling, picture_suffixes, read_picture, to_input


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
        raise litegpu.DeviceError(
            f"CUDA_VISIBLE_DEVICES={visible!r} does not pick one card among litegpu's devices: {known}"
        )
    return matches[0].id


class Classifier:
    """An actor. It gets the model's bytes, and opens its device where it lands."""

    def __init__(self, data: bytes, has_gpu: bool) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self.model = litegpu.load(data, device=assigned_device(visible, litegpu.devices()) if has_gpu else None)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        source, result, device = self.model.inputs[0], self.model.outputs[0], self.model.report.device
        found = {"path": row["path"], "device": device.id if device else "cpu", "class": -1, "score": 0.0, "error": ""}
        # Floats go from -1 to 1, as for the MobileNets.
        scaling = Scaling(mean=[127.5], scale=[127.5]) if source.dtype.kind == "f" else None
        try:
            scores = self.model(to_input(read_picture(row["path"]), source, scaling))[0].ravel()
        except litegpu.InputError as error:
            return found | {"error": str(error)}
        score = (float(scores.max()) - result.zero_point) * (result.scale or 1)
        return found | {"class": int(scores.argmax()), "score": score}


def start_ray() -> None:
    """A cluster that starts here keeps to this machine: loopback only, no dashboard and no usage reports."""
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        import ray

        ray.init()
        return
    # Ray reads these when it is imported.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    # Even with reports off, Ray asks the clouds' metadata servers where it is, unless it finds this file at home.
    home = tempfile.TemporaryDirectory()
    atexit.register(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    # Kernel caches and the user's own packages stay where they are.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home.name)
    ray.init("local", include_dashboard=False)


def classify_on_cluster(data: bytes, paths: list[str], actors: int | None) -> list[dict[str, Any]]:
    import ray

    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    actors = min(actors or gpus or 2, gpus or int(resources["CPU"]), len(paths))
    results = ray.data.from_items([{"path": path} for path in paths]).map(
        Classifier,
        fn_constructor_args=(data, gpus > 0),
        num_gpus=1 if gpus else 0,
        compute=ray.data.ActorPoolStrategy(size=actors),
    )
    return sorted(results.take_all(), key=lambda row: row["path"])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "folder", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--actors", type=int, help="by default one for each GPU, or two without any")
    parser.add_argument("--no-ray", action="store_true", help="do the same in this process, to compare")
    args = parser.parse_args(argv)
    if args.output.exists():
        sys.exit(f"{args.output} is already there; choose another name")

    data = args.model.read_bytes()
    paths = sorted(str(file) for file in files_in(args.folder.resolve()) if file.suffix.lower() in picture_suffixes())
    if not paths:
        sys.exit(f"{args.folder} is no folder of pictures")
    if args.no_ray:
        classifier = Classifier(data, has_gpu=False)
        results = [classifier({"path": path}) for path in paths]
    else:
        start_ray()
        results = classify_on_cluster(data, paths, args.actors)
    args.output.write_text(json.dumps(results, indent=1))
    errors = [row["error"] for row in results if row["error"]]
    print(f"wrote the classes of {len(results) - len(errors)} of {len(results)} pictures to {args.output}")
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; this example needs Ray Data (pip install 'ray[data]')")
    except (litegpu.Error, OSError) as error:
        sys.exit(f"error: {error}")
