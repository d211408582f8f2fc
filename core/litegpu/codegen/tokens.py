"""Token-level rewriting of kernel source. Nothing here matches inside a longer name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

_PUNCTUATION = re.compile(r"[()\[\],]")


def replace_words(code: str, words: Mapping[str, str]) -> str:
    present = [word for word in words if word in code]
    if not present:
        return code
    # Looking behind after each word, rather than before all, lets the search skip ahead.
    pattern = "|".join(rf"{word}(?<![\w.@]{word})\b" for word in present)
    return re.sub(pattern, lambda match: words[match[0]], code)


def rewrite_calls(code: str, head: re.Pattern[str], write: Callable[[re.Match[str], list[str]], str]) -> str:
    """Replaces each call that `head` matches up to its opening parenthesis, innermost first."""
    pieces, position = [], 0
    while match := head.search(code, position):
        args, end = _arguments(code, match.end())
        pieces += [
            code[position : match.start()],
            write(match, [rewrite_calls(a, head, write) if "(" in a else a for a in args]),
        ]
        position = end
    return "".join([*pieces, code[position:]])


def _arguments(code: str, start: int) -> tuple[list[str], int]:
    args, depth = [], 0
    for match in _PUNCTUATION.finditer(code, start):
        mark = match[0]
        if mark in "([":
            depth += 1
        elif depth:
            depth -= mark != ","
        else:
            args.append(code[start : match.start()].strip())
            start = match.end()
            if mark != ",":
                return ([] if args == [""] else args), start
    raise SyntaxError(f"unclosed call in kernel source: {code[max(start - 30, 0) : start + 30]!r}")
