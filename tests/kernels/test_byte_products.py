"""Every kind of variant of the product on bytes, with and without the device's integer instructions."""

from dataclasses import replace

import numpy as np
import pytest
from random_integer_graphs import check
from random_integer_steps import Draft
from support.variants import SEEDS, use_variants

import litegpu
from litegpu.codegen.glsl import GlslDialect
from litegpu.compiler import compile as compiling
from litegpu.compiler import fusion
from litegpu.kernels import convolution
from litegpu.kernels.product.chains import timed_chains
from litegpu.kernels.toolkit.context import Lowering

# No software driver has them. Here each invocation holds a whole 4 x 4 x 16 fragment.
EMULATION = """
int dot_bytes(int a, int b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += bitfieldExtract(a, i, 8) * bitfieldExtract(b, i, 8);
  return sum;
}
struct Fragment { uvec4 row[4]; };
Fragment multiplied(Fragment c, Fragment a, Fragment b) {
  for (int i = 0; i < 64; i++) {
    int m = i / 16, n = i / 4 % 4, k = i % 4;
    c.row[m][n] += uint(dot_bytes(int(a.row[m][k]), int(b.row[n][k]), 0));
  }
  return c;
}
#define INT_MATRIX_A Fragment
#define INT_MATRIX_B Fragment
#define INT_MATRIX_C Fragment
#define matrix_load_a(a, tile, offset, stride) for (int r = 0; r < 4; r++) a.row[r] = tile[offset + r * stride]
#define matrix_load_b matrix_load_a
#define matrix_store(c, tile, offset, stride) for (int r = 0; r < 4; r++) tile[offset + r * stride] = c.row[r]
#define matrix_zero(c) for (int r = 0; r < 4; r++) c.row[r] = uvec4(0u)
#define matrix_mad(c, a, b) c = multiplied(c, a, b)
"""


def layer(d, op, x, shape, **options):
    axis = 3 if op.startswith("DEPTHWISE") else 0
    while not (parts := d.weights(x, shape, axis, np.prod(shape) / shape[axis]))[0].is_constant:
        pass
    inputs = [options.pop("size"), parts[0], x] if "size" in options else [x, parts[0]]
    return d.op(op, *inputs, parts[1], padding="SAME", **parts[2], **options)


def image(d, dtype, *shape):
    return d.input(d.values(dtype, shape), d.steps(dtype, 6))


def conv(d):
    return d.then("ADD", layer(d, "CONV_2D", image(d, "int8", 2, 9, 7, 32), (40, 3, 3, 32)), image(d, "int8", 9, 7, 40))


def odd_conv(d):
    return layer(d, "CONV_2D", image(d, "int8", 1, 15, 13, 6), (34, 7, 7, 3), stride_h=2, stride_w=2)


def short_conv(d):
    return layer(d, "CONV_2D", image(d, "int16", 1, 6, 7, 20), (36, 3, 3, 20))


def separable(d, dtype="uint8"):
    y = layer(d, "DEPTHWISE_CONV_2D", image(d, dtype, 1, 7, 9, 136), (1, 3, 3, 136))
    return layer(d, "CONV_2D", y, (36, 1, 1, 136))


def transposed(d):
    x = image(d, "uint8", 1, 6, 5, 48)
    return layer(d, "TRANSPOSE_CONV", x, (36, 3, 3, 48), size=[1, 12, 10, 36], stride_h=2, stride_w=2)


def odd_matmul(d):
    return d.then("BATCH_MATMUL", image(d, "int8", 2, 131, 35), image(d, "int8", 2, 131, 39), adj_x=True, span=100)


def check_problem(problem, seed, backend):
    d = Draft(seed)
    check(d.build(problem(d)), [d.samples], backend, cache_dir=False)


@pytest.fixture
def integer_units(backend, monkeypatch):
    """A backend that has integer dot products and matrix units, if only through the text above."""
    if next(device for device in litegpu.devices() if device.backend == backend).info.integer_matrix_shape:
        return backend
    if backend != "gl":
        pytest.skip("the units are emulated for OpenGL alone")
    fields, program = {"integer_dot": True, "integer_matrix_shape": (4, 4, 16), "subgroup_size": 8}, GlslDialect.program
    monkeypatch.setattr(compiling, "Lowering", lambda info, *rest: Lowering(replace(info, **fields), *rest))
    monkeypatch.setattr(GlslDialect, "program", lambda *args: program(*args).replace(") in;", ") in;" + EMULATION, 1))
    return backend


@pytest.mark.in_turn
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("problem", "kind"),
    [(separable, "staged"), (conv, "direct"), (odd_conv, "tiled"), (short_conv, "split")]
    + [(problem, kind) for problem in (transposed, odd_matmul) for kind in ("tiled", "split")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_variant(monkeypatch, backend, problem, kind, seed):
    use_variants(monkeypatch, kind, seed)
    check_problem(problem, seed, backend)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("problem", [conv, odd_conv, short_conv])
def test_matrix_units(monkeypatch, integer_units, problem, seed):
    use_variants(monkeypatch, "matrix", seed)
    check_problem(problem, seed, integer_units)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_dot_products(integer_units, dtype):
    check_problem(lambda d: separable(d, dtype), 0, integer_units)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_inverted_residual_is_one_kernel(monkeypatch, backend, dtype):
    def chains(first, second, info):
        return [chain for _, chain in timed_chains(first, second, replace(info, kind="discrete"), 1)]

    monkeypatch.setattr(fusion, "ranked_pairs", chains)
    d = Draft(0)
    data = d.build(layer(d, "CONV_2D", d.then("ADD", separable(d, dtype), image(d, dtype, 7, 9, 36)), (72, 1, 1, 36)))
    check(data, [d.samples], backend, cache_dir=False)
    with litegpu.load(data, backend=backend, cache_dir=False) as model:
        assert model.report.dispatches <= 2


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_first_layer_with_widened_channels(monkeypatch, backend, dtype):
    monkeypatch.setattr(convolution, "_WORTH_WIDENING", 0)
    check_problem(lambda d: layer(d, "CONV_2D", image(d, dtype, 2, 13, 14, 3), (10, 7, 7, 3), stride_w=2), 1, backend)
