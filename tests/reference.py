"""LiteRT's CPU interpreter, the judge of every result."""

from litegpu.tflite import read_model
from litegpu.verify.reference import LiteRT
from litegpu.verify.twin import rounds_activations


def _is_quantized(data):
    return any(map(rounds_activations, read_model(data).subgraphs[0].walk()))


def run_litert(data, inputs, xnnpack=False):
    """The outputs of one call of a freshly loaded model. The reference kernels run a quantised one."""
    return LiteRT(data, xnnpack, reference=not xnnpack and _is_quantized(data))(inputs)


def judge(data, inputs, calls):
    """LiteRT's results for each call, by its own kernels unless only XNNPACK has the operator."""
    try:
        model = LiteRT(data, reference=_is_quantized(data))
        return [model(inputs) for _ in range(calls)]
    except RuntimeError:
        model = LiteRT(data, xnnpack=True)
        return [model(inputs) for _ in range(calls)]
