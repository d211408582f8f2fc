"""The arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A .tflite file.", show_default=False)]
SampleInputs = Annotated[
    list[Path] | None,
    Argument(metavar="[INPUT]...", help="Pictures, .npy or .npz files, or folders. Without any, seeded noise."),
]
Backend = Annotated[str | None, Option("--backend", "-b", metavar="NAME", help="Use this backend, such as vk.")]
Device = Annotated[str | None, Option("--device", "-d", metavar="ID", help="Use this device, such as vk:0.")]
Half = Annotated[bool, Option("--fp16", help="Allow half precision.")]
Signature = Annotated[
    str | None, Option("--signature", metavar="KEY", help="Use this signature instead of the main graph.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]N,N,...", help="An input's shape. Repeat it for several, by name or in order."),
]
Mean = Annotated[
    str | None, Option("--mean", metavar="M[,M,M]", help="Pixels from 0 to 255 become (pixel - mean) / scale.")
]
Scale = Annotated[str | None, Option("--scale", "--std", metavar="S[,S,S]", help="The divisor; see --mean.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead of tables.")]
Overwrite = Annotated[bool, Option("--overwrite", "--force", help="Replace files that are already there.")]
