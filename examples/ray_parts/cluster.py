"""Spreads the pictures over one actor for each GPU."""

from typing import Any

from . import actor, cards
from .start import start_ray


def classify_on_cluster(data: bytes, paths: list[str], actors: int | None) -> list[dict[str, Any]]:
    start_ray()
    import ray

    # The workers have litegpu, but not these two modules.
    for module in (actor, cards):
        ray.cloudpickle.register_pickle_by_value(module)
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    actors = min(actors or gpus or 2, gpus or int(resources["CPU"]), len(paths))
    results = ray.data.from_items([{"path": path} for path in paths]).map(
        actor.Classifier,
        fn_constructor_args=(data, gpus > 0),
        num_gpus=1 if gpus else 0,
        compute=ray.data.ActorPoolStrategy(size=actors),
    )
    return sorted(results.take_all(), key=lambda row: row["path"])
