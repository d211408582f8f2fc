"""Joins the cluster that RAY_ADDRESS names, or else starts a local one."""

import atexit
import os
import site
import tempfile
from pathlib import Path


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
