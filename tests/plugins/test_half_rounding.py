"""Halves round to nearest, also on a driver whose packHalf2x16 rounds toward zero, as AMD's does."""

import copy
from contextlib import closing

import numpy as np
import pytest
from conftest import BACKENDS

from litegpu.backend.choice import find_devices
from litegpu.device.opened import open_context
from litegpu.plugin import register_backend, unregister_backend
from litegpu.testing.conformance import run_conformance
from litegpu.testing.conformance.rig import Rig, output, per_index, tensor
from litegpu.testing.limited import LimitedDevice, WrapperPlugin

pytestmark = pytest.mark.parametrize("backend", [each for each in BACKENDS if each != "cl"], indirect=True)

TOWARD_ZERO = """
uint truncated(float x) {
  uint sign = floatBitsToUint(x) >> 16 & 0x8000u, bits = floatBitsToUint(x) & 0x7fffffffu;
  if (bits >= 0x7f800000u) return sign | (bits > 0x7f800000u ? 0x7e00u : 0x7c00u);
  return sign | (bits < 0x38800000u ? uint(abs(x) * 16777216.0f) : min((bits - 0x38000000u) >> 13, 0x7bffu));
}
uint toward_zero(vec2 v) { return truncated(v.x) | truncated(v.y) << 16; }
"""


@pytest.fixture
def like_amd(backend):
    def register(trusted):
        def wrap(inner, info):
            device = LimitedDevice(inner, info)
            device.dialect = dialect = copy.copy(inner.dialect)
            header, program = dialect.header, dialect.program
            dialect.packs_to_nearest = trusted
            dialect.header = lambda shader: header(shader) + TOWARD_ZERO
            dialect.program = lambda shader: program(shader).replace("packHalf2x16", "toward_zero")
            return device

        return register_backend(WrapperPlugin(backend, "like-amd", {}, wrap))

    yield register
    unregister_backend("like-amd")


@pytest.mark.parametrize("trusted", [False, True])
def test_conformance_sees_a_dialect_that_trusts_such_a_driver(like_amd, trusted):
    assert run_conformance(like_amd(trusted), select=["language/halves_round_to_nearest"]).ok != trusted


@pytest.mark.parametrize("trusted", [False, True])
def test_a_tensor_of_halves_stops_at_the_largest_and_keeps_a_nan(backend, monkeypatch, trusted):
    context = open_context(find_devices(backend)[0])
    monkeypatch.setattr(context.device.dialect, "packs_to_nearest", trusted)
    sizes = np.float32([0, 2**-14, 1.5, 32768, 65472, 65504, 65519, 65520, 7e4, 3e38, np.inf, np.nan])
    # Each beside each in one word.
    values = np.stack(np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2), -1).ravel()
    stored, code = output(len(values), dtype=np.float16), "args.dst.Write4(args.src.Read4(4 * i), 4 * i);"
    with closing(Rig(context)) as rig:
        rig.run(per_index(len(values) // 4, code, src=tensor(values), dst=stored))
        np.testing.assert_array_equal(rig.result(stored), np.clip(values, -65504, 65504).astype(np.float16))


def test_every_half_and_every_tie(like_amd):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    special = np.float32([1e-30, 7e4, 3e38, np.inf, np.nan])
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), special])
    packed = output(len(values), dtype=np.uint32)
    code = "float x = args.src.Read(i); args.dst.Write(pack_half2(x, -x), i);"
    with closing(Rig(open_context(find_devices(like_amd(False))[0]))) as rig:
        rig.run(per_index(len(values), code, src=tensor(values), dst=packed))
        got = rig.result(packed).view(np.float16).reshape(-1, 2)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got, np.stack([values, -values], 1).astype(np.float16))
