"""The accuracy rule for whole models, which the commands, the tests and the benchmarks share.

Error is ‖got - want‖ / ‖want‖ for each output, on real values. `want` is LiteRT's CPU result, on a twin with
dequantised weights where the activations are floats. A quantised model's is that of the reference kernels, and an
output that no float arithmetic leads to must equal it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..api.conversion import TensorSpec
from ..errors import InputError
from .answers import SCORE_LIMIT, score_gap
from .exactness import exact_outputs
from .measures import FP16_LIMIT, FP32_LIMIT, QUANTIZED_LIMIT, Distance, relative_error, wrong_share
from .reference import Arrays, cpu_results
from .subject import Subject, real_values


class Judge:
    """Runs consecutive calls on the CPU, and holds other engines' outputs to those. It keeps no weights.

    With `forgive_a_step`, a quantised output that need not be exact passes if no element is more than one step off.
    Made-up inputs often give results of so few steps that one is a large error.
    """

    def __init__(
        self, subject: Subject, inputs: Sequence[Arrays], use_litert: bool = True, forgive_a_step: bool = False
    ) -> None:
        self.inputs = inputs
        self.cpu = cpu_results(subject.graph, inputs, use_litert, subject.data)
        self.reference, self._first = next(iter(self.cpu.paths.items()))
        self.want = self.cpu.defining or self._first
        self.exact = exact_outputs(subject.graph) if self.cpu.defining else [False] * len(subject.outputs)
        # The first again where only one path runs the model.
        self.other = list(self.cpu.paths.values())[-1]
        self.is_quantized = subject.is_quantized
        self.detection_outputs = subject.detection_outputs
        self._specs = subject.outputs
        self._forgive_a_step = forgive_a_step

    def require_numbers(self) -> None:
        for outputs in self.want:
            for spec, array in zip(self._specs, outputs, strict=True):
                if array.dtype.kind in "fc" and np.isnan(array).any():
                    raise InputError(
                        f"output {spec.key!r} holds NaN on the CPU too, so nothing can be judged; "
                        "pass inputs that suit the model"
                    )

    def distances(
        self,
        got: Sequence[Arrays],
        fp16: bool = False,
        float_limit: float | None = None,
        want: Sequence[Arrays] | None = None,
        in_floats: bool = False,
    ) -> list[Distance]:
        """One for each output, from its worst call.

        `float_limit` replaces the usual one. `want` replaces the CPU's results, which still set the limit.
        With `in_floats`, as with `fp16`, quantised operators may be computed in floats.
        """
        usual = QUANTIZED_LIMIT if self.is_quantized else float_limit or (FP16_LIMIT if fp16 else FP32_LIMIT)
        # What need not be exact may side with LiteRT's usual kernels instead.
        second = want or self._first
        want, places, found = want or self.want, self.detection_outputs, []
        for position, spec in enumerate(self._specs):
            if position in places:
                gap, spread = score_gap(got, want, places), score_gap(self.other, self._first, places)
                found.append(Distance(gap, SCORE_LIMIT, "score gap", spread))
                continue
            if self.exact[position] and not (fp16 or in_floats):
                shares = [wrong_share(ours[position], theirs[position]) for ours, theirs in zip(got, want, strict=True)]
                found.append(Distance(float(np.max(shares)), 0.0, "share of wrong elements"))
                continue
            measure = "relative error" if _is_real(spec) else "share of wrong elements"
            limit = usual if _is_real(spec) or fp16 or self.is_quantized else 0.0
            errors = self._errors(got, want, position)
            if second is not want:
                errors = np.fmin(errors, self._errors(got, second, position)).tolist()
            pairs = zip(errors, self._errors(self.other, self._first, position), strict=True)
            calls = [
                Distance(error, limit, measure, spread)
                if fp16 and not self.is_quantized
                else Distance.widened(error, limit, spread, measure)
                for error, spread in pairs
            ]
            found.append(max(calls, key=lambda each: each.severity))
        return found

    def worst_call(self, got: Sequence[Arrays]) -> int:
        def error(call: int) -> float:
            errors = [self._errors([got[call]], [self.want[call]], position) for position in range(len(self._specs))]
            return float(np.nan_to_num(errors, nan=np.inf).max(initial=0))

        return max(range(len(got)), key=error)

    def _errors(self, got: Sequence[Arrays], want: Sequence[Arrays], position: int) -> list[float]:
        """One for each call. Rounding makes one call of a quantised model too noisy, so its calls count as one."""
        spec = self._specs[position]
        ours, theirs = ([real_values(outputs[position], spec) for outputs in calls] for calls in (got, want))
        if self.is_quantized:
            if [array.shape for array in ours] != [array.shape for array in theirs]:
                return [np.nan]
            ours, theirs = ([np.concatenate([array.ravel() for array in arrays])] for arrays in (ours, theirs))
        return [self._error(a, b, spec) for a, b in zip(ours, theirs, strict=True)]

    def _error(self, got: np.ndarray, want: np.ndarray, spec: TensorSpec) -> float:
        if not _is_real(spec):
            return wrong_share(got, want)
        step = spec.scale if self._forgive_a_step and self.is_quantized else None
        if step is not None and np.abs(got - want).max(initial=0) < 1.5 * step:
            return relative_error(got, want, step / QUANTIZED_LIMIT * 1.001)
        return relative_error(got, want)


def _is_real(spec: TensorSpec) -> bool:
    return spec.scale is not None or spec.dtype.kind in "fc"
