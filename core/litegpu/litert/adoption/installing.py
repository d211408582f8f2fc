"""`litegpu.install`, and how its settings reach child processes."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...options import Options
from ...runtime.engine import resolve_options
from .importing import hook_imports

_VARIABLE = "LITEGPU_INSTALL"
_STARTUP = str(Path(__file__).with_name("startup"))
# These mean nothing in another process, or are too large to pass.
_LOCAL_OPTIONS = ("gl_context", "serialized_binary_cache")


@dataclass(frozen=True)
class Settings:
    options: Options
    only_if_faster: bool = False
    quiet: bool = False


_installed: list[Settings] = []


def install(
    options: Options | None = None, *, only_if_faster: bool = False, quiet: bool = False, **fields: Any
) -> None:
    """Gives litegpu to later imports of TensorFlow Lite's interpreter, here and in child processes.

    Keywords set fields of `Options`. With `only_if_faster`, each model is timed once beside the real LiteRT, and the
    faster runs it. With `quiet`, nothing says where a model runs.
    """
    settings = Settings(resolve_options(options, fields), bool(only_if_faster), bool(quiet))
    os.environ.update(environment_for(settings))
    _installed[:] = [settings]
    hook_imports()


def environment_for(settings: Settings) -> dict[str, str]:
    """The variables that make a Python process start as if it had called `install`."""
    fields = {name: value for name, value in vars(settings.options).items() if name not in _LOCAL_OPTIONS}
    if fields["cache_dir"]:
        fields["cache_dir"] = os.path.abspath(os.path.expanduser(fields["cache_dir"]))
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return {
        _VARIABLE: json.dumps(vars(settings) | {"options": fields}),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([_STARTUP, *inherited])),
    }


def current_settings() -> Settings:
    if _installed:
        return _installed[0]
    try:
        given = json.loads(os.environ.get(_VARIABLE, "{}"))
        return Settings(**given | {"options": Options(**given.get("options", {}))})
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{_VARIABLE} is not as litegpu sets it ({error}); unset it") from error
