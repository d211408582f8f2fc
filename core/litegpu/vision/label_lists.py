"""Label lists: a name on each line, with or without a column of class numbers."""

from __future__ import annotations

import codecs
import contextlib
import csv
import itertools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError

_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(?:(?:\s*[,;:|=]\s*|[.)]?\s+)(.*))?""")
# So few numbered lines among others may be names that start with a number.
_MOST_LINES = 0.8
# Column titles, likeliest first, without case, spaces or underscores.
_NAME_TITLES = ("displayname", "name", "classname", "labelname", "label", "class")
_NUMBER_TITLES = ("index", "idx", "classindex", "classid", "id", "number", "label", "class", "")
_MOST_TITLE_LINES = 5


@dataclass(frozen=True)
class Labels:
    source: str
    # Blank ones are kept, since they may stand for classes without a name.
    lines: list[str]
    # By the file's own class numbers; None if it has none.
    numbered: dict[int, str] | None

    def name(self, index: int) -> str:
        """For when the number of classes is unknown."""
        if self.numbered:
            return self.numbered.get(index) or f"class {index}"
        return (self.lines[index] if 0 <= index < len(self.lines) else "") or f"class {index}"

    @property
    def names(self) -> tuple[str, ...]:
        """Up to the last class that has one."""
        return tuple(map(self.name, range(min(max(self.numbered) + 1, 1 << 20) if self.numbered else len(self))))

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

    def misfit(self, counts: list[int]) -> str:
        """Says why the list is not for a model that scores any of `counts` classes."""
        mend = "use the list made for this model"
        if len(self) + 1 in counts:
            mend = "if its class 0 is the background, add a first line for that"
        elif len(self) - 1 in counts:
            mend = "if the list has a heading, remove it"
        scored = " or ".join(map(str, dict.fromkeys(counts)))
        return f"{self.source} has {len(self)} labels, but the model scores {scored} classes; {mend}"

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
    raw = re.split(r"\r\n|\r|\n", text.rstrip("\x1a").rstrip())
    lines = [line.strip() for line in raw]
    if not any(lines):
        raise InputError(f"{source} holds no labels")
    with contextlib.suppress(csv.Error):
        if table := _from_table(raw, source):
            return table
    return Labels(source, [_unquoted(line) for line in lines], _numbered(lines, source))


def _numbered(lines: list[str], source: str) -> dict[int, str] | None:
    rows = [(number, line) for number, line in enumerate(lines, 1) if line.strip(",;") and not line.startswith("#")]
    found = [(number, *_split(line)) for number, line in rows]
    if len(found) > 2 and found[0][1] is None:  # A heading.
        del found[0]
    if not found or sum(bool(index and name) for _, index, name in found) < _MOST_LINES * len(found):
        return None
    names = _by_number(source, found)
    # In "1 star", "2 star" and so on, the number is the name.
    return names if len(set(names.values())) > 1 or len(names) == 1 else None


def _split(line: str) -> tuple[str | None, str]:
    match = _NUMBERED.fullmatch(line)
    return (match[1], _unquoted((match[2] or "").rstrip(",;"))) if match else (None, line)


def _from_table(lines: list[str], source: str) -> Labels | None:
    """A table with a heading that says which column holds the names. Title lines may come before it."""
    for start, delimiter in itertools.product(range(min(len(lines), _MOST_TITLE_LINES)), ",;\t"):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        heading = [re.sub(r"[\s_]", "", cell.lower()) for cell in next(reader)]
        name_at = next((heading.index(title) for title in _NAME_TITLES if title in heading), None)
        if name_at is None or len(heading) < 2:
            continue
        rows = [(start + reader.line_num, row + [""] * len(heading)) for row in reader if any(map(str.strip, row))]
        names = [row[name_at].strip() for _, row in rows]
        for column in (heading.index(title) for title in _NUMBER_TITLES if title in heading):
            numbers = [re.fullmatch(r"(\d{1,9})([.,]0+)?", row[column].strip()) for _, row in rows]
            if any(numbers):
                cells = zip(rows, numbers, names, strict=True)
                return Labels(source, names, _by_number(source, [(at, n and n[1], name) for (at, _), n, name in cells]))
        return Labels(source, names, None)
    return None


def _by_number(source: str, rows: list[tuple[int, str | None, str]]) -> dict[int, str]:
    """Each row is a line's number, its class number and its name."""
    names: dict[int, str] = {}
    for line, index, name in rows:
        if index is None:
            raise InputError(f"{source}, line {line}: {name!r} lacks the class number that the other lines have")
        if int(index) in names:
            raise InputError(f"{source}, line {line}: class {index} is listed twice; remove one")
        names[int(index)] = name
    return names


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
