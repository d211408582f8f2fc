"""The gated delta rule: linear attention, as litert-torch exports it for Qwen3.5."""

from __future__ import annotations

import numpy as np

from ..graph import CUSTOM, Node, Shape
from .operands import FLOAT, common_type, returns
from .registry import op, require

DELTA_RULE = CUSTOM + "gated_delta_update"


def _infer(node: Node) -> list[Shape]:
    dtype = common_type(FLOAT, *node.inputs)
    returns(node, dtype, dtype)
    q, k, v, rates, decays, state = (tensor.shape for tensor in node.present_inputs)
    require(len(q) == len(v) == 4 and q == k, "the queries, keys and values must be [batch, head, step, channel]")
    require((q[0], q[2]) == (v[0], v[2]), "the keys and the values differ in their batch or their steps")
    require(q[1] and v[1] % q[1] == 0, f"{v[1]} heads of values cannot share {q[1]} of keys")
    require(rates == decays == v[:3], "there must be a rate and a decay for each row of the values")
    require(state == (*v[:2], q[3], v[3]), "the state must be [batch, head, key's channel, value's channel]")
    return [v, state]


@op(DELTA_RULE, infer=_infer, inputs=6)
def _delta_rule(node: Node, q: np.ndarray, k: np.ndarray, v: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """At each step the state decays, moves towards recalling the value for the key, and answers the query.

    The decays are logarithms. Neighbouring heads of values share their queries and keys.
    """
    rates, decays, state = others
    q, k = (np.repeat(each, v.shape[1] // q.shape[1], 1) for each in (q, k))
    answers = np.empty_like(v)
    for step in range(v.shape[2]):
        now = np.s_[:, :, step : step + 1]
        state = state * np.exp(decays[now])[..., None]
        state = state + k[now].swapaxes(2, 3) * ((v[now] - k[now] @ state) * rates[now][..., None])
        answers[now] = q[now] @ state
    return [answers, state]
