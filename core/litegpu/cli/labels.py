"""Label lists: a name on each line, with or without a column of class numbers."""

from __future__ import annotations

import codecs
import csv
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError

_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(\s*[,;:|=]\s*|[.)]?\s+)(.*)""")
# So few numbered lines among others may be names that start with a number.
_MOST_LINES = 0.8


@dataclass(frozen=True)
class Labels:
    source: str
    # Blank ones are kept, since they may stand for classes without a name.
    lines: list[str]
    # By the file's own class numbers; None if it has none.
    numbered: dict[int, str] | None

    def name(self, index: int) -> str:
        """For when the number of classes is unknown."""
        names = self.numbered or dict(enumerate(self.lines))
        return names.get(index) or f"class {index}"

    def for_classes(self, count: int) -> list[str] | None:
        """A name for each of `count` classes, or None if the list is not made for so many."""
        if self.numbered is not None:
            first = min(self.numbered)
            if max(self.numbered) == count - 1 and (first == 0 or len(self.numbered) < count - 1):
                return [self.name(index) for index in range(count)]
            if first == 1 and max(self.numbered) in (count - 1, count):
                # Numbers that reach `count` can only have been counted from one.
                shift = max(self.numbered) - count + 1
                return [self.name(index + shift) for index in range(count)]
        if self.numbered is None or sorted(self.numbered) != list(range(len(self.numbered))):
            for names in (self.lines, [line for line in self.lines if line]):
                if len(names) == count:
                    return [name or f"class {index}" for index, name in enumerate(names)]
        if len(self) == count + 1 and self.name(0).lower().strip("_") == "background":
            return [self.name(index + 1) for index in range(count)]
        return None

    def __len__(self) -> int:
        return len(self.numbered or self.lines)


def read_labels(path: str | os.PathLike[str]) -> Labels:
    try:
        data = Path(path).read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8")
    return parse_labels(text, str(path))


def parse_labels(text: str, source: str) -> Labels:
    if source.lower().endswith(".json"):
        return _from_json(text, source)
    # A DOS editor ends its files with Ctrl-Z.
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip("\x1a").rstrip())]
    if not any(lines):
        raise InputError(f"{source} holds no labels")
    return Labels(source, [_unquoted(line) for line in lines], _numbered(lines, source))


def _numbered(lines: list[str], source: str) -> dict[int, str] | None:
    rows = [(number, line) for number, line in enumerate(lines, 1) if line.strip(",;") and not line.startswith("#")]
    matches = [(number, line, _NUMBERED.fullmatch(line)) for number, line in rows]
    heading = matches.pop(0)[1] if len(matches) > 2 and matches[0][2] is None else None
    if not matches or sum(match is not None for _, _, match in matches) < _MOST_LINES * len(matches):
        return None
    names: dict[int, str] = {}
    for number, line, match in matches:
        if match is None and not re.fullmatch(r"\d{1,9}", line):
            raise InputError(f"{source}, line {number}: {line!r} lacks the class number that the other lines have")
        index, name = (int(match[1]), _name(match[3], match[2], heading)) if match else (int(line), "")
        if index in names:
            raise InputError(f"{source}, line {number}: class {index} is listed twice; remove one")
        names[index] = name
    # In "1 star", "2 star" and so on, the number is the name.
    return names if len(set(names.values())) > 1 or len(names) == 1 else None


def _name(rest: str, separator: str, heading: str | None) -> str:
    """In a table with a heading, the last column holds the names."""
    delimiter = separator.strip(" ")
    if heading is not None and delimiter in (",", ";", "\t") and heading.count(delimiter) > 1:
        cells = [cell.strip() for cell in next(csv.reader([rest], delimiter=delimiter), [])]
        return next((cell for cell in reversed(cells) if cell), "")
    return _unquoted(rest.rstrip(",;"))


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace('""', '"') if quoted else text


def _from_json(text: str, source: str) -> Labels:
    try:
        parsed = json.loads(text)
        entries = parsed.items() if isinstance(parsed, dict) else enumerate(parsed)
        names = {int(key): str(name[-1] if isinstance(name, list) else name) for key, name in entries}
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{source} must hold a list of names, or names by class number: {error}") from error
    if not names:
        raise InputError(f"{source} holds no labels")
    return Labels(source, list(names.values()), names)
