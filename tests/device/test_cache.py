"""Driver binaries on disk and in the serialized blob."""

import gc
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from reference import run_litert

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.device import cache as cache_module
from litegpu.device.cache import BinaryCache
from litegpu.device.opened import open_context
from litegpu.testing import GraphBuilder, assert_close

INFO = GpuInfo(name="card", kind="discrete", driver_version="1", vendor="maker")


def cache_in(folder, blob=None, backend="api", **changes):
    entry = SimpleNamespace(backend=backend, info=replace(INFO, **changes))
    return BinaryCache(entry, litegpu.Options(cache_dir=folder, serialized_binary_cache=blob))


def records(folder):
    return sorted(Path(folder).glob("*.lgbin"))


def stored_bytes(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in records(folder)}.values())


@pytest.fixture
def loads(backend, monkeypatch):
    """Loads, checks and closes a model of three kernels; says what was compiled and what the driver was given."""
    b = GraphBuilder()
    x = b.input(b.random(7, 11))
    data = b.build(b.op("SIN", x), b.op("ABS", b.op("TRANSPOSE", x, [1, 0])), b.op("SUM", x, [1]))
    want = run_litert(data, b.samples)
    entry = next(device for device in litegpu.devices() if device.backend == backend)
    context, given = open_context(entry), []
    compile_all = context.device.compile

    def watch(sources):
        given.extend(source.binary for source in sources if source.binary is not None)
        return compile_all(sources)

    def load(**fields):
        given.clear()
        compiled, restored = context.compiled, context.restored
        with litegpu.load(data, device=entry.id, **fields) as model:
            assert_close(model(*b.samples), want)
            texts = list(model._runner.latest.holdings.programs)
            blob = model.get_serialized_binary_cache()
        counts = {"compiled": context.compiled - compiled, "restored": context.restored - restored}
        if not blob:
            pytest.skip("this driver offers no binaries")
        return SimpleNamespace(**counts, blob=blob, texts=texts, given=list(given))

    gc.collect()
    monkeypatch.setattr(context.device, "compile", watch)
    load.entry, load.data = entry, data
    return load


def test_a_warm_cache_compiles_nothing(loads, tmp_path):
    cold = loads(cache_dir=tmp_path)
    assert (cold.compiled, cold.restored) == (len(cold.texts), 0) and cold.compiled > 1
    written = {file: file.stat().st_ino for file in records(tmp_path)}
    from_disk = loads(cache_dir=tmp_path)
    from_blob = loads(cache_dir=False, serialized_binary_cache=cold.blob)
    again = loads(cache_dir=False, serialized_binary_cache=bytearray(from_blob.blob))
    for warm in (from_disk, from_blob, again):
        assert (warm.compiled, warm.restored) == (0, cold.compiled)
    assert {file: file.stat().st_ino for file in records(tmp_path)} == written

    # Each distinct binary is stored once, beside a few bytes for each key.
    needed = sum(map(len, set(from_blob.given)))
    assert needed < len(cold.blob) == stored_bytes(tmp_path) < needed + 100 * cold.compiled


def test_another_process_finds_the_cache_warm(loads, tmp_path):
    """Source text must not depend on hash seeds or addresses."""
    (tmp_path / "model.tflite").write_bytes(loads.data)
    kernels = loads(cache_dir=tmp_path).compiled
    script = f"""
import litegpu
context = litegpu.load("model.tflite", device={loads.entry.id!r}, cache_dir=".")._engine.context
assert (context.compiled, context.restored) == (0, {kernels})
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], cwd=tmp_path, check=True)


def test_the_interpreter_takes_and_gives_the_blob(loads):
    options = litegpu.Options(device=loads.entry.id, cache_dir=False, serialized_binary_cache=loads().blob)
    context = open_context(loads.entry)
    compiled = context.compiled
    with litegpu.Interpreter(model_content=loads.data, options=options) as interpreter:
        interpreter.allocate_tensors()
        blob = interpreter.get_serialized_binary_cache()
    loads(cache_dir=False, serialized_binary_cache=blob)
    assert context.compiled == compiled


def test_open_models_share_programs_and_still_fill_their_own_folder(loads, tmp_path):
    with litegpu.load(loads.data, device=loads.entry.id):
        second = loads(cache_dir=tmp_path)
    assert (second.compiled, second.restored) == (0, 0)
    assert loads(cache_dir=tmp_path).compiled == 0


def test_damaged_data_never_reaches_the_driver(loads, tmp_path):
    cold = loads(cache_dir=tmp_path)
    for file in records(tmp_path):
        raw = file.read_bytes()
        file.unlink()
        file.write_bytes(raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:])
    damaged = loads(cache_dir=tmp_path, serialized_binary_cache=cold.blob[:200])
    assert not damaged.given and damaged.compiled == cold.compiled
    assert loads(cache_dir=tmp_path).compiled == 0


def test_a_binary_that_the_driver_refuses_is_replaced(loads, tmp_path):
    texts = loads().texts
    BinaryCache(loads.entry, litegpu.Options(cache_dir=tmp_path)).put(dict.fromkeys(texts, b"not a binary" * 9))
    refused = loads(cache_dir=tmp_path)
    assert len(refused.given) == refused.compiled == len(texts)
    assert loads(cache_dir=tmp_path).compiled == 0


def test_every_truncation_and_alteration_is_noticed(tmp_path):
    entries = {"a": b"first", "b": b"second", "c": b"first"}
    blob = cache_in(False).serialize(entries.items())
    assert cache_in(False, blob).get_all(entries) == list(entries.values())
    for at in range(len(blob)):
        for bad in (blob[:at], blob[:at] + bytes([blob[at] ^ 0x80]) + blob[at + 1 :]):
            got = cache_in(False, bad).get_all(entries)
            assert None in got and all(one in (None, want) for one, want in zip(got, entries.values(), strict=True))


@pytest.mark.parametrize("blob", [b"", b"\x80\x04K\x01.", b"LGPUBIN1" + bytes(200), b"LGPUBIN2" + b"\xff" * 200])
def test_other_formats_are_absent(tmp_path, blob):
    cache_in(tmp_path).put({"a": b"value"})
    records(tmp_path)[0].write_bytes(blob)
    assert cache_in(tmp_path, blob).get("a") is None and not records(tmp_path)


def test_keys_cover_version_device_driver_and_source(tmp_path, monkeypatch):
    cache_in(tmp_path).put({"source": b"value"})
    blob = cache_in(False).serialize([("source", b"value")])
    assert cache_in(tmp_path).get("source") == cache_in(False, blob).get("source") == b"value"
    assert cache_in(tmp_path, blob).get("source ") is None
    for change in ("backend", "name", "vendor", "driver_version"):
        assert cache_in(tmp_path, blob, **{change: "other"}).get("source") is None
    monkeypatch.setattr(cache_module, "__version__", "0.0.0.other")
    assert cache_in(tmp_path, blob).get("source") is None


def test_a_record_under_another_name_is_absent(tmp_path):
    cache_in(tmp_path).put({"a": b"one", "b": b"two"})
    first, second = records(tmp_path)
    one, two = first.read_bytes(), second.read_bytes()
    first.write_bytes(two)
    second.write_bytes(one)
    assert cache_in(tmp_path).get_all("ab") == [None, None]


@pytest.mark.parametrize("links", [True, False])
def test_keys_of_one_payload_can_be_replaced_singly(tmp_path, monkeypatch, links):
    def refuse(*args):
        raise OSError("this file system has no links")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    cache = cache_in(tmp_path)
    cache.put(dict.fromkeys("abc", bytes(10_000)))
    assert stored_bytes(tmp_path) // 10_000 == (1 if links else 3)
    cache.discard("b")
    cache.put({"c": b"new"})
    assert cache.get_all("abc") == [bytes(10_000), None, b"new"]


def test_the_size_is_bounded_and_scans_are_rare(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_DISK_BYTES", 400_000)
    scans, scandir = [], os.scandir
    (tmp_path / "notes.txt").write_text("not ours")
    leftover = tmp_path / "killed.part.lgbin"
    leftover.write_bytes(bytes(500_000))
    for number in range(200):
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
            cache = cache_in(tmp_path)
            cache.put({str(number): os.urandom(8000)})
            # What is used stays.
            assert cache.get("0") is not None
        assert stored_bytes(tmp_path) <= 400_000
    assert len(scans) < 20 and cache.get("199") and cache.get("1") is None
    assert (tmp_path / "notes.txt").exists() and not leftover.exists()


def test_a_read_only_folder_is_read_and_is_no_error(tmp_path, monkeypatch):
    cache_in(tmp_path).put({"a": b"value", "bad": b"value two"})
    before = sorted(tmp_path.iterdir())

    def refuse(*args, **named):
        raise PermissionError("read-only file system")

    # Permissions do not bind root.
    for name in ("utime", "unlink", "replace", "link", "mkdir"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(cache_module, "open", refuse, raising=False)
    cache = cache_in(tmp_path)
    cache.put({"b": b"more"})
    cache.discard("bad")
    assert cache.get_all("ab") == [b"value", None] and sorted(tmp_path.iterdir()) == before


def test_a_folder_that_cannot_be_made_is_no_error(loads, tmp_path):
    (tmp_path / "file").write_bytes(b"")
    blob = loads().blob
    assert loads(cache_dir=tmp_path / "file" / "cache", serialized_binary_cache=blob).compiled == 0


def test_where_the_folder_is(tmp_path, monkeypatch):
    monkeypatch.setenv("LITEGPU_CACHE_DIR", str(tmp_path / "named"))
    cache_in(False).put({"a": b"value"})
    assert not list(tmp_path.iterdir())
    cache_in(None).put({"a": b"value"})
    cache_in(tmp_path / "given" / "deep").put({"a": b"value"})
    assert len(records(tmp_path / "named")) == len(records(tmp_path / "given" / "deep")) == 1


WORKER = """
import random, sys
from types import SimpleNamespace
from litegpu import Options
from litegpu.backend.info import GpuInfo
from litegpu.device import cache as module

module.MAX_DISK_BYTES = 300_000
entry = SimpleNamespace(backend="api", info=GpuInfo(name="card", kind="discrete", driver_version="1"))
cache = module.BinaryCache(entry, Options(cache_dir=sys.argv[1]))
unpack, found = module._unpack, 0

def whole(blob):
    assert unpack(blob), "a file was seen half written"
    return unpack(blob)

module._unpack = whole
print(flush=True)
sys.stdin.read()
for _ in range(150):
    number = random.randrange(20)
    names, payload = [f"{number}a", f"{number}b"], bytes([number]) * 20_000
    got = cache.get_all(names)
    assert set(got) <= {None, payload}
    found += payload in got
    cache.put(dict.fromkeys(names, payload))
assert found
"""


def test_many_processes(tmp_path):
    command = [sys.executable, "-c", WORKER, tmp_path]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(4)]
    for worker in workers:
        worker.stdout.readline()
        worker.stdout.close()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(120) for worker in workers] == [0] * 4
    # Each may have had one record under way while another counted.
    assert stored_bytes(tmp_path) <= 300_000 + 4 * 21_000 and not list(tmp_path.glob("*.part*"))
