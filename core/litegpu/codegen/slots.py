"""A kernel's body as a tree: text, and the typed slots that fusion fills.

A template spells them so, and is parsed once, when its kernel is emitted:

    $inplace_update:VAR$              the epilogue: elementwise followers update VAR here
    $store$ ... $end$                 the write to `dst`, which is left out if the result is only handed on
    $input_stage$ ... $end$           the copy of `src` to shared memory, which a kernel before may do instead
    $staged_value$                    in that: `value_0` becomes the four elements of `src` at `out_index`
    $repeat:COUNTER:COUNT$ ... $end$  a loop over a thread's own arrays
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ..graph.sizes import baked

_DIRECTIVE = re.compile(r"\$(inplace_update|store|input_stage|staged_value|repeat|end)((?::\w+)*)\$")
_COMMENT = re.compile(r"//.*")


@dataclass(frozen=True)
class Epilogue:
    variable: str


@dataclass(frozen=True)
class StagedValue:
    pass


@dataclass(frozen=True)
class Block:
    body: Body


class Store(Block):
    pass


class InputStage(Block):
    pass


@dataclass(frozen=True)
class Loop(Block):
    counter: str
    count: int


Body = tuple["str | Epilogue | StagedValue | Block", ...]


def parse(code: str) -> Body:
    first, *rest = _DIRECTIVE.split(_COMMENT.sub("", code))
    # The pieces so far of the body, and of each block that is open.
    levels: list[list[str | Epilogue | StagedValue | Block]] = [[first]]
    opened: list[Block] = []
    for name, words, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        _, *args = baked(words).split(":")
        if name == "end":
            block = replace(opened.pop(), body=tuple(levels.pop()))
            levels[-1].append(block)
        elif name in ("inplace_update", "staged_value"):
            levels[-1].append(Epilogue(*args) if args else StagedValue())
        else:
            opened.append(Loop((), args[0], int(args[1])) if args else Store(()) if name == "store" else InputStage(()))
            levels.append([])
        levels[-1].append(text)
    assert not opened, "a block lacks its $end$"
    return tuple(levels[0])


def has_epilogue(body: Body) -> bool:
    return any(isinstance(p, Epilogue) or (isinstance(p, Block) and has_epilogue(p.body)) for p in body)


def without_epilogues(body: Body) -> Body:
    kept = (piece for piece in body if not isinstance(piece, Epilogue))
    return tuple(replace(p, body=without_epilogues(p.body)) if isinstance(p, Block) else p for p in kept)
