"""`litegpu devices`"""

from dataclasses import asdict

from ...backend import choice
from ...backend.discovery import extensions, plugins
from ...verify.subject import device_json
from .. import arguments, terminal

_NO_PLUGIN = "No backend is installed; reinstall litegpu, or install a plugin such as litegpu-vk."


def devices(as_json: arguments.Json = False) -> None:
    """List the devices, best first, and say how to get each missing backend."""
    with terminal.progress() as steps:
        steps.begin("looking for devices")
        found = choice.devices()
    working = {entry.backend for entry in found}
    missing = [
        {"backend": plugin.name, "problem": plugin.problem, "remedy": plugin.remedy}
        for plugin in plugins().values()
        if plugin.name not in working
    ]
    skipped = [line for name, plugin in plugins().items() if name in working for line in choice.why_skipped(plugin)]
    added = [plugin.name for plugin in extensions()]
    if as_json:
        listed = [
            {"rank": rank, **(device_json(entry) or {}), "reason": choice.explain(entry), "info": asdict(entry.info)}
            for rank, entry in enumerate(found, 1)
        ]
        terminal.print_json({"devices": listed, "missing": missing, "skipped": skipped, "extensions": added})
        return

    rows = []
    for rank, entry in enumerate(found, 1):
        memory = terminal.size_text(entry.info.memory_bytes) if entry.info.memory_bytes else "unknown"
        rows.append([rank, entry.id, entry.name, entry.kind, memory, choice.explain(entry)])
    if rows:
        terminal.table(["rank", "id", "name", "kind", "memory", "why"], rows, right=["rank", "memory"])
    if added:
        terminal.say(f"Passes or kernels for every device come from: {', '.join(added)}")
    for line in skipped:
        terminal.say(f"Left out by {line}", "yellow")
    for each in missing:
        terminal.say(f"{each['backend']} is missing: {each['problem']}", "yellow")
        if each["remedy"]:
            terminal.say(f"  remedy: {each['remedy']}")
    if not found:
        terminal.say("There is no device, so models run on the CPU through NumPy, slowly." if missing else _NO_PLUGIN)
    elif all(entry.kind == "software" for entry in found):
        terminal.say("These are software drivers, which run on the CPU. If this machine has a GPU, install its driver.")
