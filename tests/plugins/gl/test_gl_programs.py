"""Compiling OpenGL kernels, and loading their binaries."""

from dataclasses import replace

import numpy as np
import pytest
from support.gl_bench import COUNT, X, run, source, tensor

from litegpu.codegen.kernel import Kernel
from litegpu.codegen.selectors import resolve
from litegpu.codegen.slots import parse
from litegpu.descriptors import (
    Access,
    DataType,
)
from litegpu.plugin import DeviceError, ProgramSource
from litegpu_gl import enums as GL
from litegpu_gl.dialect import GlDialect


@pytest.mark.parametrize("element_type", [DataType.FLOAT32, DataType.FLOAT16])
def test_each_kind_of_binding_has_its_own_numbers(bench, element_type):
    np.testing.assert_array_equal(run(bench.with_constants(element_type)), X * 16)


def test_halves_are_written(bench):
    src, dst = bench.view(), bench.view(np.zeros(COUNT, np.float16))
    recording = bench.record([src], [(bench.program("x * 0.5f", out=DataType.FLOAT16), src, dst)], [dst])
    np.testing.assert_array_equal(run(recording, dtype=np.float16), X / 2)


def test_shuffle_is_offered_only_where_it_works(bench):
    expression = "vec4(shuffle_xor(x.x, 1))"
    if bench.device.info.subgroup_size:
        got = run(bench.chain(program=bench.program(expression)))
        np.testing.assert_array_equal(got, np.repeat((np.arange(COUNT // 4) ^ 1) * 4, 4))
    else:
        assert bench.gl.es or not bench.gl.nvidia


LOOPS = """
int t = LOCAL_ID; vec4 x = args.src.Read4(t * 4); vec4 y = vec4(0.0f);
vec4 a[6], b[2];
$repeat:i:6$ a[i] = x + float(i); $end$
$repeat:i:2$ if (i > 0) b[i] = b[i - 1] * 2.0f; else b[i] = x; $end$
UNROLL for (int kept = 0; kept < 3; kept++)
  $repeat:i:3$
    int base = 2 * i;
    $repeat:j:2$ y += a[base + j] * b[j] + float(kept); $end$
  $end$
UNROLL for (int kept = 0; kept < 6; kept++) { if (kept == 2) break; y += a[kept]; }
UNROLL for (int kept = 0; kept < t % 2; kept++) y += a[kept];
args.dst.Write4(y, t * 4);
"""


def test_loops_over_local_arrays_are_written_out(bench):
    args = {"src": tensor(Access.READ), "dst": tensor(Access.WRITE)}
    shader, _ = resolve(Kernel("loops", parse(LOOPS), args, 1, COUNT // 4), 65535)
    text = GlDialect(bench.gl.es, unrolls=True).program(shader)
    assert text.count("for (") == text.count("for (int kept") == 3
    program = bench.keep(bench.device.compile([ProgramSource(shader, text)])[0])
    products = sum((X + i) * X * (1 + i % 2) for i in range(6))
    want = 3 * products + 18 + (2 * X + 1) + X * (X // 4 % 2)
    np.testing.assert_array_equal(run(bench.chain(program=program)), want)


def test_binaries_load_and_bad_ones_fall_back(bench):
    text = source(bench.device, "x + 1.0f")
    first = bench.keep(bench.device.compile([text])[0])
    binary = first.binary()
    formats = bench.device.context.call(bench.gl.integer, GL.NUM_PROGRAM_BINARY_FORMATS)
    assert not first.from_binary and bool(binary) == bool(formats)
    binaries = [binary, b"foreign data", (binary or b"")[:4] + bytes(200)]
    programs = [bench.keep(p) for p in bench.device.compile([replace(text, binary=b) for b in binaries])]
    assert [program.from_binary for program in programs] == [bool(binary), False, False]
    for program in programs:
        np.testing.assert_array_equal(run(bench.chain(program=program)), X + 1)


def test_kernels_compile_in_the_background(bench, monkeypatch):
    monkeypatch.setattr(bench.gl, "compiles_in_parallel", True)
    before = bench.live_names()
    with pytest.raises(DeviceError, match="no_such_name"):
        bench.device.compile([source(bench.device, text) for text in ("x", "no_such_name", "-x")])
    assert bench.live_names() == before
    np.testing.assert_array_equal(run(bench.chain()), X + 1)
