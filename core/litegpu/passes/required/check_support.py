"""Refuses a graph with operators that litegpu lacks, naming all of them at once."""

from __future__ import annotations

from collections import Counter

from ...backend.discovery import extensions
from ...errors import UnsupportedError
from ...graph import CUSTOM, Graph
from ...graph.walking import parts_first
from ...ops import OPS

# By how a missing operator's name starts: its heading and its remedy. The first that fits counts.
_KINDS = {
    CUSTOM + "Flex": (
        "TensorFlow (Flex) operators",
        "They need TensorFlow itself. Reconvert the model with builtin operators only, that is without "
        "SELECT_TF_OPS; fixing the batch size often removes the need for them.",
    ),
    CUSTOM: (
        "Custom operators",
        "Implement each in Python with litegpu.register_op, or pass litegpu.Delegate to a LiteRT "
        "interpreter that has them, so that LiteRT runs those and litegpu the rest.",
    ),
    "": (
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
    for start, (heading, remedy) in _KINDS.items():
        uses = {op.removeprefix(CUSTOM): missing.pop(op) for op in sorted(missing) if op.startswith(start)}
        if names := [op + f" ({count} uses)" * (count > 1) for op, count in uses.items()]:
            lines.append(f"{heading}: {', '.join(names)}. {remedy}")
    raise UnsupportedError("\n".join(lines))


def reachable(graph: Graph) -> list[Graph]:
    """`graph` and its subgraphs at any depth, each once and before those that it calls."""
    return list(parts_first([graph], lambda part: [each for node in part.nodes for each in node.subgraphs]))[::-1]
