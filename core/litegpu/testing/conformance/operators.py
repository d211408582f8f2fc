"""Every operator case, against the NumPy implementations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...api.inspection import rounds_through_floats
from ...graph import CUSTOM
from ...passes import lower
from ...runtime.steps import run_graph
from ...tflite import read_model
from ..cases import CASES
from ..compare import assert_close
from ..poison import run_poisoned
from .registry import Absent, check
from .rig import Rig

_LIMIT = 1e-4
# State shows only in later calls.
_STATEFUL_CALLS = 4


def on_host(data: bytes, inputs: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """NumPy's outputs for one call, or for several in a row if the model has state."""
    graph = lower(read_model(data).subgraphs[0])
    stateful = any(node.op == "ASSIGN_VARIABLE" for node in graph.walk())
    variables: dict[str, np.ndarray] = {}
    return [run_graph(graph, inputs, variables) for _ in range(_STATEFUL_CALLS if stateful else 1)]


def check_case(name: str, rig: Rig) -> None:
    data, inputs = CASES[name].make()
    graph = read_model(data).subgraphs[0]
    rig.operators = {node.op.removeprefix(CUSTOM): True for node in graph.walk()}
    model = rig.load(data)
    in_floats = rounds_through_floats(model)
    quantized = [tensor.quant is not None and in_floats for tensor in graph.outputs]
    for want in on_host(data, inputs):
        assert_close(run_poisoned(model, inputs), want, _LIMIT, quantized=quantized)
    if reasons := {op.op: op.reason for op in model.report.cpu_ops}:
        rig.operators.update(dict.fromkeys(reasons, False))
        raise Absent("; ".join(f"{op} runs on the CPU: {reason}" for op, reason in reasons.items()))


for _name in CASES:
    check(f"operators/{_name}")(partial(check_case, _name))
