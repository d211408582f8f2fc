"""LiteRT's CPU interpreter, the judge of every result."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class LiteRT:
    """A model that keeps its state between calls and follows the shapes of its inputs.

    Without XNNPACK it runs LiteRT's own kernels. MediaPipe's custom operators need XNNPACK.
    """

    def __init__(self, data, xnnpack=False):
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = Interpreter(model_content=bytes(data), experimental_op_resolver_type=resolver, num_threads=1)
        self._allocated = False

    def __call__(self, inputs):
        interpreter = self.interpreter
        pairs = list(zip(interpreter.get_input_details(), map(np.asarray, inputs), strict=True))
        for detail, array in pairs:
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
                self._allocated = False
        if not self._allocated:
            interpreter.allocate_tensors()
            self._allocated = True
        for detail, array in pairs:
            # LiteRT refuses to set an empty tensor.
            if array.size:
                interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [self._output(detail) for detail in interpreter.get_output_details()]

    def _output(self, detail):
        if 0 in detail["shape"]:
            return np.empty(detail["shape"], detail["dtype"])
        return np.asarray(self.interpreter.get_tensor(detail["index"]))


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
