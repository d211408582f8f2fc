"""Loads seeded mutations of the operator cases. Every outcome must be a result or a litegpu.Error.

    python benchmarks/fuzz.py --files 20000
    python benchmarks/fuzz.py --only 1234      # one file, in this process, with its traceback

Each file is read, lowered, planned and turned into kernel source for an imaginary device. One in `--run-every` is
also compiled and run on a real one. A worker has 2 GB, and 5 s of processor time a file. Linux only.
"""

import argparse
import faulthandler
import math
import multiprocessing
import os
import random
import re
import resource
import signal
import struct
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import litegpu
from litegpu import plugin
from litegpu.runtime import steps
from litegpu.testing.cases import CASES
from litegpu.testing.limited import RASPBERRY_PI_5, LimitedDevice
from litegpu.tflite import read_model, write_model

MEMORY_BYTES = 2 << 30
CPU_SECONDS = 5
# For a hang that uses no processor time.
WALL_SECONDS = 120
SEED_BYTES = 32 << 10
# A mutation can make a valid model that is simply huge, or a loop that only the trip limit ends.
RUN_ELEMENTS = 1 << 18
LOOP_TRIPS = 200
_NO_ROOM = re.compile(r"out of (\w+ )?memory|MiB of memory")

NUMBERS = (0, 1, -1, 2, 3, 4, 5, 7, 16, 127, 255, 256, 4096, 65535, 65536, 1 << 20, 1 << 24, 2**31 - 1, -(2**31))
REALS = (0.0, -1.0, 1e-30, 1e30, math.inf, math.nan)
TYPES = ("float32", "float16", "float64", "int8", "uint8", "int16", "int32", "uint32", "int64", "bool", "complex64")

# A name, a file and its inputs.
Case = tuple[str, bytes, Sequence[np.ndarray]]

IMAGINARY: dict[str, dict[str, Any]] = {
    "small": dict(RASPBERRY_PI_5),
    "large": {
        "kind": "discrete",
        "compute_units": 132,
        "max_work_group_size": 1024,
        "shared_memory_bytes": 48 << 10,
        "max_storage_buffers": 16,
        "max_buffer_bytes": 1 << 31,
        "subgroup_size": 32,
        "matrix_shape": (16, 16, 16),
        "matrix_lanes": True,
    },
}


class Nothing(plugin.Buffer, plugin.Program, plugin.Recording, plugin.Texture):
    def __init__(self, size: int = 0) -> None:
        self.size = size

    def ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    write = read = submit = collect = release = ignore


class DryDialect(plugin.GlslDialect):
    def header(self, shader: plugin.Shader) -> str:
        return ""


class DryDevice(plugin.Device):
    """Takes everything and does nothing, so that a load costs only litegpu's own work."""

    def __init__(self, info: plugin.GpuInfo) -> None:
        self.info, self.dialect = info, DryDialect()

    def allocate(self, size: int) -> Nothing:
        return Nothing(size)

    def compile(self, sources: Sequence[plugin.ProgramSource]) -> list[plugin.Program]:
        return [Nothing() for _ in sources]

    def record(self, job: object) -> Nothing:
        return Nothing()

    def create_texture(self, texels: np.ndarray) -> Nothing:
        return Nothing()

    def release(self) -> None:
        pass


class DryPlugin:
    @plugin.hookimpl
    def litegpu_backend(self) -> plugin.Backend:
        return plugin.Backend("dry", plugin.API_VERSION)

    @plugin.hookimpl
    def litegpu_adapters(self) -> list[plugin.Adapter]:
        infos = [plugin.GpuInfo(name=name, driver_version="0", **fields) for name, fields in IMAGINARY.items()]
        return [plugin.Adapter(info, partial(LimitedDevice, DryDevice(info), info)) for info in infos]


@cache
def seeds() -> list[Case]:
    made = [(name, *CASES[name].make()) for name in sorted(CASES)]
    return [(name, data, inputs) for name, data, inputs in made if len(data) <= SEED_BYTES]


def near(rng: random.Random, number: Any) -> int:
    return rng.choice(NUMBERS) if rng.random() < 0.5 else int(number) + rng.choice((-2, -1, 1, 2))


def mutate_bytes(rng: random.Random, original: bytes) -> bytes:
    data = bytearray(original)
    for _ in range(rng.choice((1, 1, 2, 4, 16))):
        at, kind = rng.randrange(len(data) - 4), rng.random()
        if kind < 0.3:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 0.45:
            data[at] = rng.randrange(256)
        elif kind < 0.9:
            (old,) = struct.unpack_from("<i", data, at // 4 * 4)
            struct.pack_into("<I", data, at // 4 * 4, near(rng, old) % 2**32)
        else:
            source = rng.randrange(len(data))
            piece = data[source : source + rng.randrange(1, 32)]
            data[at : at + len(piece)] = piece
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.02 else data)


def mutate_value(rng: random.Random, value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return near(rng, value)
    if isinstance(value, float):
        return rng.choice(REALS)
    if isinstance(value, tuple):
        items, at = list(value), rng.randrange(len(value) + 1)
        if at == len(items) or rng.random() < 0.1:
            items.insert(at, rng.choice((1, 2)))
        elif rng.random() < 0.15:
            del items[at]
        else:
            items[at] = mutate_value(rng, items[at])
        return tuple(items)
    return {"SAME": "VALID", "VALID": "SAME", "NONE": "RELU6"}.get(value, value)


def mutate_tensor(rng: random.Random, tensor: plugin.Tensor) -> None:
    kind = rng.random()
    if kind < 0.15:
        tensor.dtype = np.dtype(rng.choice(TYPES))
        tensor.data = None if tensor.data is None else tensor.data.astype(tensor.dtype)
    elif kind < 0.3 and tensor.quant is not None:
        field, values = rng.choice([(tensor.quant.scale, REALS), (tensor.quant.zero_point, NUMBERS)])
        field.flat[rng.randrange(field.size)] = rng.choice(values)
    elif kind < 0.7 and tensor.data is not None:
        tensor.data, at = tensor.data.copy(), rng.randrange(tensor.size)
        value = rng.choice(REALS) if tensor.dtype.kind == "f" else near(rng, tensor.data.flat[at])
        tensor.data.flat[at] = np.array(value).astype(tensor.dtype)
    else:
        tensor.shape, tensor.shape_signature = mutate_value(rng, tensor.shape), None
        if tensor.data is not None and 0 <= tensor.size <= RUN_ELEMENTS:
            tensor.data = np.resize(tensor.data, tensor.shape)


def mutate_graph(rng: random.Random, data: bytes) -> bytes:
    """Keeps the file well formed, so that more of the damage gets past the reader."""
    model = read_model(data)
    nodes = [node for graph in model.subgraphs for node in graph.nodes]
    for _ in range(rng.choice((1, 1, 2, 3))):
        node, kind = rng.choice(nodes), rng.random()
        if kind < 0.6:
            mutate_tensor(rng, rng.choice(node.present_inputs * 3 + node.outputs))
        elif kind < 0.85 and node.attrs:
            name = rng.choice(sorted(node.attrs))
            node.attrs[name] = mutate_value(rng, node.attrs[name])
        elif kind < 0.95:
            node.inputs[rng.randrange(len(node.inputs))] = rng.choice([None, *rng.choice(nodes).inputs])
        else:
            other = read_model(rng.choice(seeds())[1]).subgraphs[0].nodes[0]
            node.op, node.attrs = other.op, other.attrs
    return write_model(model)


def mutant(seed: int, index: int) -> Case:
    """The case's name, the mutated file, and the case's inputs."""
    rng = random.Random(f"{seed} {index}")
    name, data, inputs = rng.choice(seeds())
    if rng.random() < 0.6:
        # Some changes cannot be written down.
        with suppress(Exception):
            return name, mutate_graph(rng, data), inputs
    return name, mutate_bytes(rng, data), inputs


def attempt(arguments: argparse.Namespace, index: int) -> str:
    """Returns how far the file got. Raises whatever is a fault."""
    _, data, samples = mutant(arguments.seed, index)
    options = litegpu.Options(precision_loss_allowed=index % 3 == 0, cache_dir=False)
    try:
        with litegpu.load(data, options, device=f"dry:{index % 2}") as model:
            specs, arena = model.inputs + model.outputs, model.report.arena_bytes
        if index % arguments.run_every or arena + sum(abs(math.prod(s.shape)) for s in specs) > 8 * RUN_ELEMENTS:
            return "planned"
        with litegpu.load(data, options, backend=arguments.backend) as model:
            samples = [*samples, *[np.zeros(1)] * len(model.inputs)]
            model(*(fitted(sample, spec) for sample, spec in zip(samples, model.inputs, strict=False)))
        return "ran"
    except litegpu.Error as error:
        # Any other failure of the device means that litegpu gave it something wrong.
        if isinstance(error, litegpu.DeviceError) and not _NO_ROOM.search(str(error)):
            raise
        return type(error).__name__


def fitted(sample: np.ndarray, spec: Any) -> np.ndarray:
    shape = [2 if size < 0 else size for size in spec.shape]
    with suppress(ValueError, TypeError):
        return np.resize(sample, shape).astype(spec.dtype)
    return np.zeros(shape, spec.dtype)


def set_up() -> None:
    warnings.simplefilter("ignore")
    plugin.register_backend(DryPlugin())
    steps.MAX_LOOP_TRIPS = LOOP_TRIPS


def work(arguments: argparse.Namespace, first: int, pipe: Connection) -> None:
    set_up()
    litegpu.load(seeds()[0][1], backend=arguments.backend).close()
    # Drivers reserve far more address space than they use, which is not the file's doing.
    mapped, resident = (int(n) * resource.getpagesize() for n in Path("/proc/self/statm").read_text().split()[:2])
    resource.setrlimit(resource.RLIMIT_AS, (mapped - resident + MEMORY_BYTES,) * 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    pipe.send("ready")
    for index in range(first, arguments.first + arguments.files):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            outcome = attempt(arguments, index)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            outcome = f"FAULT {type(error).__name__} at {Path(where.filename).name}:{where.lineno}: {error}"[:300]
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(outcome)


def outcomes(arguments: argparse.Namespace) -> Iterator[tuple[int, str]]:
    """One for each file. A worker that dies is blamed on the file that it had, and replaced."""
    spawn, index, end = multiprocessing.get_context("spawn"), arguments.first, arguments.first + arguments.files
    while index < end:
        pipe, far_end = spawn.Pipe(duplex=False)
        worker = spawn.Process(target=work, args=(arguments, index, far_end), daemon=True)
        worker.start()
        far_end.close()
        pipe.recv()
        with suppress(EOFError):
            while index < end and pipe.poll(WALL_SECONDS):
                yield index, pipe.recv()
                index += 1
        worker.join(1)
        worker.kill()
        if index < end:
            how = {None: "hung", -signal.SIGPROF: f"took over {CPU_SECONDS} s"}.get(worker.exitcode, "crashed")
            yield index, f"FAULT it {how} (exit status {worker.exitcode})"
            index += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", help="where files run; by default the best device")
    parser.add_argument("--run-every", type=int, default=7)
    parser.add_argument("--only", type=int, metavar="NUMBER", help="try one file in this process")
    arguments = parser.parse_args()
    # Once they are registered, an imaginary device would be the best.
    arguments.backend = arguments.backend or next((each.backend for each in litegpu.devices()), None)
    if arguments.only is not None:
        set_up()
        print(mutant(arguments.seed, arguments.only)[0], attempt(arguments, arguments.only))
        return 0

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    counts: Counter[str] = Counter()
    for index, outcome in outcomes(arguments):
        if outcome.startswith("FAULT"):
            print(f"file {index} ({mutant(arguments.seed, index)[0]}): {outcome}", flush=True)
            outcome = "faults"
        counts[outcome] += 1
    faults = counts.pop("faults", 0)
    print(f"{arguments.files} files: {faults} faults;", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
