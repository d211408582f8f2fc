"""Follows the faces, hands or bodies of a video, and draws their landmarks into a new one.

python examples/track_landmarks.py hand_landmarker.task in.mp4 out.mp4
"""

import argparse
import itertools
import sys

import litegpu
from litegpu import vision

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("model", "video", "output"):
    parser.add_argument(name)
args = parser.parse_args()

try:
    with vision.load(args.model) as task:
        frames, ahead = itertools.tee(vision.read_video(args.video))
        results = zip(frames, task.map(ahead), strict=True)
        vision.write_video(args.output, ((result.draw(frame), seconds) for (frame, seconds), result in results))
    print(f"wrote {args.output}")
except litegpu.Error as error:
    sys.exit(f"error: {error}")
