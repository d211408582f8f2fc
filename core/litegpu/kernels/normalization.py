"""Normalisations: by length, by neighbouring channels, and by mean and variance."""

from __future__ import annotations

import math

from ..codegen.selectors import literal
from ..graph import Node
from ..graph.sizes import varies
from ..ops.reduce import L2_EPSILON
from .toolkit.context import Lowering
from .toolkit.parallel_fold import SUM, Reduction, emit_reduction
from .toolkit.registry import kernel
from .toolkit.rows import Statistic, emit_rows
from .toolkit.template import as_float, fill

_NEIGHBOUR = """
    int channel = out_index % {channels};
    int other = max(channel - {radius}, 0) + k;
    k_exists = k_exists && other <= min(channel + {radius}, {channels} - 1);
    seen = args.src.Read(out_index - channel + min(other, {channels} - 1));
    seen *= seen;
"""

_DAMP = "value_0 = args.src.Read(out_index) * real_power({bias} + {alpha} * total, -{beta});"


@kernel("NORMALIZE")
def normalize(ctx: Lowering, node: Node) -> None:
    source, attrs = node.input(0), node.attrs
    length = math.prod(source.shape[axis] for axis in attrs["axes"])
    share = (
        f"({literal(float(attrs['gain']))} / float({length}))" if varies(length) else literal(attrs["gain"] / length)
    )
    spread = f"inversesqrt({{0}} * {share} + {literal(float(attrs['epsilon']))})"
    if attrs["centred"]:
        mean = Statistic(SUM, finish=f"{{0}} / {as_float(length)}")
        statistics, result = [mean, Statistic(SUM, "({0} - {1}) * ({0} - {1})", spread)], "({0} - {1}) * {2}"
    else:
        statistics, result = [Statistic(SUM, "{0} * {0}", spread)], "{0} * {1}"
    emit_rows(ctx, "normalize", source, attrs["axes"], statistics, result, node.output)


@kernel("L2_NORMALIZATION")
def l2_normalization(ctx: Lowering, node: Node) -> None:
    source, length = node.input(0), Statistic(SUM, "{0} * {0}", f"larger({literal(L2_EPSILON)}, sqrt({{0}}))")
    emit_rows(ctx, "l2_normalization", source, [source.rank - 1], [length], "{0} / {1}", node.output)


@kernel("LOCAL_RESPONSE_NORMALIZATION")
def local_response(ctx: Lowering, node: Node) -> None:
    source = node.input(0)
    channels = source.shape[-1]
    radius = min(node.attrs["radius"], channels)
    load = fill(_NEIGHBOUR, channels=channels, radius=radius)
    finish = fill(_DAMP, **{name: float(node.attrs[name]) for name in ("bias", "alpha", "beta")})
    length = min(2 * radius + 1, channels)
    job = Reduction("local_response", SUM, "float", 1, length, load, {"src": ctx.read(source)}, True, finish)
    emit_reduction(ctx, job, node.output)
