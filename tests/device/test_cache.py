"""The cache on disk and the serialized blob, and driver binaries in them."""

import gc
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
from reference import run_litert

import litegpu
from litegpu.backend.info import GpuInfo
from litegpu.device import database, opened
from litegpu.device.cache import Cache, serialize
from litegpu.device.opened import open_context
from litegpu.testing import GraphBuilder, assert_close

pytestmark = pytest.mark.cached_plans


def cache_in(folder, blob=None):
    return Cache(litegpu.Options(cache_dir=folder, serialized_binary_cache=blob))


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / database.FILE_NAME)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def stored_bytes(folder):
    return (folder / database.FILE_NAME).stat().st_size


@pytest.fixture
def loads(backend, monkeypatch):
    """Loads, checks and closes a model of three kernels; says what was compiled and what the driver was given."""
    b = GraphBuilder()
    x = b.input(b.random(7, 11))
    data = b.build(b.op("SOFTMAX", b.op("SUM", b.op("SOFTMAX", x), [0])))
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
    written = (tmp_path / database.FILE_NAME).read_bytes()
    from_disk = loads(cache_dir=tmp_path)
    from_blob = loads(cache_dir=False, serialized_binary_cache=cold.blob)
    again = loads(cache_dir=False, serialized_binary_cache=bytearray(from_blob.blob))
    for warm in (from_disk, from_blob, again):
        assert (warm.compiled, warm.restored) == (0, cold.compiled)
    assert (tmp_path / database.FILE_NAME).read_bytes() == written

    # Each distinct binary is stored once, beside the plan and a few bytes for each key.
    needed, [(on_disk,)] = sum(map(len, set(from_blob.given))), sql(tmp_path, "SELECT sum(length(data)) FROM payloads")
    assert needed < on_disk < len(cold.blob) < needed + 5000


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
    for digest, raw in sql(tmp_path, "SELECT digest, data FROM payloads"):
        sql(
            tmp_path,
            "UPDATE payloads SET data = ? WHERE digest = ?",
            raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:],
            digest,
        )
    damaged = loads(cache_dir=tmp_path, serialized_binary_cache=cold.blob[:200])
    assert not damaged.given and damaged.compiled == cold.compiled
    assert loads(cache_dir=tmp_path).compiled == 0


def test_a_binary_that_the_driver_refuses_is_replaced(loads, tmp_path):
    texts = loads().texts
    cache_in(tmp_path).put({open_context(loads.entry).identity + text: b"not a binary" * 9 for text in texts})
    refused = loads(cache_dir=tmp_path)
    assert len(refused.given) == refused.compiled == len(texts)
    assert loads(cache_dir=tmp_path).compiled == 0


def test_every_truncation_and_alteration_is_noticed(tmp_path):
    entries = {"a": b"first", "b": b"second", "c": b"first"}
    blob = serialize(entries.items())
    assert cache_in(False, blob).get_all(entries) == list(entries.values())
    for at in range(len(blob)):
        for bad in (blob[:at], blob[:at] + bytes([blob[at] ^ 0x80]) + blob[at + 1 :]):
            got = cache_in(False, bad).get_all(entries)
            assert None in got and all(one in (None, want) for one, want in zip(got, entries.values(), strict=True))


@pytest.mark.parametrize("junk", [b"", b"\x80\x04K\x01.", b"LGPUBIN1" + bytes(200), b"LGPUBIN2" + b"\xff" * 200])
def test_other_formats_are_absent_and_are_replaced(tmp_path, junk):
    (tmp_path / database.FILE_NAME).write_bytes(junk)
    cache = cache_in(tmp_path, junk)
    assert cache.get("a") is None
    cache.put({"a": b"value"})
    assert cache_in(tmp_path).get("a") == b"value"


def test_a_damaged_database_gives_nothing_wrong(tmp_path):
    entries = {str(number): bytes([number]) * 3000 for number in range(8)}
    cache_in(tmp_path).put(entries)
    path, rng = tmp_path / database.FILE_NAME, random.Random(0)
    whole = path.read_bytes()
    for trial in range(200):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if trial % 4 == 0 else whole)
        for _ in range(20):
            page = rng.randrange(max(len(damaged), 1)) // 4096 * 4096
            if (at := page + rng.randrange(rng.choice([120, 4096]))) < len(damaged):
                damaged[at] = rng.randrange(256)
        path.write_bytes(damaged)
        got = cache_in(tmp_path).get_all(entries)
        assert all(one in (None, want) for one, want in zip(got, entries.values(), strict=True))
        cache_in(tmp_path).put({"new": b"value"})


def test_keys_cover_version_device_and_driver(monkeypatch):
    def identity(backend="api", **changes):
        info = replace(GpuInfo(name="card", kind="discrete", driver_version="1", vendor="maker"), **changes)
        adapter = SimpleNamespace(open=lambda: SimpleNamespace(info=info, release=lambda: None))
        return opened.Context(SimpleNamespace(backend=backend, info=info, adapter=adapter)).identity

    found = [identity(), *(identity(**{change: "other"}) for change in ("backend", "name", "vendor", "driver_version"))]
    monkeypatch.setattr(opened, "__version__", "0.0.0.other")
    assert len({*found, identity()}) == 6


def test_keys_of_one_payload_can_be_replaced_singly(tmp_path):
    cache = cache_in(tmp_path)
    cache.put(dict.fromkeys("abc", bytes(100_000)))
    assert stored_bytes(tmp_path) // 100_000 == 1
    cache.put({"c": b"new"})
    assert cache.get_all("abcd") == [bytes(100_000), bytes(100_000), b"new", None]


def test_the_size_is_bounded_and_what_is_used_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "MAX_DISK_BYTES", 400_000)
    monkeypatch.setattr(database, "_NOTE_AFTER_SECONDS", 0)
    for number in range(200):
        cache = cache_in(tmp_path)
        cache.put({str(number): os.urandom(8000)})
        assert cache.get("0") is not None and stored_bytes(tmp_path) <= 400_000
    assert cache.get("199") and cache.get("1") is None


def test_files_of_the_first_format_make_way_and_no_others(tmp_path):
    for name in ("notes.txt", "0123.lgbin", "blocks.lgtally"):
        (tmp_path / name).write_bytes(b"LGPUBIN2")
    cache_in(tmp_path).put({"a": b"value"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [database.FILE_NAME, "notes.txt"]


def test_a_read_only_folder_is_read_and_is_no_error(tmp_path, monkeypatch):
    cache_in(tmp_path).put({"a": b"value"})
    before, connect = (tmp_path / database.FILE_NAME).read_bytes(), sqlite3.connect
    # Permissions do not bind root.
    monkeypatch.setattr(sqlite3, "connect", lambda path, *a, **k: connect(f"file:{path}?mode=ro", *a, **k, uri=True))
    monkeypatch.setattr(database, "_NOTE_AFTER_SECONDS", 0)
    cache = cache_in(tmp_path)
    cache.put({"b": b"more"})
    assert cache.get_all("ab") == [b"value", None] and (tmp_path / database.FILE_NAME).read_bytes() == before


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
    assert stored_bytes(tmp_path / "named") == stored_bytes(tmp_path / "given" / "deep") > 0


WORKER = """
import random, sys
from litegpu import Options
from litegpu.device import database
from litegpu.device.cache import Cache

database.MAX_DISK_BYTES = 300_000
cache, found = Cache(Options(cache_dir=sys.argv[1])), 0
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
    assert stored_bytes(tmp_path) <= 300_000 and sql(tmp_path, "PRAGMA integrity_check") == [("ok",)]
