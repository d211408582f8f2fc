"""Kernels for the integer operators. They follow the terms by which ops/quantized/ describes each."""

from . import evaluation, lstm_walk

__all__ = ["evaluation", "lstm_walk"]
