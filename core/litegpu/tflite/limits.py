"""Bounds on what a file may ask for. They lie well above real models and keep a bad file cheap."""

from ..errors import UnsupportedError

MAX_RANK = 16
# Of one tensor, unpacked.
MAX_TENSOR_BYTES = 2**32
# Of attention's scores, which are never held.
MAX_SCORE_BYTES = 2**42
# In the whole file.
MAX_OPERATORS = 200_000
MAX_TENSORS = 500_000
MAX_SUBGRAPHS = 20_000
# WHILE, IF and composites inside one another.
MAX_NESTING = 32
# Operators, counting a subgraph's anew for each operator that calls it.
MAX_INLINED_OPERATORS = 1_000_000
# Of one WHILE in one call.
MAX_LOOP_TRIPS = 100_000
# Sparse and sub-byte constants may unpack to this many bytes, plus a multiple of the file's size.
MAX_UNPACKED_BYTES = 2**28
MAX_UNPACKED_RATIO = 64
# Constant folding may spend this many operations on a graph, plus a multiple of its constants' elements.
MAX_FOLDING_WORK = 2**28
MAX_FOLDING_RATIO = 32
# One folded result may have this many bytes, plus a multiple of its operands'.
MAX_FOLDED_BYTES = 2**25
MAX_FOLDED_RATIO = 8


def check_limit(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise UnsupportedError(f"{what} is {value:,}, above litegpu's limit of {limit:,}; the file may be damaged")
