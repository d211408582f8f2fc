"""LiteRT's stock interpreter with litegpu's delegate, called as the judge is."""

from ai_edge_litert.interpreter import Interpreter
from reference import LiteRT

import litegpu
from litegpu.litert.graph_reader import KEPT_BY_LITERT


class Delegated(LiteRT):
    def __init__(self, data, delegate=None, **fields):
        self.delegate = delegate or litegpu.Delegate(**fields)
        self.interpreter = Interpreter(model_content=bytes(data), experimental_delegates=[self.delegate], num_threads=1)
        self._allocated = False

    @property
    def left(self):
        """The operators on the CPU, without those that LiteRT always keeps."""
        return [op.op for op in self.delegate.report.cpu_ops if op.op not in KEPT_BY_LITERT]
