"""A profile's measurements, and their forms as JSON and as a Perfetto trace."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from ..api.inspection import Block, operator_json, operator_text
from ..api.transfers import Copies
from ..graph import Shape
from ..runtime.replay import DispatchInfo
from ..runtime.report import Report
from ..verify.subject import device_json, device_text


def _per_second(amount: int, us: float) -> float | None:
    return amount / us * 1e6 if us else None


def rate_text(amount: int, us: float) -> str:
    """In thousands of millions a second."""
    rate = (_per_second(amount, us) or 0) / 1e9
    return "" if not rate else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


@dataclass(frozen=True)
class TimedKernel:
    number: int
    dispatch: DispatchInfo
    # The name of the tensor that its last operator makes.
    tensor: str
    # As if each kernel began when the one before it ended.
    start_us: float
    us: float
    # Of what its last operator makes; None if that depends on the data.
    shape: Shape | None
    operations: int

    @property
    def shape_text(self) -> str:
        return "" if self.shape is None else "x".join(map(str, self.shape)) or "scalar"

    @property
    def rates(self) -> tuple[str, str]:
        return rate_text(self.operations, self.us), rate_text(self.dispatch.nbytes, self.us)

    @property
    def operators(self) -> str:
        return ", ".join(map(operator_text, self.dispatch.origins))


@dataclass(frozen=True)
class Timeline:
    model: str
    precision: str
    report: Report
    kernels: list[TimedKernel]
    memory: list[Block]
    # A whole call, from arrays to arrays.
    call_us: float
    # "up" and "down".
    copies: dict[str, Copies]

    @property
    def device_us(self) -> float:
        return sum(kernel.us for kernel in self.kernels)

    def share(self, us: float) -> float:
        return us / self.device_us if self.device_us else 0.0

    def as_json(self) -> dict[str, Any]:
        kernels = [
            {
                "index": kernel.number,
                "name": kernel.dispatch.name,
                "us": kernel.us,
                "operators": [operator_json(origin) for origin in kernel.dispatch.origins],
                "tensor": kernel.tensor,
                "groups": kernel.dispatch.groups,
                "threads": kernel.dispatch.threads,
                "bound_bytes": kernel.dispatch.nbytes,
                "shape": kernel.shape,
                "operations": kernel.operations,
                "operations_per_second": _per_second(kernel.operations, kernel.us),
                "bytes_per_second": _per_second(kernel.dispatch.nbytes, kernel.us),
            }
            for kernel in self.kernels
        ]
        return {
            "model": self.model,
            "device": device_json(self.report.device),
            "precision": self.precision,
            "call_us": self.call_us,
            "device_us": self.device_us,
            "kernels": kernels,
            "copies": {way: {"tensors": c.count, "bytes": c.nbytes, "us": c.us} for way, c in self.copies.items()},
            "cpu_ops": [asdict(op) for op in self.report.cpu_ops],
            "arena_bytes": self.report.arena_bytes,
            "memory": [block._asdict() for block in self.memory],
        }

    def as_trace(self) -> dict[str, Any]:
        """The Trace Event Format, which Perfetto and chrome://tracing open."""
        track = {"pid": 1, "tid": 1}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", **track, "args": {"name": self.model}},
            {"ph": "M", "name": "thread_name", **track, "args": {"name": device_text(self.report.device)}},
        ]
        for kernel in self.kernels:
            dispatch = kernel.dispatch
            details = {"operators": kernel.operators, "tensor": kernel.tensor, "shape": kernel.shape_text}
            sizes = {"groups": dispatch.groups, "threads": dispatch.threads, "bound_bytes": dispatch.nbytes}
            # Perfetto drops a slice that overlaps its neighbour, even by a rounded nanosecond.
            times = {"ts": round(kernel.start_us, 3), "dur": round(max(kernel.us - 0.003, 0), 3)}
            events.append(
                {"ph": "X", "name": dispatch.name, "cat": "kernel", **track, **times, "args": details | sizes}
            )
        return {"traceEvents": events, "displayTimeUnit": "ns"}
