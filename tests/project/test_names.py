"""Files and private names keep to their places."""

import ast
from collections import defaultdict
from pathlib import Path

CORE = Path(__file__).resolve().parents[2] / "core" / "litegpu"
FILES = sorted(CORE.rglob("*.py"))
# An operator family has a file of its name in each, and the conformance suite is named after what it checks.
MIRRORS = {"ops", "kernels", "testing/cases", "testing/conformance", "cli/commands"}
# Each is the same thing at two levels.
TWINS = {"__init__.py", "registry.py", "tensor.py"}


def private_imports(source, package):
    """Of a module in `package`, which is given as its folders below the core."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            target = [*package[: len(package) + 1 - node.level], *(node.module or "").split(".")]
            private = [each.name for each in node.names if each.name[0] == "_" and not each.name.endswith("__")]
            yield from private if target[:1] != list(package[:1]) else []


def test_no_private_name_crosses_packages():
    assert list(private_imports("from ..graph import _x\nfrom .y import _z", ("api",))) == ["_x"]
    found = {path: list(private_imports(path.read_text(), path.relative_to(CORE).parts[:-1])) for path in FILES}
    assert not {path: names for path, names in found.items() if names}


def test_no_two_files_share_a_name_by_accident():
    folders = defaultdict(set)
    for path in FILES:
        folders[path.name].add(path.parent.relative_to(CORE).as_posix())
    assert not {name: own for name, own in folders.items() if len(own - MIRRORS) > 1 and name not in TWINS}
