"""Finds the files that a command is given, and reads each call's inputs from them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..api.conversion import arrange
from ..errors import InputError
from ..verify.subject import Subject
from .metadata import normalization
from .pictures import Scaling, layout_of, picture_suffixes, read_picture, to_input

Arrays = list[np.ndarray]

_ARRAY_SUFFIXES = {".npy", ".npz"}
# The side that made-up pictures get, where the model leaves it open.
_OPEN_SIDE = 224


@dataclass(frozen=True)
class Call:
    """One file for each of the model's inputs, or one .npz for all."""

    files: tuple[Path, ...]
    # For its results: the first file's path from the folder that it was found in.
    name: Path

    def __str__(self) -> str:
        return " ".join(map(str, self.files))

    @property
    def has_picture(self) -> bool:
        return any(file.suffix.lower() not in _ARRAY_SUFFIXES for file in self.files)


def find_calls(subject: Subject, paths: Sequence[Path], leave_out: Path | None = None) -> list[Call]:
    """`leave_out` is the folder that results go to."""
    for path in paths:
        if not path.exists():
            raise InputError(f"cannot read {path}: there is no such file or folder")
    count = len(subject.inputs)
    if count == 0:
        if paths:
            raise InputError("the model takes no input")
        return [Call((), Path("outputs"))]
    if count > 1 and not (paths and all(path.is_dir() or path.suffix.lower() == ".npz" for path in paths)):
        if len(paths) == count:
            return [Call(tuple(paths), Path(paths[0].name))]
        raise InputError(f"the model takes {_wanted(subject)}; give one file for each, in order, or one .npz with all")
    if not paths:
        raise InputError(f"the model takes {_wanted(subject)}; give a picture, a .npy or .npz file, or a folder")
    calls = []
    for path in paths:
        if path.is_dir():
            base = path.resolve().name if len(paths) > 1 else ""
            calls += [Call((file,), base / file.relative_to(path)) for file in files_in(path, leave_out)]
        else:
            calls.append(Call((path,), Path(path.name)))
    return calls


def files_in(folder: Path, leave_out: Path | None = None) -> list[Path]:
    """The pictures and arrays at any depth, but for hidden ones and the results of earlier runs."""
    suffixes, skipped = picture_suffixes() | _ARRAY_SUFFIXES, leave_out and leave_out.resolve()
    found: list[Path] = []

    def unreadable(error: OSError) -> None:
        # It is listed as a file, so that it is reported with the others that cannot be read.
        found.append(Path(error.filename))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() != skipped]
        results = {f"{name}.npz" for name in names}
        wanted = (name for name in names if name[0] != "." and name not in results)
        found += [Path(parent, name) for name in wanted if Path(name).suffix.lower() in suffixes]
    if not found:
        raise InputError(f"{folder} holds no pictures, .npy or .npz files")
    return sorted(found)


def _wanted(subject: Subject) -> str:
    return ", ".join(f"{spec.name!r} ({spec.dtype}{list(spec.shape)})" for spec in subject.inputs)


class Reader:
    """`scaling` is what the user asked for. Without it, a float input follows the model's metadata."""

    def __init__(self, subject: Subject, scaling: Scaling | None = None) -> None:
        self._subject = subject
        self._scalings = [scaling or self._own_scaling(position) for position in range(len(subject.inputs))]

    def _own_scaling(self, position: int) -> Scaling | None:
        subject = self._subject
        if subject.inputs[position].dtype.kind != "f":
            return None
        found = normalization(subject.definition, position)
        return Scaling(*found) if found else Scaling()

    @property
    def scaling_text(self) -> str:
        pairs = zip(self._subject.inputs, self._scalings, strict=True)
        texts = [str(scaling or f"pixels spanning {spec.dtype}") for spec, scaling in pairs if layout_of(spec)]
        return "; ".join(dict.fromkeys(texts))

    def read(self, call: Call) -> Arrays:
        if len(call.files) == 1 and call.files[0].suffix.lower() == ".npz":
            arrays = self._from_archive(call.files[0])
        elif len(call.files) == len(self._subject.inputs):
            arrays = [self._from_file(file, position) for position, file in enumerate(call.files)]
        else:
            raise InputError(f"{call} is one input, but the model takes {_wanted(self._subject)}")
        try:
            return arrange(self._subject.inputs, {}, arrays, {})
        except InputError as error:
            raise InputError(f"{call}: {error}") from error

    def _from_file(self, path: Path, position: int) -> np.ndarray:
        if path.suffix.lower() not in _ARRAY_SUFFIXES:
            return to_input(read_picture(path), self._subject.inputs[position], self._scalings[position])
        arrays = _load(path)
        if len(arrays) != 1:
            raise InputError(f"{path} holds {len(arrays)} arrays, but stands for one input")
        return next(iter(arrays.values()))

    def _from_archive(self, path: Path) -> Arrays:
        arrays, subject = _load(path), self._subject
        if len(arrays) == len(subject.inputs) == 1:
            return list(arrays.values())
        found = []
        for position in range(len(subject.inputs)):
            keys = [*subject.names_of_input(position), f"input_{position}", f"arr_{position}"]
            key = next((key for key in keys if key in arrays), None)
            if key is None:
                wanted = " or ".join(map(repr, dict.fromkeys(keys)))
                raise InputError(f"{path} has no array named {wanted}; it has: {', '.join(arrays) or 'none'}")
            found.append(arrays[key])
        return found

    def made_up(self, count: int) -> list[Arrays]:
        """Seeded inputs for `count` calls."""
        rng = np.random.default_rng(0)
        return [[self._noise(rng, position) for position in range(len(self._scalings))] for _ in range(count)]

    def _noise(self, rng: np.random.Generator, position: int) -> np.ndarray:
        spec, shape = self._subject.inputs[position], self._subject.graph.inputs[position].shape
        layout = layout_of(spec) or ""
        if "C" in layout and spec.dtype.name in ("float32", "uint8", "int8"):
            height, width = (_OPEN_SIDE if shape[i] == 1 else shape[i] for i in map(layout.index, "HW"))
            if spec.shape[layout.index("C")] == 3 and min(height, width) >= 16:
                return to_input(_blotches(rng, width, height), spec, self._scalings[position])
        if spec.dtype.kind in "fc":
            return np.asarray(rng.standard_normal(shape), spec.dtype)
        if spec.dtype.kind == "O":
            raise InputError(f"no value can be made up for the strings of input {spec.name!r}; pass a .npy file")
        if spec.dtype.kind != "b" and (spec.scale is not None or spec.dtype.itemsize == 1):
            limits = np.iinfo(spec.dtype)
            return np.asarray(rng.integers(limits.min, limits.max, shape, spec.dtype, endpoint=True))
        # They may be indices or masks, and 0 and 1 suit nearly all of those.
        return np.asarray(rng.integers(0, 2, shape), spec.dtype)


def _blotches(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Picture models see little in white noise, and much the same each time."""
    coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray((0.85 * smooth + rng.uniform(0, 38, smooth.shape)).astype(np.uint8))


def _load(path: Path) -> Mapping[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is no NumPy file; write it with numpy.save or numpy.savez")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # A damaged file may fail in NumPy, zipfile, zlib or the header's parser.
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def samples(subject: Subject, reader: Reader, paths: Sequence[Path] | None, count: int) -> list[Arrays]:
    """The inputs of every call that `paths` hold, or else `count` made-up ones."""
    return [reader.read(call) for call in find_calls(subject, paths)] if paths else reader.made_up(count)


@contextmanager
def blaming_noise(made_up: bool) -> Iterator[None]:
    """Tells the user when the inputs that a model refuses are not theirs."""
    try:
        yield
    except InputError as error:
        if not made_up:
            raise
        raise InputError(f"{error}; the inputs were made up, so pass real ones after the model") from error
