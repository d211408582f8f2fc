"""Checks of the kernel language's words."""

from __future__ import annotations

import numpy as np

from ...backend.shader import SharedArray
from ...descriptors import TensorDescriptor
from ...kernels.toolkit.template import fill
from ..compare import assert_close, require
from .registry import check, needs
from .rig import Rig, output, per_group, per_index, tensor


def _evaluate(rig: Rig, forms: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray, atol: float = 0) -> None:
    """Each form is an expression of `x` and `y`, of their type, with what it must give."""
    dst = output(len(forms), x.size, dtype=x.dtype)
    lines = [f"{dst.compute_type} {name} = args.{name}s.Read(i);" for name in "xy"]
    lines += [f"args.dst.Write({form}, {k}, i);" for k, form in enumerate(forms)]
    rig.run(per_index(x.size, "\n".join(lines), xs=tensor(x), ys=tensor(y), dst=dst))
    for (form, want), got in zip(forms.items(), rig.result(dst), strict=True):
        assert_close(got, want.astype(x.dtype), 0, atol=atol, name=form)


@check("language/exact_functions")
def _exact(rig: Rig) -> None:
    x = np.arange(-14, 15, dtype=np.float32) / 4
    y = rig.rng.permutation(x)
    forms = {
        "abs(x)": np.abs(x),
        "floor(x)": np.floor(x),
        "ceil(x)": np.ceil(x),
        "trunc(x)": np.trunc(x),
        "roundEven(x)": np.rint(x),
        "float(int(x))": np.trunc(x),
        "min(x, y)": np.minimum(x, y),
        "max(vec4(x), y).z": np.maximum(x, y),
        "clamp(x, -1.0f, 2.0f)": np.clip(x, -1, 2),
        "dot(vec4(x, y, 1.0f, 0.0f), vec4(1.0f, 2.0f, 3.0f, 4.0f))": x + 2 * y + 3,
        "(vec4(0.0f, 0.0f, 0.0f, x) * 2.0f - vec4(y)).w": 2 * x - y,
        "intBitsToFloat(floatBitsToInt(x) & 2147483647)": np.abs(x),
    }
    _evaluate(rig, forms, x, y)


@check("language/rounded_functions")
def _rounded(rig: Rig) -> None:
    x, y = rig.rng.uniform(0.1, 3, 40).astype(np.float32), rig.rng.uniform(-1.5, 1.5, 40).astype(np.float32)
    forms = {
        "sqrt(x)": np.sqrt(x),
        "inversesqrt(x)": 1 / np.sqrt(x),
        "exp(y)": np.exp(y),
        "log(x)": np.log(x),
        "sin(x)": np.sin(x),
        "cos(x)": np.cos(x),
        "pow(x, y)": x**y,
        "atan2(y, x - 1.0f)": np.arctan2(y, x - 1),
    }
    # What Vulkan allows for sin and cos. This is about the right function; the operators are held more tightly.
    _evaluate(rig, forms, x, y, atol=2**-11)


@check("language/nan_and_infinity")
def _special(rig: Rig) -> None:
    x = np.array([0, -1, 3e38, np.inf, -np.inf, np.nan, -np.nan], np.float32)
    _evaluate(rig, {"isnan(x) ? 1.0f : 0.0f": np.isnan(x), "isinf(x) ? 1.0f : 0.0f": np.isinf(x), "x": x}, x, x)


@check("language/integers")
def _integers(rig: Rig) -> None:
    x, y = rig.random(40, dtype=np.int32), rig.rng.integers(1, 31, 40, np.int32)
    forms = {
        "(x & 2147483647) / y": (x & 2147483647) // y,
        "(x & 2147483647) % y": (x & 2147483647) % y,
        "x >> y": x >> y,
        "int(uint(x) >> uint(y))": x.view(np.uint32) >> y.view(np.uint32),
        "int(uint(x) * uint(y))": x * y,
        "clamp(x, -y, y)": np.clip(x, -y, y),
        "max(ivec4(x), ivec4(0, y, 0, 0)).y": np.maximum(x, y),
    }
    _evaluate(rig, forms, x, y)


@check("language/halves_round_to_nearest")
def _half_rounding(rig: Rig) -> None:
    """Rounding toward zero, which GLSL allows, makes a model's error up to 13 times larger."""
    halves = (rig.rng.choice([-1, 1], 96) * 2 ** rig.rng.uniform(-14, 15, 96)).astype(np.float16)
    # Just short of halfway to the next half, halfway, and just past it.
    values = halves + np.spacing(halves) * np.tile(np.array([0.49, 0.5, 0.51], np.float32), 32)
    want, stored, packed = values.astype(np.float16), output(96, dtype=np.float16), output(48, dtype=np.uint32)
    code = "args.packed.Write(pack_half2(args.src.Read(2 * i), args.src.Read(2 * i + 1)), i);"
    rig.run(per_index(48, code, src=tensor(values), packed=packed))
    assert_close(rig.result(packed).view(np.uint16), want.view(np.uint16), name="the bits from pack_half2")
    if rig.info.fp16_storage:
        rig.run(per_index(24, "args.dst.Write4(args.src.Read4(4 * i), 4 * i);", src=tensor(values), dst=stored))
        assert_close(rig.result(stored).view(np.uint16), want.view(np.uint16), name="the bits of stored halves")


@check("language/shared_memory")
def _shared(rig: Rig) -> None:
    """The largest work group, with all of its shared memory, mirrors a row across a barrier in a loop."""
    threads = min(rig.info.max_work_group_size, 1024)
    each = max(min(rig.info.shared_memory_bytes, 1 << 16) // 16 // threads, 1)
    values, dst = rig.random(3, 2, each, threads, 4), output(3, 2, each, threads, 4)
    code = """
        for (int trip = 0; trip < 2; trip++) {
          UNROLL for (int k = 0; k < {each}; k++) {
            tile[k * {threads} + LOCAL_ID] = args.src.Read4(GROUP_ID, trip, k, LOCAL_ID, 0);
          }
          BARRIER;
          for (int k = 0; k < {each}; k++) {
            args.dst.Write4(tile[k * {threads} + {threads} - 1 - LOCAL_ID], GROUP_ID, trip, k, LOCAL_ID, 0);
          }
          BARRIER;
        }
    """
    tile = SharedArray("vec4", "tile", each * threads)
    rig.run(per_group(3, threads, fill(code, each=each, threads=threads), [tile], src=tensor(values), dst=dst))
    assert_close(rig.result(dst), values[..., ::-1, :], 0)


@check("language/long_loop")
def _long_loop(rig: Rig) -> None:
    """A driver that ends loops early must have said so in `max_loop_trips`."""
    trips = rig.info.max_loop_trips * 9 // 10 or 100_000
    steps, dst = np.arange(1, 8, dtype=np.int32), output(1, dtype=np.int32)
    code = f"""
        int sum = 0;
        for (int k = 0; k < {trips}; k++) sum += args.steps.Read(k % 7);
        args.dst.Write(sum, 0);
    """
    rig.run(per_index(1, code, steps=tensor(steps), dst=dst))
    assert_close(rig.result(dst), np.resize(steps, trips).sum(dtype=np.int32, keepdims=True), name="a long sum")


@check("language/subgroups")
def _subgroups(rig: Rig) -> None:
    size = rig.info.subgroup_size
    needs(size, "subgroups")
    threads = max(size, 128)
    values, dst = rig.random(threads), output(2, threads)
    masks = (size // 2, size - 1)
    lines = [f"args.dst.Write(shuffle_xor(args.src.Read(LOCAL_ID), {m}), {k}, LOCAL_ID);" for k, m in enumerate(masks)]
    rig.run(per_group(1, threads, "\n".join(lines), src=tensor(values), dst=dst))
    assert_close(rig.result(dst), np.stack([values[np.arange(threads) ^ mask] for mask in masks]), 0)


def _multiply_twice(rig: Rig, a: np.ndarray, b: np.ndarray, dst: TensorDescriptor) -> None:
    (m, k), n, threads = a.shape, len(b), rig.info.subgroup_size
    prefix, read, wide, sums = (
        ("", "ReadHalf8", 8, "vec4") if a.dtype.kind == "f" else ("INT_", "ReadBytes16", 16, "ivec4")
    )
    tiles = [SharedArray("uvec4", "tile_a", m * k // wide), SharedArray("uvec4", "tile_b", n * k // wide)]
    tiles.append(SharedArray(sums, "tile_c", m * n // 4))
    code = f"""
        for (int i = LOCAL_ID; i < {m * k // wide}; i += {threads}) tile_a[i] = args.a.{read}({wide} * i);
        for (int i = LOCAL_ID; i < {n * k // wide}; i += {threads}) tile_b[i] = args.b.{read}({wide} * i);
        BARRIER;
        {prefix}MATRIX_A left;
        {prefix}MATRIX_B right;
        {prefix}MATRIX_C sum;
        matrix_zero(sum);
        matrix_load_a(left, tile_a, 0, {k // wide});
        matrix_load_b(right, tile_b, 0, {k // wide});
        matrix_mad(sum, left, right);
        matrix_mad(sum, left, right);
        matrix_store(sum, tile_c, 0, {n // 4});
        BARRIER;
        for (int i = LOCAL_ID; i < {m * n // 4}; i += {threads}) args.dst.Write4(tile_c[i], 4 * i);
    """
    rig.run(per_group(1, threads, code, tiles, a=tensor(a), b=tensor(b), dst=dst))
    assert_close(rig.result(dst), 2 * a.astype(dst.logical_type) @ b.T, 0)


@check("language/matrices")
def _matrices(rig: Rig) -> None:
    needs(rig.info.matrix_shape, "matrix units")
    m, n, k = rig.info.matrix_shape or (0, 0, 0)
    a, b = (rig.rng.integers(-8, 9, (rows, k)).astype(np.float32) for rows in (m, n))
    _multiply_twice(rig, a, b, output(m, n))


@check("language/matrix_lanes")
def _matrix_lanes(rig: Rig) -> None:
    needs(rig.info.matrix_lanes, "known lanes of matrix units")
    require(rig.context.lanes_multiply, "lanes_mad does not give the product in the stated lanes")


@check("language/integer_dot")
def _integer_dot(rig: Rig) -> None:
    needs(rig.info.integer_dot, "integer dot products")
    (a, b), dst = rig.random(2, 64, 4, dtype=np.int8), output(64, dtype=np.int32)
    a[0] = b[0] = -128
    code = "args.dst.Write(dot_bytes(args.a.ReadBytes4(i, 0), args.b.ReadBytes4(i, 0), i - 30), i);"
    rig.run(per_index(64, code, a=tensor(a), b=tensor(b), dst=dst))
    assert_close(rig.result(dst), ((a.astype(int) * b).sum(axis=1) + np.arange(64) - 30).astype(np.int32))


@check("language/integer_matrices")
def _integer_matrices(rig: Rig) -> None:
    needs(rig.info.integer_matrix_shape, "integer matrix units")
    m, n, k = rig.info.integer_matrix_shape or (0, 0, 0)
    a, b = (rig.random(rows, k, dtype=np.int8) for rows in (m, n))
    _multiply_twice(rig, a, b, output(m, n, dtype=np.int32))
