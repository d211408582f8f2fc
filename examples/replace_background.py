"""Puts the people of a video before another background.

    python examples/replace_background.py selfie_segmentation.tflite in.mp4 out.mp4 --background beach.jpg

The model is MediaPipe's selfie segmentation. Either side may be a video, a GIF or a folder of frames.
Videos need PyAV, which the `examples` extra installs. Sound is not carried over.
"""

import argparse
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageFilter, ImageOps, ImageSequence

import litegpu
from litegpu.cli.pictures import picture_suffixes, read_picture, to_input

# Each picture comes with the seconds for which it shows.
Frames = Iterator[tuple[Image.Image, float]]
USUAL_SECONDS = 1 / 25


def replace(model: litegpu.Model, frames: Frames, background: Image.Image | None) -> Frames:
    """Without a background, the frame's own is blurred."""
    frames, ahead = itertools.tee(frames)
    # `map` uploads one frame while the GPU works on another.
    results = model.map(to_input(frame, model.inputs[0]) for frame, _ in ahead)
    for (frame, seconds), outputs in zip(frames, results, strict=True):
        person = outputs[0].squeeze()
        if person.ndim != 2 or person.dtype.kind != "f":
            raise litegpu.InputError("this example needs a model whose first output is a mask of floats")
        mask = Image.fromarray((person.clip(0, 1) * 255).astype(np.uint8)).resize(frame.size, Image.Resampling.BILINEAR)
        if background is None:
            behind = frame.filter(ImageFilter.GaussianBlur(frame.width / 40))
        else:
            behind = background = background if background.size == frame.size else ImageOps.fit(background, frame.size)
        yield Image.composite(frame, behind, mask), seconds


def read_frames(path: Path) -> Frames:
    if path.is_dir():
        files = [file for file in path.glob("[!.]*") if file.suffix.lower() in picture_suffixes()]
        # 2.png comes before 10.png.
        for file in sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)):
            yield read_picture(file), USUAL_SECONDS
    elif path.suffix.lower() == ".gif":
        with Image.open(path) as animation:
            for still in ImageSequence.Iterator(animation):
                yield still.convert("RGB"), still.info.get("duration", 0) / 1000 or USUAL_SECONDS
    else:
        import av

        with av.open(path) as video:
            if not video.streams.video:
                raise litegpu.InputError(f"{path} holds no video")
            stream = video.streams.video[0]
            usual = float(1 / stream.average_rate) if stream.average_rate else USUAL_SECONDS
            for frame, following in itertools.pairwise(itertools.chain(video.decode(stream), [None])):
                assert frame is not None
                seconds = 0.0
                if following is not None and following.time is not None and frame.time is not None:
                    seconds = following.time - frame.time
                # Phones store upright video sideways, with a note of the angle.
                yield frame.to_image().rotate(frame.rotation, expand=True), seconds if seconds > 0 else usual


def write_frames(frames: Iterable[tuple[Image.Image, float]], path: Path) -> None:
    if not path.suffix:
        path.mkdir(parents=True)
        for number, (picture, _) in enumerate(frames):
            picture.save(path / f"{number:06}.png")
    elif path.suffix.lower() == ".gif":
        pictures, times = zip(*frames, strict=True)
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=[s * 1000 for s in times], loop=0)
    else:
        import av

        with av.open(path, "w") as video:
            stream: av.VideoStream | None = None
            clock, tick = 0.0, Fraction(1, 60000)
            for picture, seconds in frames:
                if stream is None:
                    rate = Fraction(1 / seconds).limit_denominator(1001)
                    codec = "libvpx-vp9" if path.suffix.lower() == ".webm" else "h264"
                    stream = cast(av.VideoStream, video.add_stream(codec, rate))
                    # Encoders want even sizes.
                    stream.width, stream.height = (side + side % 2 for side in picture.size)
                    stream.codec_context.time_base = tick
                frame = av.VideoFrame.from_image(picture)
                frame.pts, frame.time_base = round(clock / tick), tick
                video.mux(stream.encode(frame))
                clock += seconds
            if stream is not None:
                video.mux(stream.encode())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "video", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--background", type=Path, help="a picture; without one, the background is blurred")
    args = parser.parse_args(argv)
    if args.output.exists():
        sys.exit(f"{args.output} is already there; choose another name")

    background = read_picture(args.background) if args.background else None
    with litegpu.load(args.model) as model:
        frames = replace(model, read_frames(args.video), background)
        first = next(frames, None)
        if first is None:
            sys.exit(f"{args.video} holds no frames")
        write_frames(itertools.chain([first], frames), args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; videos need PyAV (pip install av), GIFs and folders do not")
    except (litegpu.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
