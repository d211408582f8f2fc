"""Writes out the UNROLL loops that index a thread's own arrays.

    UNROLL for (int i = 0; i < 2; i++) a[i] = 0.0f;
    ->  { { int i = 0; a[i] = 0.0f; } { int i = 1; a[i] = 0.0f; } }

An array goes to slow local memory if a loop over it stays rolled. NVIDIA's OpenGL compiler has no hint for
one loop, and its Vulkan compiler ignores `[[unroll]]` on the large loops of the matrix-unit kernel.
Other loops are left to the compiler, whose time grows with the text.
"""

from __future__ import annotations

import ast
import operator
import re
from typing import Any

_MAX_TRIPS = 256

_LOOP = re.compile(
    r"\bUNROLL\s+for\s*\(\s*int\s+(?P<name>\w+)\s*=(?P<start>[^;]+);\s*(?P=name)\s*<(?P<equal>=?)(?P<stop>[^;]+);"
    r"\s*(?:(?P=name)\+\+|\+\+(?P=name)|(?P=name)\s*\+=\s*(?P<step>[1-9]\d*))\s*\)"
)
_ARRAYS = re.compile(r"\b(?:float|u?int|bool|[iu]?vec4|MATRIX_[ABC])\s+(\w+\s*\[[^;]*);")
_INDEXED = re.compile(r"\b(\w+)\s*(?=\[)")
_ASSIGNED = re.compile(r"\b(\w+)\s*=(?!=)([^;]*)")
_HEAD = re.compile(r"\s*(?:UNROLL\s+)?(for|if|while)\s*(?=\()")
_ELSE = re.compile(r"\s*else\b")
_BRACKET = re.compile(r"[(){}\[\]]")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


def unroll(code: str) -> str:
    arrays = {name for declaration in _ARRAYS.findall(code) for name in _INDEXED.findall(declaration)}
    return _expand(code, arrays)


def _expand(code: str, arrays: set[str]) -> str:
    pieces, position = [], 0
    while loop := _LOOP.search(code, position):
        end = _statement_end(code, loop.end())
        body, values = code[loop.end() : end], _values(loop)
        jumps = re.search(r"\b(break|continue)\b", body)
        if values is None or jumps or not _indexes(body, loop["name"], arrays):
            pieces.append(code[position : loop.end()])
            position = loop.end()
            continue
        body = _expand(body, arrays)
        # Not `const`, which would make an index out of range an error even in a branch never taken.
        copies = [f"{{ int {loop['name']} = {value};{body} }}" for value in values]
        pieces += [code[position : loop.start()], "{\n", "\n".join(copies), "\n}"]
        position = end
    return "".join([*pieces, code[position:]])


def _values(loop: re.Match[str]) -> range | None:
    try:
        start, stop = (_constant(ast.parse(loop[part].strip(), mode="eval").body) for part in ("start", "stop"))
    except (SyntaxError, ValueError):
        return None
    values = range(start, stop + bool(loop["equal"]), int(loop["step"] or 1))
    return values if len(values) <= _MAX_TRIPS else None


def _constant(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_constant(node.left), _constant(node.right))
    raise ValueError("not a constant")


def _indexes(body: str, counter: str, arrays: set[str]) -> bool:
    """Some subscript of one of `arrays` depends on the counter."""
    dependent = {counter}
    for name, value in _ASSIGNED.findall(body):
        if dependent.intersection(re.findall(r"\w+", value)):
            dependent.add(name)
    for use in _INDEXED.finditer(body):
        subscript = body[use.end() : _bracket_end(body, use.end())]
        if use[1] in arrays and dependent.intersection(re.findall(r"\w+", subscript)):
            return True
    return False


def _bracket_end(code: str, start: int) -> int:
    depth = 0
    for bracket in _BRACKET.finditer(code, start):
        depth += 1 if bracket[0] in "({[" else -1
        if not depth:
            return bracket.end()
    return len(code)


def _statement_end(code: str, start: int) -> int:
    if head := _HEAD.match(code, start):
        end = _statement_end(code, _bracket_end(code, head.end()))
        otherwise = _ELSE.match(code, end) if head[1] == "if" else None
        return _statement_end(code, otherwise.end()) if otherwise else end
    if code[start:].lstrip().startswith("{"):
        return _bracket_end(code, start)
    return code.index(";", start) + 1
