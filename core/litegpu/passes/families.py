"""Groups of operators that passes treat alike."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result depends on the same element of the broadcast inputs, and on nothing else.
ELEMENTWISE = _names(
    """
    ABS ADD ADD_N ATAN2 CAST CEIL COS DIV ELU EQUAL EXP FAKE_QUANT FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL
    HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG
    NOT_EQUAL POW PRELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SELECT_V2 SIGN SIN SQRT SQUARE
    SQUARED_DIFFERENCE SUB TANH
    """
)

# The elements stay in their order.
RESHAPES = _names("RESHAPE SQUEEZE EXPAND_DIMS")

# Each element of the result is an element of an input.
SELECTIONS = RESHAPES | _names(
    """
    BROADCAST_TO CONCATENATION DEPTH_TO_SPACE MAX_POOL_2D MIRROR_PAD PACK RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE
    SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE TILE TRANSPOSE UNPACK
    """
)

REDUCTIONS = _names("ARG_MAX ARG_MIN MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM")
