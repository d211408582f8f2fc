"""Classifies a folder of pictures on a Ray cluster, whose machines must all see the folder.

python examples/ray_folder.py mobilenet_v2.tflite photos/ results.json
"""

import argparse
import json
import sys
from pathlib import Path

from PIL import Image
from ray_parts.actor import Classifier
from ray_parts.cluster import classify_on_cluster

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("model", "folder", "output"):
    parser.add_argument(name, type=Path)
parser.add_argument("--actors", type=int, help="by default one for each GPU, or two without any")
parser.add_argument("--no-ray", action="store_true", help="do the same in this process, to compare")
args = parser.parse_args()
if args.output.exists():
    sys.exit(f"{args.output} is already there; choose another name")

data, files = args.model.read_bytes(), args.folder.resolve().rglob("[!.]*")
paths = sorted(str(file) for file in files if file.suffix.lower() in Image.registered_extensions())
if not paths:
    sys.exit(f"{args.folder} is no folder of pictures")
if args.no_ray:
    results = list(map(Classifier(data, has_gpu=False), [{"path": path} for path in paths]))
else:
    results = classify_on_cluster(data, paths, args.actors)
args.output.write_text(json.dumps(results, indent=1))
errors = [row["error"] for row in results if row["error"]]
print(f"wrote the classes of {len(results) - len(errors)} of {len(results)} pictures to {args.output}")
if errors:
    sys.exit("\n".join(errors))
