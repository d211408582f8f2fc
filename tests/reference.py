"""LiteRT's CPU interpreter, the judge of every result."""

from litegpu.verify.reference import LiteRT


def run_litert(data, inputs, xnnpack=False):
    """The outputs of one call of a freshly loaded model."""
    return LiteRT(data, xnnpack)(inputs)


def judge(data, inputs, calls):
    """LiteRT's results for each call, by its own kernels unless only XNNPACK has the operator."""
    try:
        model = LiteRT(data)
        return [model(inputs) for _ in range(calls)]
    except RuntimeError:
        model = LiteRT(data, xnnpack=True)
        return [model(inputs) for _ in range(calls)]
