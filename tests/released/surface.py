"""Prints the public names of whichever litegpu is imported: parameters of what can be called, and commands' flags."""

import importlib
import inspect
import json

import typer

from litegpu.cli.app import app

MODULES = ("litegpu", "litegpu.plugin", "litegpu.testing", "litegpu.testing.conformance")
# What the examples of the first release import.
FROM_THE_COMMAND = {
    "litegpu.cli.inputs": ["files_in"],
    "litegpu.cli.labels": ["read_labels"],
    "litegpu.cli.pictures": ["Scaling", "picture_suffixes", "read_picture", "to_input"],
}


def parameters(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[each.name, each.kind.name, each.default is each.empty] for each in found]


def surface():
    found = {}
    modules = {name: importlib.import_module(name).__all__ for name in MODULES} | FROM_THE_COMMAND
    for module, names in modules.items():
        for name in names:
            thing = getattr(importlib.import_module(module), name)
            found[f"{module}.{name}"] = parameters(thing)
            for member in dir(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_"):
                    found[f"{module}.{name}.{member}"] = parameters(getattr(thing, member, None))
            for method in getattr(thing, "__abstractmethods__", ()):
                found[f"must implement {name}.{method}"] = []
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for each in command.params for flag in each.opts + each.secondary_opts)
        found |= {f"litegpu {name} {flag}": [] for flag in flags if flag.startswith("-")}
    return found


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
