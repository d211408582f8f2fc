"""`litegpu conformance`"""

from collections import Counter
from typing import Annotated

from typer import Argument, Option

from .. import arguments, terminal

_STATUSES = ("passed", "failed", "unsupported")


def conformance(
    backend: Annotated[
        str, Argument(metavar="BACKEND", help="A backend such as vk, or a device id.", show_default=False)
    ],
    select: Annotated[
        list[str] | None,
        Option("--select", "-k", metavar="PATTERN", help="Run only this group or check; * and ? match. Repeatable."),
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    """Test a backend: buffers, selectors, every operator, fusion, precision and release.

    Exits with 1 if a check fails.
    """
    # Importing it builds every operator case, which the other commands need not wait for.
    from ...testing.conformance.suite import check_names, run_conformance

    with terminal.progress(len(check_names(select))) as steps:
        result = run_conformance(backend, select=select, progress=lambda check: steps.begin(check.name))
    if as_json:
        checks = [{"name": c.name, "group": c.group, "status": c.status, "detail": c.detail} for c in result.checks]
        terminal.print_json({"backend": backend, "ok": result.ok, "checks": checks, "support": dict(result.support)})
    else:
        if others := [[c.status, c.name, c.detail] for c in result.checks if c.status != "passed"]:
            terminal.table(["status", "check", "detail"], sorted(others))
        counts: Counter[tuple[str, str]] = Counter((check.group, check.status) for check in result.checks)
        groups = dict.fromkeys(check.group for check in result.checks)
        rows = [[group, *(counts[group, status] for status in _STATUSES)] for group in groups]
        terminal.table(["group", *_STATUSES], rows, right=_STATUSES)
        support: dict[str, list[str]] = {}
        for operator, status in sorted(result.support.items()):
            support.setdefault(status, []).append(operator)
        if support:
            rows = [[status, len(operators), ", ".join(operators)] for status, operators in support.items()]
            terminal.table(["support", "count", "operators"], rows, right=["count"])
        failed = sum(check.status == "failed" for check in result.checks)
        verdict = f"{backend} conforms" if result.ok else f"{backend} does NOT conform"
        checked = terminal.counted(len(result.checks), "check")
        terminal.say(f"{verdict}: {failed} of {checked} failed.", "green" if result.ok else "bold red")
    terminal.finish(result.ok)
