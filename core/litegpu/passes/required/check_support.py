"""Refuses a graph with operators that litegpu lacks, naming all of them at once."""

from __future__ import annotations

from collections import Counter

from ...backend.discovery import extensions
from ...errors import UnsupportedError
from ...graph import CUSTOM, Graph
from ...ops import OPS

_FLEX = CUSTOM + "Flex"

# For each kind of missing operator: its heading and its remedy.
_KINDS = {
    "flex": (
        "TensorFlow (Flex) operators",
        "They need TensorFlow itself. Reconvert the model with builtin operators only, that is without "
        "SELECT_TF_OPS; fixing the batch size often removes the need for them.",
    ),
    "custom": (
        "Custom operators",
        "Implement each in Python with litegpu.register_op, or pass litegpu.Delegate to a LiteRT "
        "interpreter that has them, so that LiteRT runs those and litegpu the rest.",
    ),
    "builtin": (
        "Builtin operators",
        "Pass litegpu.Delegate to LiteRT's interpreter, so that LiteRT runs those and litegpu the rest.",
    ),
}


def check_support(graph: Graph) -> None:
    used = [node.op for part in reachable(graph) for node in part.nodes]
    if not OPS.keys() >= set(used):
        # Plugins register their operators as they are imported.
        extensions()
    missing = Counter(op for op in used if op not in OPS)
    if not missing:
        return
    lines = ["The model uses operators that litegpu lacks."]
    for kind, (heading, remedy) in _KINDS.items():
        names = [_listed(op, uses) for op, uses in sorted(missing.items()) if _kind(op) == kind]
        if names:
            lines.append(f"{heading}: {', '.join(names)}. {remedy}")
    raise UnsupportedError("\n".join(lines))


def reachable(graph: Graph) -> list[Graph]:
    """`graph` and its subgraphs at any depth, each once."""
    found, seen = [graph], {graph}
    for part in found:
        for subgraph in (subgraph for node in part.nodes for subgraph in node.subgraphs):
            if subgraph not in seen:
                seen.add(subgraph)
                found.append(subgraph)
    return found


def _kind(op: str) -> str:
    if op.startswith(_FLEX):
        return "flex"
    return "custom" if op.startswith(CUSTOM) else "builtin"


def _listed(op: str, uses: int) -> str:
    return op.removeprefix(CUSTOM) + (f" ({uses} uses)" if uses > 1 else "")
