"""An operator's options table <-> `Node.attrs`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from .flatbuffer import Record
from .schema import DTYPES, ENUMS, OPERATORS, TABLES, Field, type_name

# The schema does not tie operators to tables. Most go by name: LEAKY_RELU has LeakyReluOptions.
_OTHER_NAMES = {
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "RandomOptions": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "ReducerOptions": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}


def _tables_by_operator() -> dict[str, str]:
    by_letters = {table.upper(): table for table in TABLES}
    letters = {op: op.replace("_", "") + "OPTIONS" for op in OPERATORS}
    found = {op: by_letters[key] for op, key in letters.items() if key in by_letters}
    return found | {op: table for table, ops in _OTHER_NAMES.items() for op in ops.split()}


OPTIONS = _tables_by_operator()
# The field of Operator that holds each table.
_UNION_FIELD = {
    **dict.fromkeys(ENUMS["BuiltinOptions"], "builtin_options"),
    **dict.fromkeys(ENUMS["BuiltinOptions2"], "builtin_options_2"),
}
# The attributes that name subgraphs, in the order of `Node.subgraphs`.
SUBGRAPH_ATTRS = {
    op: [field.name for field in TABLES[table] if field.name.endswith("_subgraph_index")]
    for op, table in OPTIONS.items()
} | {"CALL": ["subgraph"], "STABLEHLO_CASE": ["branch_subgraph_indices"]}


def _attribute(field: Field, value: Any) -> Any:
    if field.target == "TensorType":
        if value not in DTYPES:
            raise UnsupportedError(f"option {field.name} has type {value}, which litegpu lacks")
        return DTYPES[value]
    if field.kind == "vector":
        if field.code == "B":
            return b"" if value is None else value.tobytes()
        return () if value is None else tuple(value.tolist())
    return (value or "") if field.kind == "string" else value


def default_attrs(op: str) -> dict[str, Any]:
    fields = TABLES[OPTIONS[op]] if op in OPTIONS else []
    return {field.name: _attribute(field, field.default) for field in fields}


def read_attrs(op: str, operator: Record) -> dict[str, Any]:
    if op not in OPTIONS:
        return {}
    table = OPTIONS[op]
    union = operator[_UNION_FIELD[table]]
    # LiteRT takes another operator's table for no table.
    if union is None or union[0] != table:
        return default_attrs(op)
    return {field.name: _attribute(field, union[1][field.name]) for field in TABLES[table]}


def write_attrs(op: str, attrs: Mapping[str, Any]) -> Record:
    """The fields of Operator that hold `attrs`."""
    if op not in OPTIONS:
        return {}
    table = OPTIONS[op]
    options = {}
    for field in TABLES[table]:
        if field.name in attrs:
            value = attrs[field.name]
            if field.target == "TensorType":
                value = type_name(value)
            elif isinstance(value, bytes):
                value = np.frombuffer(value, np.uint8) if value else None
            options[field.name] = value
    return {_UNION_FIELD[table]: (table, options)}


def subgraph_indices(op: str, attrs: Mapping[str, Any]) -> list[int]:
    indices: list[int] = []
    for name in SUBGRAPH_ATTRS.get(op, ()):
        indices += attrs[name] if isinstance(attrs[name], tuple) else [attrs[name]]
    return indices


def subgraph_attrs(op: str, indices: list[int]) -> dict[str, Any]:
    """The inverse of `subgraph_indices`."""
    if op == "STABLEHLO_CASE":
        return {SUBGRAPH_ATTRS[op][0]: tuple(indices)}
    return dict(zip(SUBGRAPH_ATTRS[op], indices, strict=True))
