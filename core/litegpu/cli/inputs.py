"""Finds the files that a command is given, and reads each call's inputs from them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..api.conversion import arrange
from ..bundles.metadata import described_by, read_metadata
from ..errors import InputError
from ..verify.subject import Subject
from ..vision.media import SOUND_SUFFIXES, VIDEO_SUFFIXES
from ..vision.photos import picture_suffixes, read_picture
from ..vision.pixels import Scaling, layout_of
from .pictures import to_input

Arrays = list[np.ndarray]

ARRAY_SUFFIXES = {".npy", ".npz"}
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
    def media(self) -> set[str]:
        return {_medium(file) for file in self.files}


def _medium(path: Path) -> str:
    known = {"array": ARRAY_SUFFIXES, "video": VIDEO_SUFFIXES, "sound": SOUND_SUFFIXES}
    return next((name for name, suffixes in known.items() if path.suffix.lower() in suffixes), "picture")


def find_calls(
    subject: Subject | None,
    paths: Sequence[Path],
    leave_out: Path | None = None,
    suffixes: Collection[str] | None = None,
    skipped: list[Path] | None = None,
) -> list[Call]:
    """Without `subject`, the model takes one picture. The other arguments are as for `files_in`."""
    for path in paths:
        if not path.exists():
            raise InputError(f"cannot read {path}: there is no such file or folder")
    count, wanted = (len(subject.inputs), _wanted(subject)) if subject else (1, "pictures")
    if count == 0:
        if paths:
            raise InputError("the model takes no input")
        return [Call((), Path("outputs"))]
    if count > 1 and not (paths and all(path.is_dir() or path.suffix.lower() == ".npz" for path in paths)):
        if len(paths) == count:
            return [Call(tuple(paths), Path(paths[0].name))]
        raise InputError(f"the model takes {wanted}; give one file for each, in order, or one .npz with all")
    if not paths:
        raise InputError(f"the model takes {wanted}; give a picture, a .npy or .npz file, or a folder")
    calls = []
    for path in paths:
        if path.is_dir():
            base = path.resolve().name if len(paths) > 1 else ""
            files = files_in(path, leave_out, suffixes, skipped)
            calls += [Call((file,), base / file.relative_to(path)) for file in files]
        else:
            calls.append(Call((path,), Path(path.name)))
    return calls


def files_in(
    folder: Path,
    leave_out: Path | None = None,
    suffixes: Collection[str] | None = None,
    skipped: list[Path] | None = None,
) -> list[Path]:
    """The files with `suffixes` at any depth, by default pictures and arrays. Those without are added to `skipped`.

    Hidden files do not count, nor do the results of earlier runs, which go to `leave_out` or lie beside their inputs.
    """
    suffixes, results_folder = suffixes or picture_suffixes() | ARRAY_SUFFIXES, leave_out and leave_out.resolve()
    found: list[Path] = []
    others: list[Path] = []

    def unreadable(error: OSError) -> None:
        # It is listed as a file, so that it is reported with the others that cannot be read.
        found.append(Path(error.filename))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() != results_folder]
        results = {f"{name}.npz" for name in names}
        for file in (Path(parent, name) for name in names if name[0] != "." and name not in results):
            (found if file.suffix.lower() in suffixes else others).append(file)
    if not found:
        example = f"; it has only files such as {min(others).name}" if others else ""
        raise InputError(f"{folder} holds no pictures, .npy or .npz files, nor others that can be used{example}")
    if skipped is not None:
        skipped += sorted(others)
    return sorted(found)


def _wanted(subject: Subject) -> str:
    return ", ".join(f"{spec.key!r} ({spec.dtype}{list(spec.shape)})" for spec in subject.inputs)


class Reader:
    """`scaling` is what the user asked for. Without it, a float input follows the model's metadata."""

    def __init__(self, subject: Subject, scaling: Scaling | None = None) -> None:
        self._subject = subject
        self.metadata = read_metadata(subject.data, described_by(subject.definition))
        self.scalings = [scaling or self._own_scaling(position) for position in range(len(subject.inputs))]

    def _own_scaling(self, position: int) -> Scaling | None:
        subject = self._subject
        if subject.inputs[position].dtype.kind != "f":
            return None
        own = self.metadata.input(position)
        return Scaling(own.mean, own.scale) if own.mean and own.scale else Scaling()

    @property
    def scaling_text(self) -> str:
        pairs = zip(self._subject.inputs, self.scalings, strict=True)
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
        if _medium(path) in ("video", "sound"):
            raise InputError(
                f"{path} is a {_medium(path)} file, which only `litegpu run` reads, for a model of one input"
            )
        if _medium(path) == "picture":
            return self.from_picture(read_picture(path), position)
        arrays = _load(path)
        if len(arrays) != 1:
            raise InputError(f"{path} holds {len(arrays)} arrays, but stands for one input")
        return next(iter(arrays.values()))

    def from_picture(self, picture: Image.Image, position: int = 0) -> np.ndarray:
        return to_input(picture, self._subject.inputs[position], self.scalings[position])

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
        return [[self._noise(rng, position) for position in range(len(self.scalings))] for _ in range(count)]

    def _noise(self, rng: np.random.Generator, position: int) -> np.ndarray:
        spec, shape = self._subject.inputs[position], self._subject.graph.inputs[position].shape
        layout = layout_of(spec) or ""
        if "C" in layout and spec.dtype.name in ("float32", "uint8", "int8"):
            height, width = (_OPEN_SIDE if shape[i] == 1 else shape[i] for i in map(layout.index, "HW"))
            if spec.shape[layout.index("C")] == 3 and min(height, width) >= 16:
                return to_input(_blotches(rng, width, height), spec, self.scalings[position])
        if spec.dtype.kind in "fc":
            return np.asarray(rng.standard_normal(shape), spec.dtype)
        if spec.dtype.kind == "O":
            raise InputError(f"no value can be made up for the strings of input {spec.key!r}; pass a .npy file")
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


@contextmanager
def blaming_noise(made_up: bool) -> Iterator[None]:
    """Tells the user when the inputs that a model refuses are not theirs."""
    try:
        yield
    except InputError as error:
        if not made_up:
            raise
        raise InputError(f"{error}; the inputs were made up, so pass real ones after the model") from error
