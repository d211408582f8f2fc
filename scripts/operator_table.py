"""Writes docs/operators.md from the operator and kernel registries."""

from __future__ import annotations

from pathlib import Path

from litegpu.graph import CUSTOM
from litegpu.kernels.toolkit.registry import CPU_ONLY, KERNELS, MOVABLE, NUMBERS
from litegpu.ops import OPS
from litegpu.ops.custom import register_op
from litegpu.ops.quantized.rules import RULES
from litegpu.tflite.schema import OPERATORS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"

_TEMPLATE = """\
# Operators

<!-- Written by scripts/operator_table.py. Edit that file or the registries, then run it. -->

{builtins} builtin operators run on the GPU, the same ones on every backend. A node whose types or options a kernel
does not take runs on the CPU through NumPy, and `model.report.cpu_ops` says why; with `cpu_fallback=False` it is an
error instead. A model with an operator that is not on this page is refused, with a list of all that are missing.
`litegpu.register_op` adds a custom operator, which runs on the CPU.

## Types

The table names the types that a kernel takes, for data and for run-time indices. Each operator also keeps its own
rule about which input has which type. Constant axes, sizes and indices may be int32 or int64. A node is also
left to the CPU if one of its tensors is above the device's buffer limit.

| Name | Stands for |
| --- | --- |
{groups}

- **Quantised tensors** (int8, uint8, int16) count as float32; see [below](#quantised-tensors).
- **Integers and bools** are exact, and wrap at their own width as in C. A `CAST` from a float saturates. int64 is
  computed in pairs of 32-bit words, so it needs nothing of the device.
- **float64 and strings** have no kernels. Operators that move or compare strings run on the CPU; text counts as UTF-8.

## Quantised tensors

Results and state equal those of LiteRT 2.4.1's reference kernels (`OpResolverType.BUILTIN_REF`) bit for bit, on every
backend and in NumPy, with `precision_loss_allowed` too. That holds for the operators that only move or pick values, for
`QUANTIZE` and `DEQUANTIZE`, and for {in_integers}.

The exceptions:

- Float arithmetic before a `QUANTIZE` may differ in its last bit, and so the quantised value by a step.
  A detector's boxes are float arithmetic too; its classes and scores are equal.
- An operator or a type that LiteRT has no integer kernel for is computed in floats, and rounded to the output's steps.
  So is the LSTM with 8-bit gates (12 intermediates), whose reference kernel reads outside its parameters.
  So is an LSTM whose cell has a scale below 2^-15, as one that stays under 0.5 may get: LiteRT skips its tanh.
- All are computed in floats, and each may be a step off, under a plugin that has passes, or a kernel for one of the
  model's operators.
- Where the reference aborts or is undefined, the result is the true one, saturated: a `SOFTMAX` of bytes whose
  exponentials add up to 512, a `DIV` far below one step, a float beyond the range of int32.

As in LiteRT, the tables of `TANH`, `LOGISTIC`, `EXP`, `LOG`, `ELU` and `GELU` come from the host's C library.

## Floats

- Elementwise operators are rounded one by one, in the file's order. Sums in products and reductions may be regrouped,
  and a constant scale or a small shift may be folded into a layer. A GPU may flush denormal floats to zero.
- A NaN goes where LiteRT's own kernels take it. So `MAXIMUM` and `MINIMUM` give their second operand if either is NaN,
  and pools and reductions that take an extreme may skip one. `TOPK_V2` and suppression may rank one anywhere, and
  `CONV_3D` and a fused LSTM keep one that LiteRT's clamps turn into a number.
- Overflow gives infinity, as with XNNPACK. The exception is `DIV` of a finite number, which stops at the largest float,
  as in LiteRT's own kernel: so does `x / 0`.
- Where a weight of zero or padding meets an infinity or a NaN, LiteRT's two CPU paths differ, and the result may be
  NaN: in a bilinear resize, and in a layer whose own weights are not finite.
- In a large convolution, a NaN or an infinity may also reach outputs near those that it belongs to ([api.md](api.md)).
- With `precision_loss_allowed`, a layer norm may take a row for constant if its spread is under a thousandth of its
  mean, which halves cannot resolve.
- With `precision_loss_allowed`, the operands of `SIN` and `COS` stay in float32, back to the positions and frequencies
  that make them. Activations stored as halves, and the operands of matrix units, are clamped to the range of a half:
  an infinity becomes 65504, and a NaN stays. A model's own float16 intermediates may go unrounded.

## Errors and shapes

An index out of range, an integer division by zero, a negative integer exponent and the root of a negative quantised
value raise `InputError`. The model stays
usable, and its state is as it was before the call.

An input that decides a shape, such as a padding or the axes of a reduction, may be computed at run time. The host then
reads it, and the rest of the graph is compiled for that value.

## On the GPU

| Operator | Types | Limits and notes |
| --- | --- | --- |
{on_gpu}

## On the CPU

{on_cpu}
"""

_GROUPS = {
    "all real": MOVABLE,
    "integers": NUMBERS - {"float32", "bool"},
}

# Operators without a kernel of their own: passes or the runtime turn them into those that have one.
_REWRITTEN = {
    "ASSIGN_VARIABLE": (MOVABLE, "the value stays on the GPU between calls"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (KERNELS["LSTM"].types, "runs as two `UNIDIRECTIONAL_SEQUENCE_LSTM`"),
    "BIDIRECTIONAL_SEQUENCE_RNN": (KERNELS["RNN"].types, "runs as two `UNIDIRECTIONAL_SEQUENCE_RNN`"),
    "CALL_ONCE": (MOVABLE, "the host computes the initial values once, and uploads them"),
    "DENSIFY": (MOVABLE, ""),
    "IF": (MOVABLE, "the host reads the condition"),
    "READ_VARIABLE": (MOVABLE, ""),
    "STABLEHLO_ADD": (KERNELS["ADD"].types, "runs as `ADD`"),
    "STABLEHLO_CASE": (MOVABLE, "runs as `IF`s"),
    "STABLEHLO_COMPOSITE": (MOVABLE, "runs as its decomposition"),
    "STABLEHLO_MAXIMUM": (KERNELS["MAXIMUM"].types, "runs as `MAXIMUM`"),
    "STABLEHLO_MINIMUM": (KERNELS["MINIMUM"].types, "runs as `MINIMUM`"),
    "STABLEHLO_MULTIPLY": (KERNELS["MUL"].types, "runs as `MUL`"),
    "STABLEHLO_REDUCE_WINDOW": (KERNELS["REDUCE_WINDOW"].types, "runs as `STABLEHLO_PAD` and `REDUCE_WINDOW`"),
    "VAR_HANDLE": (MOVABLE, "resolved when the model is loaded"),
    "WHERE": (MOVABLE, "the host reads the number of results"),
    "WHILE": (MOVABLE, "the host reads the condition on each trip"),
    CUSTOM + "Convolution2DTransposeBias": (KERNELS["TRANSPOSE_CONV"].types, "runs as `TRANSPOSE_CONV`"),
}


def _name(op: str) -> str:
    return f"`{op.removeprefix(CUSTOM)}`" + (" (custom)" if op.startswith(CUSTOM) else "")


def _types(types: frozenset[str]) -> str:
    names = []
    for name, group in _GROUPS.items():
        if group <= types:
            names.append(name)
            types -= group
    return ", ".join(sorted([*names, *types]))


def page() -> str:
    # Passes make operators of their own, which no file holds.
    own = [op for op in OPS if OPS[op].run.__module__ != register_op.__module__]
    known = sorted(op for op in own if op in OPERATORS or op.startswith(CUSTOM))
    entries = _REWRITTEN | {op: (each.types, each.limits) for op, each in KERNELS.items()}
    on_gpu = [op for op in known if op in entries]
    return _TEMPLATE.format(
        builtins=sum(not op.startswith(CUSTOM) for op in on_gpu),
        in_integers=", ".join(map(_name, sorted(RULES.keys() - {"QUANTIZE", "LSTM_CELL"}))),
        groups="\n".join(f"| {name} | {', '.join(sorted(group))} |" for name, group in _GROUPS.items()),
        on_gpu="\n".join(f"| {_name(op)} | {_types(entries[op][0])} | {entries[op][1]} |" for op in on_gpu),
        on_cpu="\n".join(
            f"- {_name(op)}" + (f": {CPU_ONLY[op]}" if op in CPU_ONLY else "") for op in known if op not in entries
        ),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
