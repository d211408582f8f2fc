"""How a random integer graph grows by each quantised operator."""

import math

import numpy as np

from litegpu.testing import GraphBuilder, quantization

ALL, BYTES, SIGNED = ("int8", "uint8", "int16"), ("int8", "uint8"), ("int8", "int16")
STEPS = {}


def step(*names, types=ALL):
    """The function takes a draft, an operator's name and an image, and returns another image."""

    def register(function):
        STEPS.update(dict.fromkeys(names, (function, types)))
        return function

    return register


def scale_of(x):
    return float(x.quant.scale.mean())


def span_of(x):
    return scale_of(x) * 256**x.dtype.itemsize


class Draft(GraphBuilder):
    def __init__(self, seed):
        super().__init__(seed)
        # Results that no later step can take, and all that one can.
        self.ends, self.images = [], []
        # Round scales make many ties.
        self.is_round = self.chance(0.25)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def near(self, value):
        value = min(max(value, 1e-9), 1e3) * self.rng.uniform(0.6, 1.6)
        return 2.0 ** round(math.log2(value)) * self.pick(1, 1, 1.5) if self.is_round else value

    def steps(self, dtype, span):
        whole = np.iinfo(dtype)
        zero = self.pick(whole.min, whole.min + 128, *self.rng.integers(whole.min, whole.max, 4, endpoint=True))
        span = min(max(span, 0.25), 100)
        return quantization(self.near(span / (whole.max - whole.min)), zero if whole.bits == 8 else 0)

    def values(self, dtype, shape, low=None):
        whole = np.iinfo(dtype)
        return self.rng.integers(whole.min if low is None else low, whole.max, shape, dtype, endpoint=True)

    def operand(self, dtype, shape, quant, low=None, constant=0.5):
        return (self.constant if self.chance(constant) else self.input)(self.values(dtype, shape, low), quant)

    def activation(self):
        return {"fused_activation_function": self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")}

    def then(self, op, x, *others, span=None, **options):
        return self.op(op, x, *others, quant=self.steps(x.dtype, span or span_of(x)), **options)

    def reshape(self, x, *shape):
        return self.op("RESHAPE", x, list(shape))

    def weights(self, x, shape, axis, depth, by_channel=True):
        """With the bias, the output's steps and the options that go with them."""
        units, size = shape[axis], 2 / math.sqrt(depth) / 127
        if x.dtype == np.uint8:
            weights = self.operand(x.dtype, shape, quantization(self.near(size), self.pick(0, 128, 97, 151)), None, 0.9)
        else:
            scales = [self.near(size) for _ in range(units if by_channel and self.chance(0.7) else 1)]
            weights = self.operand(np.int8, shape, quantization(scales, 0, axis), -127, 0.9)
        product = x.quant.scale * weights.quant.scale
        bias = self.random(units) * span_of(x) / 8 / product
        bias = self.constant(bias.astype(np.int64 if x.dtype == np.int16 else np.int32), quantization(product))
        return weights, bias, {"quant": self.steps(x.dtype, span_of(x) * 2)}

    def window(self, x):
        size = [self.pick(*(n for n in (1, 1, 2, 3, 3, 5) if n <= extent)) for extent in x.shape[1:3]]
        strides = {"stride_h": self.pick(1, 1, 2), "stride_w": self.pick(1, 1, 2, 3)}
        return size, {"padding": self.pick("SAME", "VALID"), **strides, **self.activation()}

    def channels(self):
        return self.pick(1, 3, 4, 6, 8, 12, 16, 20, 32, 48)


def _dilation(d, options):
    return (
        {"dilation_h_factor": d.pick(1, 1, 2), "dilation_w_factor": d.pick(1, 3)}
        if options["padding"] == "SAME"
        else {}
    )


@step("CONV_2D")
def _conv(d, op, x):
    (size, options), groups = d.window(x), d.pick(1, 1, 2) if x.shape[3] % 2 == 0 else 1
    if d.chance(0.4):
        size, options = [1, 1], d.activation() | {"padding": "VALID"}
    shape = (d.channels() * groups, *size, x.shape[3] // groups)
    weights, bias, more = d.weights(x, shape, 0, math.prod(shape[1:]))
    return d.op(op, x, weights, bias, **options, **more, **_dilation(d, options))


@step("DEPTHWISE_CONV_2D")
def _depthwise(d, op, x):
    (size, options), copies = d.window(x), d.pick(1, 1, 2)
    weights, bias, more = d.weights(x, (1, *size, x.shape[3] * copies), 3, math.prod(size))
    return d.op(op, x, weights, bias, depth_multiplier=copies, **options, **more, **_dilation(d, options))


@step("TRANSPOSE_CONV")
def _transposed(d, op, x):
    size, stride, units = d.pick(1, 2, 3, 4), d.pick(1, 2), d.channels()
    padding = d.pick("SAME", "VALID") if size >= stride else "SAME"
    shape = [x.shape[0], *(n * stride + (size - stride) * (padding == "VALID") for n in x.shape[1:3]), units]
    weights, bias, more = d.weights(x, (units, size, size, x.shape[3]), 0, size * x.shape[3])
    return d.op(
        op, shape, weights, x, bias, padding=padding, stride_h=stride, stride_w=stride, **d.activation(), **more
    )


@step("FULLY_CONNECTED")
def _dense(d, op, x):
    depth, units = math.prod(x.shape[d.pick(1, 2, 3, 3) :]), d.channels()
    weights, bias, more = d.weights(x, (units, depth), 0, depth)
    y = d.op(op, x, weights, d.pick(bias, bias, None), **d.activation(), **more)
    return d.reshape(y, 1, 1, *y.shape)


@step("BATCH_MATMUL", types=SIGNED)
def _matmul(d, op, x):
    adj_x, adj_y = d.pick(False, True), d.pick(False, True)
    depth = x.shape[2 if adj_x else 3]
    shape = (*d.pick((), x.shape[1:2], x.shape[:2]), *(depth, d.channels())[:: -1 if adj_y else 1])
    dtype = d.pick(x.dtype, np.dtype(np.int8))
    quant = d.steps(dtype, 4 / math.sqrt(depth))
    quant = quantization(quant.scale) if x.dtype == np.int16 else quant
    return d.then(op, x, d.operand(dtype, shape, quant), adj_x=adj_x, adj_y=adj_y, span=span_of(x) * 2)


def _partner(d, x):
    earlier = [each for each in d.images if (each.shape, each.dtype) == (x.shape, x.dtype)]
    shape = d.pick(x.shape, x.shape[3:], (1,), (*x.shape[:3], 1))
    return d.pick(*earlier) if d.chance(0.4) and earlier else d.operand(x.dtype, shape, d.steps(x.dtype, span_of(x)))


@step("ADD", "SUB", "MUL")
@step("SQUARED_DIFFERENCE", types=("int8",))
def _binary(d, op, x):
    pair, options = [x, _partner(d, x)][:: d.pick(1, -1)], {} if op.startswith("SQ") else d.activation()
    spans = [span_of(each) for each in pair]
    if op in ("ADD", "SUB"):
        # LiteRT takes powers of two only if one input has the output's scale, and does not broadcast them.
        options["pot_scale_int16"] = not d.is_round
    span = {"MUL": spans[0] * spans[1] / 2, "SQUARED_DIFFERENCE": sum(spans) ** 2 / 2}.get(op, sum(spans))
    return d.then(op, *pair, span=span, **options)


@step("powers_of_two", types=("int16",))
def _powers(d, _, x):
    exponent = round(math.log2(scale_of(x)))
    x = d.op("QUANTIZE", x, quant=quantization(2.0**exponent))
    pair = [x, d.operand(x.dtype, x.shape, quantization(2.0 ** (exponent - d.pick(0, 1, 4))))][:: d.pick(1, -1)]
    return d.op(d.pick("ADD", "SUB"), *pair, quant=x.quant, pot_scale_int16=True, **d.activation())


@step("DIV")
def _div(d, op, x):
    """LiteRT refuses a zero, and shifts by more than 31 bits for a quotient far below one step."""
    whole = np.iinfo(x.dtype)
    zero = whole.min + 128 if whole.bits == 8 else 0
    values = d.rng.integers(1, 100, x.shape[d.pick(0, 3) :]) * d.pick(1, -1) + zero
    divisor = d.constant(values.astype(x.dtype), quantization(d.near(0.02), zero))
    quant = quantization(scale_of(x) / scale_of(divisor) / d.rng.uniform(130, 250), zero)
    return d.op(op, x, divisor, quant=quant, **d.activation())


@step("PRELU")
def _prelu(d, op, x):
    dtype = np.int8 if x.dtype == np.int16 else x.dtype
    return d.then(op, x, d.operand(dtype, x.shape[3:], d.steps(dtype, 1)), shape=x.shape)


@step("NEG", types=SIGNED)
def _negate(d, op, x):
    return d.op(op, x)


@step("MAXIMUM", "MINIMUM")
def _extreme(d, op, x):
    return d.op(op, x, d.operand(x.dtype, x.shape[d.pick(0, 3) :], x.quant))


@step("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def _compare(d, op, x):
    flags = d.op(op, x, _partner(d, x), dtype=bool)
    return d.op("SELECT_V2", flags, x, d.operand(x.dtype, x.shape, x.quant))


@step("RELU", "RELU6", "GELU", "LEAKY_RELU")
@step("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", types=BYTES)
@step("ABS", "LOG", types=SIGNED)
@step("ELU", types=("int8",))
def _curve(d, op, x):
    options = {"GELU": {"approximate": d.chance(0.5)}, "LEAKY_RELU": {"alpha": d.pick(0.01, 0.2, 0.5, 1.7, -0.3)}}
    return d.then(op, x, span=12 if op == "LOG" else None, **options.get(op, {}))


@step("EXP", types=SIGNED)
def _exp(d, op, x):
    return d.then(op, d.then("QUANTIZE", x, span=4), span=10)


@step("SQRT", "RSQRT", types=SIGNED)
def _root(d, op, x):
    return d.then(op, d.then("ABS", x), span=6)


def _fractions(dtype, signed=False):
    if dtype == np.int16:
        return quantization(2**-15)
    return quantization(2**-7, np.iinfo(dtype).min + 128) if signed else quantization(2**-8, np.iinfo(dtype).min)


@step("LOGISTIC", "TANH")
@step("L2_NORMALIZATION", types=BYTES)
def _bounded(d, op, x):
    return d.op(op, x, quant=_fractions(x.dtype, signed=op != "LOGISTIC"))


@step("SOFTMAX")
def _softmax(d, op, x):
    if x.shape[3] > 500:
        # LiteRT aborts once a row's exponentials add up to 512.
        return x
    dtype = d.pick(x.dtype, x.dtype, np.dtype(np.int16))
    quant = _fractions(dtype) if dtype == x.dtype else quantization(2**-16, -32768)
    y = d.op(op, x, dtype=dtype, quant=quant, shape=x.shape, beta=d.pick(1.0, 1.0, 0.4, 3.0))
    d.ends.append(y)
    return y if dtype == x.dtype else x


@step("LOG_SOFTMAX", types=BYTES)
def _log_softmax(d, op, x):
    return d.op(op, x, quant=quantization(1 / 16, np.iinfo(x.dtype).max))


@step("QUANTIZE")
def _requantize(d, op, x):
    dtype = d.pick(*(SIGNED if x.dtype == np.int16 else ALL))
    return d.op(op, x, dtype=dtype, quant=d.steps(dtype, span_of(x)))


@step("DEQUANTIZE")
def _through_floats(d, op, x):
    d.ends.append(real := d.op(op, x, dtype=np.float32))
    dtype = d.pick(*ALL)
    return d.op("QUANTIZE", real, dtype=dtype, quant=d.steps(dtype, span_of(x)))


@step("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(d, op, x):
    (height, width), options = d.window(x)
    return d.op(op, x, filter_height=height, filter_width=width, **options)


@step("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(d, op, x):
    options = d.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return d.op(op, x, [d.pick(1, 3, 7, 8, 2 * n) for n in x.shape[1:3]], **options)


@step("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def _reduce(d, op, x):
    axes = d.pick([1, 2], [3], [1], [0, 2], [-1, 1])
    count = math.prod(x.shape[axis] for axis in axes)
    if op.startswith("REDUCE"):
        return d.op(op, x, axes, keep_dims=True)
    return d.then(op, x, axes, keep_dims=True, span=span_of(x) * (count if op == "SUM" else 1))


@step("REDUCE_PROD", types=SIGNED)
def _product(d, op, x):
    x = d.then("QUANTIZE", x, span=2.5)
    return d.then(op, x, [d.pick(1, 2)], keep_dims=True, span=2)


@step("ARG_MAX", "ARG_MIN", types=BYTES)
def _position(d, op, x):
    d.ends.append(d.op(op, x, d.pick(1, 3), dtype=np.int32, output_type=np.int32))
    return x


@step("PAD", "PADV2", "MIRROR_PAD")
def _pad(d, op, x):
    margins = [[0, 0], *([d.pick(0, 1), d.pick(0, 1)] for _ in range(2)), [0, d.pick(0, 0, 1)]]
    value = [d.constant(d.values(x.dtype, (1,)), x.quant)] if op == "PADV2" else []
    y = d.op(op, x, margins, *value, **({"mode": "SYMMETRIC"} if op == "MIRROR_PAD" else {}))
    reader = d.pick("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", None)
    return STEPS[reader][0](d, reader, y) if reader else y


@step("SPACE_TO_BATCH_ND")
def _to_batch(d, op, x):
    return d.op(op, x, [2, 1], [[1, 1 - x.shape[1] % 2], [0, 1]])


@step("CONCATENATION")
def _join(d, op, x):
    axis = d.pick(1, 3, 3)
    quant = d.steps(x.dtype, span_of(x)) if x.dtype == np.uint8 and d.chance(0.6) else x.quant
    other = d.operand(x.dtype, (*x.shape[:axis], d.pick(1, 4), *x.shape[axis + 1 :]), quant)
    return d.op(op, *[x, other][:: d.pick(1, -1)], axis=axis, quant=x.quant)


@step("TRANSPOSE")
def _transpose(d, op, x):
    return d.op(op, x, d.pick([0, 3, 1, 2], [0, 2, 3, 1], [0, 2, 1, 3]))


@step("STRIDED_SLICE")
def _slice(d, op, x):
    return d.op(op, x, [0, 0, 0, x.shape[3] // d.pick(2, 100)], list(x.shape), [1, d.pick(1, 2), 1, 1])


@step("GATHER")
def _gather(d, op, x):
    axis = d.pick(1, 3)
    return d.op(op, x, d.rng.integers(x.shape[axis], size=d.pick(2, 4, 8)).tolist(), axis=axis)


@step("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", types=("int8",))
def _lstm(d, op, x):
    depth, cells = x.shape[3], d.pick(3, 4, 8, 13)
    options = {"time_major": d.chance(0.5)} if op != "LSTM" else {}
    if x.size > 24 * depth:
        x = d.op("STRIDED_SLICE", x, [0] * 4, [*(min(n, 3) for n in x.shape[:3]), depth], [1] * 4)
    x = d.reshape(x, *((x.size // depth,) if op == "LSTM" else (x.shape[0] * x.shape[1], x.shape[2])), depth)
    batch = x.shape[1] if options.get("time_major") else x.shape[0]
    coupled, peeps, norms, projects = (d.chance(0.35) for _ in range(4))
    # LiteRT takes a peephole to be as long as the output.
    size = d.pick(2, 4, 7) if projects and not peeps else cells
    hidden = quantization(d.near(1 / 128), d.pick(0, -3, 9))
    state = quantization(d.near(1 / 64), d.pick(0, 5)) if projects else hidden

    def per_gate(make, there=True):
        return [make() if there and not (coupled and gate == 0) else None for gate in range(4)]

    def matrix(shape, unit, dtype=np.int8):
        return d.constant(d.values(dtype, shape, -np.iinfo(dtype).max), quantization(d.near(unit)))

    def bias(count):
        return d.constant(d.rng.integers(-3000, 3000, count, np.int32), quantization(1e-4))

    peepholes = per_gate(lambda: matrix(cells, 2e-5, np.int16), peeps)
    inputs = [
        *per_gate(lambda: matrix((cells, depth), 0.1 / span_of(x) / math.sqrt(depth))),
        *per_gate(lambda: matrix((cells, size), 0.005)),
        *(peepholes[gate] for gate in (0, 1, 3)),
        *per_gate(lambda: bias(cells)),
        *((matrix((size, cells), 0.007), d.pick(None, bias(size))) if projects else (None, None)),
        d.variable((batch, size), np.int8, state),
        d.variable((batch, cells), np.int16, quantization(2.0 ** d.pick(-15, -14, -12, -11, -10, -9))),
        *per_gate(lambda: matrix(cells, 5e-5, np.int16), norms),
    ]
    between = [d.variable((0,), np.int16, quantization(d.near(2**-12))).like(is_variable=False) for _ in range(4)]
    options["intermediates"] = [*between, d.variable((0,), np.int8, hidden).like(is_variable=False)]
    options |= {"cell_clip": d.pick(0.0, 0.7, 10.0), "proj_clip": d.pick(0.0, 0.8), "fused_activation_function": "TANH"}
    y = d.op(op, x, *inputs, quant=state, shape=(*x.shape[:-1], size), **options)
    return d.reshape(y, *(1, 1, *y.shape)[-4:])


@step("basic_lstm", types=("uint8",))
def _basic_lstm(d, _, x):
    fraction, memory, cells = quantization(2**-7, 128), quantization(2**-11), d.pick(1, 4, 6)
    x = d.op("QUANTIZE", d.reshape(x, x.size // x.shape[3], x.shape[3]), quant=fraction)
    rows, depth = x.shape[0], x.shape[1] + cells
    h, c = d.input(d.values(np.uint8, (rows, cells)), fraction), d.input(d.values(np.int16, (rows, cells)), memory)
    weights = d.constant(d.values(np.uint8, (4 * cells, depth)), quantization(d.near(0.02 / depth**0.5), 121))
    bias = d.constant(d.rng.integers(-9000, 9000, 4 * cells, np.int32), quantization(weights.quant.scale / 128))
    outputs = {
        "dtype": [np.uint8, np.int16] * 2,
        "quant": [fraction, memory, fraction, quantization(2**-12)],
        "shape": [h.shape, c.shape, (rows, depth), (rows, 4 * cells)],
    }
    h, c, *_ = d.op("LSTM", x, h, weights, bias, c, kernel_type="BASIC", fused_activation_function="TANH", **outputs)
    d.ends.append(c)
    return d.reshape(h, 1, 1, *h.shape)


@step("SVDF", types=("int8",))
def _svdf(d, op, x):
    depth, units, rank, memory = x.shape[3], d.pick(1, 4, 5), d.pick(1, 2), d.pick(1, 3, 8)
    x = d.reshape(x, x.size // depth, depth)
    features = d.constant(d.values(np.int8, (units * rank, depth)), quantization(d.near(0.01 / math.sqrt(depth))))
    over_time = d.constant(d.values(np.int16, (units * rank, memory)) // 16, quantization(d.near(2e-4)))
    bias = d.constant(d.rng.integers(-(10**6), 10**6, units, np.int32), quantization(1e-7))
    state = d.variable((x.shape[0], units * rank * memory), np.int16, d.steps(np.int16, span_of(x) * 2))
    options = {"rank": rank, "fused_activation_function": "RELU", "shape": (x.shape[0], units)}
    y = d.then(op, x, features, over_time, d.pick(bias, None), state, **options)
    return d.reshape(y, 1, 1, *y.shape)
