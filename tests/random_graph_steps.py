"""Builds a random graph from a seed, a few operators at a step.

Each step draws its operands from the tensors so far, and returns its result, or None if none fits.
"""

import math

import numpy as np
from random_graph_draft import CHANNELS, SIZES, Body, Draft, Misfit, step

from litegpu.testing import quantization

ACTIVATIONS = ("NONE", "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")
SMOOTH = ("ABS", "NEG", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LOGISTIC", "TANH", "HARD_SWISH", "ELU", "GELU")


def draft_graph(seed, kind=Draft):
    """The builder and its outputs."""
    b = kind(seed)
    b.new_input(b.shape(b.pick((0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5, 6))))
    others = b.take_steps(b.between(3, 8))
    read = {tensor for node in b._nodes for tensor in node.present_inputs}
    outputs = [t for t in b.pool[1:] if b.chance(0.15 if t in read else 0.9)] + others
    outputs = list(dict.fromkeys([*outputs, b.pool[-1]]))
    return b, [outputs[i] for i in b.rng.permutation(len(outputs))]


@step(4)
def unary(b):
    x, kind = b.ranked(0), b.between(0, 5)
    if kind == 0:
        return b.op(b.pick(("SQRT", "RSQRT", "LOG")), b.op("ADD", b.op("ABS", x), 0.5))
    if kind == 1:
        return b.op(b.pick(("EXP", "SIN", "COS", "SQUARE")), b.exposed(b.op("TANH", x)))
    if kind == 2:
        return b.op("LEAKY_RELU", x, alpha=0.2) if b.chance() else b.op("MUL", x, b.op("LOGISTIC", x))
    return b.op(b.pick(SMOOTH), x)


@step(6)
def binary(b):
    x = b.ranked(0)
    operands = [x, x if b.chance(0.1) else b.broadcast_partner(x)][:: b.pick((1, -1))]
    name = b.pick(("ADD", "ADD", "SUB", "MUL", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"))
    if name == "DIV":
        operands[1] = b.op("ADD", b.op("ABS", operands[1]), 0.5)
    fused = {"fused_activation_function": b.pick(ACTIVATIONS)} if name in ("ADD", "SUB", "MUL", "DIV") else {}
    return b.op(name, *operands, **fused)


@step(3)
def per_channel(b, x=None):
    x = x or b.ranked()
    name = b.pick(("ADD", "SUB", "MUL", "DIV", "PRELU"))
    shape = b.pick(((), x.shape[-1:], x.shape[-1:], (1,) * (x.rank - 1) + x.shape[-1:]))
    values = b.rng.uniform(0.5, 2, shape) * b.rng.choice([-1, 1], shape)
    if b.chance(0.15):
        values = np.full(shape, float(name in ("MUL", "DIV")))
    return b.op(name, *[x, np.asarray(values, np.float32)][:: 1 if name in ("DIV", "PRELU") else b.pick((1, -1))])


def _window(b):
    return {"padding": b.pick(("SAME", "VALID")), "stride_h": b.pick((1, 1, 2, 3)), "stride_w": b.pick((1, 1, 2))}


def _padded(b, x, axes):
    margins = np.array([[b.between(0, 2) * (axis in axes) for _ in "ab"] for axis in range(x.rank)], np.int32)
    if b.chance(0.25):
        return b.op("PADV2", x, margins, np.array([b.pick((0, 0.5, -1))], np.float32))
    return b.op("PAD", x, margins)


def _before_layer(b):
    x = b.image()
    if b.chance(0.15):
        x = b.exposed(per_channel(b, x))
    return b.exposed(_padded(b, x, (1, 2))) if b.chance(0.3) else x


def _convolution(b, x, units, size, groups=1, **attrs):
    depth = x.shape[3] // groups
    weights = b.weights(units, *size, depth, depth=depth * math.prod(size))
    return b.op("CONV_2D", x, weights, b.random(units), **attrs)


def _depthwise(b, x, size, multiplier=1, **attrs):
    units = x.shape[3] * multiplier
    weights = b.weights(1, *size, units, depth=math.prod(size))
    return b.op("DEPTHWISE_CONV_2D", x, weights, b.random(units), depth_multiplier=multiplier, **attrs)


@step(6)
def convolution(b):
    x, size = _before_layer(b), b.pick(((1, 1), (1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 2)))
    attrs = {**_window(b), "fused_activation_function": b.pick(ACTIVATIONS)}
    attrs |= {f"dilation_{axis}_factor": b.pick((1, 1, 1, 2)) for axis in "hw"}
    if b.chance(0.35):
        y = _depthwise(b, x, size, b.pick((1, 1, 1, 2, 3)), **attrs)
    else:
        groups = 2 if x.shape[3] % 2 == 0 and b.chance(0.15) else 1
        y = _convolution(b, x, groups * b.pick(CHANNELS), size, groups, **attrs)
    return per_channel(b, b.exposed(y)) if b.chance(0.3) else y


@step(4)
def residual_block(b):
    x, stride = b.image(), b.pick((1, 1, 2))
    window = {"padding": "SAME", "stride_h": stride, "stride_w": stride}
    y = b.exposed(_depthwise(b, x, (3, 3), fused_activation_function=b.pick(ACTIVATIONS), **window))
    before, after = b.pick((0, 0, 0, 1, 4)), b.pick((0, 0, 2, 4, 8))
    y = b.exposed(_convolution(b, y, x.shape[3] + before + after, (1, 1)))
    if stride > 1:
        x = b.exposed(b.op("MAX_POOL_2D", x, filter_height=b.between(2, 3), filter_width=b.between(1, 3), **window))
    if before + after:
        x = b.exposed(b.op("PAD", x, [[0, 0], [0, 0], [0, 0], [before, after]]))
    return b.op("ADD", *[x, y][:: b.pick((1, -1))], fused_activation_function=b.pick(ACTIVATIONS))


@step(1)
def transposed_convolution(b):
    x, units, window = _before_layer(b), b.pick(CHANNELS), _window(b)
    size = b.between(1, 4), b.between(1, 3)
    axes = zip(x.shape[1:3], size, (window["stride_h"], window["stride_w"]), strict=True)
    extent = [n * s if window["padding"] == "SAME" else (n - 1) * s + k for n, k, s in axes]
    weights = b.weights(units, *size, x.shape[3], depth=x.shape[3])
    y = b.op("TRANSPOSE_CONV", [x.shape[0], *extent, units], weights, x, b.random(units), **window)
    return per_channel(b, y) if b.chance(0.3) else y


@step(2)
def pool(b):
    size = {"filter_height": b.between(1, 4), "filter_width": b.between(1, 3)}
    return b.op(b.pick(("MAX_POOL_2D", "AVERAGE_POOL_2D")), _before_layer(b), **size, **_window(b))


@step(1)
def resize(b):
    x, mode = b.image(), b.pick(({}, {"align_corners": True}, {"half_pixel_centers": True}))
    if b.chance(0.3):
        return b.op(b.pick(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")), x, block_size=2)
    size = [b.pick((n, 2 * n, b.between(1, 9))) for n in x.shape[1:3]]
    return b.op(b.pick(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")), x, size, **mode)


@step(2)
def dense(b):
    x, units = b.ranked(), b.pick(CHANNELS)
    weights, bias = b.weights(units, x.shape[-1], depth=x.shape[-1]), b.random(units) if b.chance(0.7) else None
    attrs = {"keep_num_dims": b.chance(), "fused_activation_function": b.pick(ACTIVATIONS)}
    return b.op("FULLY_CONNECTED", x, weights, bias, **attrs)


@step(2)
def product(b):
    x, adjoint = b.ranked(2, 5), b.chance()
    if b.chance(0.3):
        return b.op("MUL", b.op("BATCH_MATMUL", x, x, adj_x=adjoint, adj_y=not adjoint), 0.25)
    matrix, other = [x.shape[-1 - adjoint], b.pick(SIZES)], b.chance()
    batch = [b.pick((1, size, size)) for size in x.shape[b.between(0, x.rank - 2) : -2]]
    y = b.partner(batch + matrix[:: -1 if other else 1])
    return b.op("MUL", b.op("BATCH_MATMUL", x, y, adj_x=adjoint, adj_y=other), 0.25)


@step(3)
def reduction(b):
    x = b.ranked()
    axes = [b.axis(x.rank) for _ in range(b.between(1, 3))]
    y = b.op(b.pick(("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")), x, axes, keep_dims=b.chance())
    return b.op(b.pick(("SUB", "MUL")), x, b.exposed(y)) if y.rank == x.rank and b.chance() else y


@step(2)
def normalisation(b):
    x, kind = b.ranked(), b.between(0, 3)
    if kind == 0:
        return b.op("SOFTMAX", x, beta=b.pick((1.0, 0.5)))
    if kind == 1:
        return b.op("LOG_SOFTMAX", x) if b.chance() else b.op("CUMSUM", x, b.axis(x.rank), reverse=b.chance())
    axes = [b.pick((-1, -1, b.axis(x.rank)))]
    mean = b.exposed(b.op("MEAN", x, axes, keep_dims=True))
    centred = b.exposed(b.op("SUB", x, mean))
    squares = b.op("SQUARED_DIFFERENCE", x, mean) if b.chance() else b.op("MUL", centred, centred)
    return b.op("MUL", centred, b.op("RSQRT", b.op("ADD", b.op("MEAN", squares, axes, keep_dims=True), 0.1)))


@step(1)
def squeeze_excite(b):
    x = b.image()
    y = _convolution(b, b.op("MEAN", x, [1, 2], keep_dims=True), b.pick(CHANNELS), (1, 1))
    y = _convolution(b, b.exposed(b.op("RELU", y)), x.shape[3], (1, 1))
    return b.op("MUL", x, b.exposed(b.op("LOGISTIC", y)))


@step(5)
def transpose(b):
    x = b.ranked(2)
    order = b.rng.permutation(x.rank).astype(np.int32)
    y = b.op("TRANSPOSE", x, order)
    if b.chance(0.3):
        y = b.op(b.pick(("ADD", "MUL")), b.exposed(y), b.broadcast_partner(y))
        return b.op("TRANSPOSE", b.exposed(y), np.argsort(order).astype(np.int32))
    return y


@step(3)
def reshape(b):
    x, kind = b.ranked(0), b.between(0, 3)
    if kind == 0:
        return b.op("EXPAND_DIMS", x, b.axis(x.rank + 1))
    return b.op("SQUEEZE", x) if kind == 1 else b.reshaped(x, b.between(0, 6))


@step(4)
def part(b):
    x, kind = b.ranked(1, 5), b.between(0, 4)
    starts = [b.between(0, size - 1) if b.chance(0.4) else 0 for size in x.shape]
    ends = [b.between(start + 1, size) if b.chance(0.3) else size for start, size in zip(starts, x.shape, strict=True)]
    if kind == 0:
        return b.op("SLICE", x, starts, np.subtract(ends, starts).astype(np.int32))
    if kind == 1:
        return b.op("REVERSE_V2", x, [b.axis(x.rank)])
    if kind == 2:
        axis = b.axis(x.rank)
        if not 1 < x.shape[axis] <= 4:
            raise Misfit
        b.pool += b.op("UNPACK", x, axis=axis, num=x.shape[axis])
        return b.pool.pop()
    strides = [b.pick((1, 1, 1, 2, -1, -2)) for _ in x.shape]
    backwards = sum(1 << axis for axis, stride in enumerate(strides) if stride < 0)
    shrunk = (1 << b.between(0, x.rank - 1)) & ~backwards if b.chance(0.2) else 0
    return b.op(
        "STRIDED_SLICE", x, starts, ends, strides, begin_mask=backwards, end_mask=backwards, shrink_axis_mask=shrunk
    )


@step(5)
def join(b):
    x = b.ranked()
    axis = b.axis(x.rank)
    if b.chance(0.2):
        parts = [x, *(b.partner(x.shape) for _ in range(b.between(0, 2)))]
        return b.op("PACK", *parts, axis=b.axis(x.rank + 1), values_count=len(parts))
    parts = [x]
    if x.shape[axis] > 2 and b.chance(0.4):
        cut = b.between(1, x.shape[axis] - 2)
        parts = b.op("SPLIT_V", x, [cut, 1, -1], axis, num_splits=3)[b.between(0, 1) :][:: b.pick((1, 1, -1))]
        parts.append(b.op(b.pick(SMOOTH), b.exposed(parts[-1])))
    for _ in range(b.between(0, 2)):
        shape = list(x.shape)
        shape[axis] = b.pick((shape[axis], shape[axis], b.pick(SIZES)))
        parts.insert(b.pick((0, len(parts))), b.partner(shape))
    return b.op("CONCATENATION", *parts, axis=axis)


@step(2)
def widen(b):
    x, kind = b.ranked(1, 5), b.between(0, 4)
    if kind == 0:
        margins = [[b.between(0, min(size - 1, 2)) for _ in "ab"] for size in x.shape]
        return b.op("MIRROR_PAD", x, margins, mode=b.pick(("REFLECT", "SYMMETRIC")))
    if kind == 1:
        return b.op("TILE", x, [b.pick((1, 1, 2)) for _ in x.shape])
    if kind == 2:
        return b.op("BROADCAST_TO", x, [2] * b.between(0, 1) + [b.between(1, 4) if n == 1 else n for n in x.shape])
    return _padded(b, x, [b.axis(x.rank) % x.rank for _ in "ab"])


@step(1)
def gather(b):
    x = b.ranked()
    axis = b.axis(x.rank)
    indices = b.rng.integers(0, x.shape[axis], b.shape(b.between(0, 2)), np.int32)
    return b.op("GATHER", x, b.input(indices) if b.chance() else indices, axis=axis)


def _scattered(b, x):
    """Some rows of `x` are added to or replaced, as converters write that."""
    limits = x.shape[: b.between(1, x.rank)]
    rows = b.rng.integers(0, limits, (b.between(1, 3), len(limits))).astype(np.int32)
    at, new = b.input(rows) if b.chance(0.8) else b.constant(rows), b.partner((len(rows), *x.shape[len(limits) :]))
    if b.chance():
        hits = b.op("SCATTER_ND", at, np.ones(new.shape, np.float32), x.shape)
        x = b.op("MUL", b.op("SUB", np.ones(x.shape, np.float32), hits), x)
    return b.op("ADD", x, b.exposed(b.op("SCATTER_ND", at, new, x.shape)))


@step(3)
def update(b):
    """Often of an input, which is then written over if nothing else needs it."""
    x = b.ranked(1, 5)
    x = b.new_input(x.shape) if b.chance(0.4) else x
    if b.chance(0.3):
        return _scattered(b, x)
    sizes = [size if b.chance() else b.between(1, size) for size in x.shape]
    start = np.array([b.between(-1, size) for size in x.shape], np.int32)
    return b.op("DYNAMIC_UPDATE_SLICE", x, b.partner(sizes), b.input(start) if b.chance() else start)


@step(2)
def integers(b):
    """Decisions are made on integers, which every implementation computes exactly."""
    x = b.ranked(0, 4)
    i, j = (b.input(b.rng.integers(-9, 10, x.shape[b.between(0, x.rank) :], np.int32)) for _ in "ij")
    k = b.op(b.pick(("ADD", "SUB", "MUL", "MAXIMUM")), i, j)
    if b.chance():
        k = b.op(b.pick(("FLOOR_DIV", "FLOOR_MOD")), k, b.pick((3, -4)))
    if b.chance(0.3):
        return b.op("SUM", k, [b.axis(k.rank)]) if k.rank and b.chance() else k
    if b.chance(0.3):
        return b.op("ADD", x, b.op("MUL", b.op("CAST", k, dtype=np.float32), 0.1))
    flag = b.op(b.pick(("LESS", "EQUAL", "GREATER_EQUAL")), k, i, dtype=bool)
    if b.chance():
        flag = b.op(b.pick(("LOGICAL_AND", "LOGICAL_OR")), flag, b.input(np.asarray(b.rng.random(x.shape) < 0.5)))
    return flag if b.chance(0.3) else b.op("SELECT_V2", flag, x, b.broadcast_partner(x))


@step(2)
def quantised(b):
    """Scales are powers of two and factors are whole, so that no value comes near a tie."""
    x, dtype = b.ranked(1, 4), b.pick((np.int8, np.uint8))
    limits = np.iinfo(dtype)

    def grid(scale):
        return quantization(scale, limits.min + b.between(100, 150))

    def stored(quant):
        return b.input(b.rng.integers(limits.min, limits.max, x.shape, dtype, endpoint=True), quant)

    q = stored(grid(2.0**-6))
    if b.chance(0.6):
        fused = b.pick(ACTIVATIONS)
        q = b.op(b.pick(("ADD", "SUB")), q, stored(grid(2.0**-5)), quant=grid(2.0**-6), fused_activation_function=fused)
    if q.rank == 4 and b.chance():
        q = b.op("MAX_POOL_2D", q, filter_height=2, filter_width=2, padding="SAME")
    if b.chance(0.3):
        return b.op("CONCATENATION", q, b.op("REVERSE_V2", q, [0]), axis=b.axis(q.rank))
    return b.op("ADD", x, b.op("DEQUANTIZE", q, dtype=np.float32))


@step(1)
def control_flow(b):
    if isinstance(b, Body):
        raise Misfit
    values = [b.ranked(), b.ranked()]
    loops = b.chance()
    arguments = [b.input(np.array([b.between(0, 3)], np.int32))] * loops + values

    def body():
        inner = Body(b.between(0, 2**30), arguments)
        inner.take_steps(b.between(1, 2))
        counter = [inner.op("SUB", inner.arguments[0], 1)] if loops else []
        first, second = map(inner.result_like, inner.arguments[-2:])
        # LiteRT leaves one result unwritten if a subgraph returns a tensor twice.
        return inner.graph(*counter, first, inner.op("MUL", second, 1.0) if second is first else second)

    types = {"shape": [tensor.shape for tensor in arguments], "dtype": [tensor.dtype for tensor in arguments]}
    if loops:
        condition = Body(0, arguments)
        graphs = [condition.graph(condition.op("GREATER", condition.arguments[0], 0, dtype=bool)), body()]
        results = b.op("WHILE", *arguments, subgraphs=graphs, **types)
    else:
        results = b.op("IF", b.input(np.array([b.chance()])), *values, subgraphs=[body(), body()], **types)
    b.pool.append(results[-2])
    return results[-1]
