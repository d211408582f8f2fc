"""The kernel language as OpenCL C."""

import re

import numpy as np
import pytest
from support.cl_bench import VALUES, buffer, launch, shader

from litegpu.plugin import (
    Access,
    Binding,
    DataType,
    GPUImage2DDescriptor,
    MemoryType,
    SharedArray,
)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_kind_of_binding(device, keep, dtype):
    data = np.random.default_rng(0).integers(-200, 200, (4, 32, 4)).astype(dtype) / 4
    code = shader(
        """
        int i = LOCAL_ID;
        vec4 sum = READ_BUFFER(wide, i) + vec4(READ_BUFFER(single, i)) + READ_BUFFER(fixed, i);
        WRITE_BUFFER(dst, i, sum + READ_IMAGE(image, i % 16, i / 16));
        """,
        buffer("wide", dtype, lanes=4),
        buffer("single", dtype),
        buffer("fixed", dtype, lanes=4, memory_type=MemoryType.CONSTANT, length=32),
        Binding("image", GPUImage2DDescriptor(DataType(dtype), Access.READ)),
        buffer("dst", dtype, Access.WRITE, 4),
    )
    texture = keep(device.create_texture(data[3].reshape(2, 16, 4)))
    got = launch(device, keep, code, *data[:3], texture, np.zeros((32, 4), dtype))
    np.testing.assert_array_equal(got, data[0] + data[1].reshape(-1, 1)[:32] + data[2] + data[3])


def test_the_kernel_language_with_names_that_opencl_reserves(device, keep):
    code = shader(
        """
        int local = LOCAL_ID;
        float half = READ_BUFFER(src, local);
        global[local] = half;
        BARRIER;
        float kernel = 0.0f;
        UNROLL for (int int2 = 0; int2 < 2; int2++) kernel += float(int2) * global[7 - local];
        float fabs = abs(roundEven(half)) + rotate(inversesqrt(4.0f));
        int constant = (isnan(half) ? 1 : 0) + (isinf(half) ? 2 : 0);
        WRITE_BUFFER(dst, local, ivec4(
            floatBitsToInt(kernel), floatBitsToInt(fabs), constant, int(pack_half2(1.0f, float(local)))));
        """,
        buffer("src"),
        buffer("dst", "int32", Access.WRITE, 4),
        threads=8,
        shared=(SharedArray("float", "global", 8),),
        functions="float rotate(float private) { return private * 2.0f; }",
    )
    values = np.array([-2.5, 3.5, np.nan, 0.4, 1, 2, 3, 4], np.float32)
    got = launch(device, keep, code, values, np.zeros((8, 4), np.int32))
    np.testing.assert_array_equal(got.view(np.float32)[:, 0], values[::-1])
    np.testing.assert_array_equal(got.view(np.float32)[:, 1], np.abs(np.rint(values)) + 1)
    np.testing.assert_array_equal(got[:, 2], np.isnan(values))
    np.testing.assert_array_equal(got.view(np.float16)[:, 6:], [[1, i] for i in range(8)])


def test_every_function_of_the_language_compiles_quietly(device, keep, capfd):
    x = np.array([0.3, 1.5, 2.5, 7.25], np.float32)
    unary = {"abs": abs, "roundEven": np.rint, "inversesqrt": lambda v: v**-0.5}
    unary |= {name: getattr(np, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "sin", "cos")}
    cases = {f"{name}(X)": function(x) for name, function in unary.items()}
    cases |= {"pow(X, X)": x**x, "atan2(X, X + 1.0f)": np.arctan2(x, x + 1)}
    cases |= {
        "min(X, 2.0f)": x.clip(0, 2),
        "max(X, X * X)": np.maximum(x, x * x),
        "clamp(X, 1.0f, 2.0f)": x.clip(1, 2),
    }
    values = [case.replace("X", "v") for case in cases] + [f"vec4({case.replace('X', 'v.y')})" for case in cases]
    values.append("vec4(dot(v, v), float(min(n, -3)), float(max(uint(n), 9u)), float(clamp(ivec4(n), 0, 5).w))")
    writes = "".join(f"WRITE_BUFFER(dst, {i}, {value});" for i, value in enumerate(values))
    body = f"vec4 v = READ_BUFFER(src, 0); int n = int(v.w); {writes}"
    code = shader(body, buffer("src", lanes=4), buffer("dst", access=Access.WRITE, lanes=4), threads=1)
    want = [*cases.values(), *([value[1]] * 4 for value in cases.values()), [x @ x, -3, 9, 5]]
    np.testing.assert_allclose(launch(device, keep, code, x, np.zeros((len(want), 4), np.float32)), want, 2e-6)
    assert capfd.readouterr().err == ""


def test_a_kernel_may_call_other_opencl_functions(device, keep):
    code = shader("WRITE_BUFFER(dst, 0, popcount(7));", buffer("dst", "int32", Access.WRITE), threads=1)
    assert launch(device, keep, code, np.zeros(1, np.int32)) == 3


def test_shuffles(device, keep):
    if not device.info.subgroup_size:
        pytest.skip("the device has no fixed subgroups")
    body = "WRITE_BUFFER(dst, LOCAL_ID, shuffle_xor(float(LOCAL_ID), 21));"
    code = shader(body, buffer("dst", access=Access.WRITE), threads=64)
    np.testing.assert_array_equal(launch(device, keep, code, np.zeros(64, np.float32)), np.arange(64) ^ 21)


def test_matrix_units(device, keep):
    if not device.info.matrix_shape:
        pytest.skip("the device has no matrix units")
    # Two subgroups each multiply 16 rows of A by B, over 32 values in rows padded to 40.
    code = shader(
        """
        for (int i = LOCAL_ID; i < 240; i += 64) tile[i] = READ_BUFFER(src, i);
        BARRIER;
        int row = LOCAL_ID / 32 * 16;
        MATRIX_A a; MATRIX_B b; MATRIX_C c[1];
        matrix_zero(c[0]);
        UNROLL for (int k = 0; k < 4; k += 2) {
          matrix_load_a(a, tile, row * 5 + k, 5);
          matrix_load_b(b, tile, 160 + k, 5);
          matrix_mad(c[0], a, b);
        }
        matrix_store(c[0], sums, row * 5, 5);
        BARRIER;
        for (int i = LOCAL_ID; i < 128; i += 64) WRITE_BUFFER(dst, i, sums[i / 4 * 5 + i % 4]);
        """,
        buffer("src", "uint32", lanes=4),
        buffer("dst", access=Access.WRITE, lanes=4),
        threads=64,
        shared=(SharedArray("vec4", "sums", 160), SharedArray("uvec4", "tile", 240)),
    )
    rows = np.random.default_rng(0).integers(-8, 8, (48, 40))
    got = launch(device, keep, code, rows.astype(np.float16), np.zeros((32, 16), np.float32))
    np.testing.assert_array_equal(got, rows[:32, :32] @ rows[32:, :32].T)


def test_nvidia_programs_can_share_a_module():
    from litegpu_cl.dialect import rename_definitions
    from litegpu_cl.nvidia import NvidiaDialect

    dialect = NvidiaDialect()
    names = [*dialect.helpers, "matrix_mad8", "matrix_mad16"]
    text = dialect.program(shader(" ".join(f"{name}();" for name in dialect.helpers)))
    renamed = rename_definitions(text, "_1")
    assert all(f"{name}_1(" in renamed and f"{name}(" not in renamed for name in names)
    assert re.findall('".*"', renamed) == re.findall('".*"', text)


@pytest.mark.parametrize("homes", [1, 2, 3])
def test_views_are_found_in_their_homes_and_beyond_them(device, keep, monkeypatch, homes):
    monkeypatch.setattr(device.dialect, "homes", homes)
    gap, rows = max(device.info.offset_alignment, VALUES.nbytes), VALUES * 10.0 ** np.arange(4)[:, None]
    buffers = [keep(device.allocate(3 * gap)) for _ in range(3)]
    views = [buffers[number].view(gap * place, VALUES.nbytes) for number, place in [(0, 1), (1, 0), (0, 2), (2, 1)]]
    for view, row in zip(views, rows.astype(np.float32), strict=True):
        view.buffer.write(view.offset, row)
    total = " + ".join(f"READ_BUFFER({name}, LOCAL_ID)" for name in "abcd")
    bindings = *(buffer(name, lanes=4) for name in "abcd"), buffer("dst", access=Access.WRITE, lanes=4)
    got = launch(device, keep, shader(f"WRITE_BUFFER(dst, LOCAL_ID, {total});", *bindings), *views, VALUES * 0)
    np.testing.assert_array_equal(got, VALUES * 1111)


@pytest.mark.parametrize(
    ("body", "threads", "stated"),
    [("", 32, False), ("", 512, False), ("", 544, True), ("lanes_mad();", 128, True), ("INT_MATRIX_C c;", 128, True)],
)
def test_nvidia_kernels_state_their_size_where_the_budget_of_registers_does_not_suit(body, threads, stated):
    from litegpu_cl.nvidia import NvidiaDialect

    text = NvidiaDialect().program(shader(body, threads=threads))
    assert (f"reqd_work_group_size({threads}, 1, 1)" in text) == stated


def test_nvidia_moves_four_halves_as_one_access():
    from litegpu_cl.nvidia import NvidiaDialect

    bindings = buffer("src", "float16", lanes=4), buffer("dst", "float16", Access.WRITE, 4)
    text = NvidiaDialect().program(shader("WRITE_BUFFER(dst, 1, READ_BUFFER(src, 0));", *bindings))
    assert "dst[1] = narrow_halves(widen_halves(src[0]))" in text and "_half4" not in text
