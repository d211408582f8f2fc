"""Makes of a plan with run-time sizes the plain plan for one call's shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from ..backend.shader import Shader
from ..graph import Constant, Shape
from ..graph.sizes import MARK, Size, evaluate
from ..graph.tensor import copy_with
from .plan import Plan, Weight


class Binder:
    """It goes by no field's name, so it cannot miss a size. What holds none is shared by all the plans it makes."""

    def __init__(self, plan: Plan) -> None:
        self._formulas, self._plan = plan.formulas, replace(plan, formulas=())
        # By id. The objects are kept, so that their ids stay theirs.
        self._fixed: dict[int, Any] = {}
        self._made: dict[int, Any] = {}
        self._values: list[int] = []

    def bind(self, shapes: Sequence[Shape]) -> Plan | None:
        """None if the plan does not hold for these."""
        values = evaluate(self._formulas, shapes)
        if values is None:
            return None
        self._values, self._made = values, {}
        plan: Plan = self._bound(self._plan)
        self._made = {}
        return plan

    def _bound(self, value: Any) -> Any:
        kind = type(value)
        if kind is Size:
            return self._values[value.row]
        if kind is int or value is None or id(value) in self._fixed:
            return value
        if id(value) not in self._made:
            for each in value.lineage(self._is_done) if isinstance(value, Constant) else [value]:
                made = self._rebuilt(each)
                (self._fixed if made is each else self._made)[id(each)] = made
        return self._made.get(id(value), value)

    def _is_done(self, value: Any) -> bool:
        return id(value) in self._fixed or id(value) in self._made

    def _all(self, parts: Any) -> list[Any] | None:
        """None if all are as they were."""
        made = [self._bound(part) for part in parts]
        return made if any(new is not old for new, old in zip(made, parts, strict=True)) else None

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return MARK.sub(lambda mark: str(self._values[int(mark[1])]), value) if MARK.search(value) else value
        if kind is Weight:
            constant = self._bound(value.value)
            return value if constant is value.value else Weight(constant.key, constant)
        if isinstance(value, list | tuple):
            return getattr(kind, "_make", kind)(parts) if (parts := self._all(value)) else value
        if isinstance(value, Constant):
            parts = self._all([value.shape, *value.args])
            return Constant(value.function, parts[0], value.dtype, *parts[1:]) if parts else value
        if kind is dict or (is_dataclass(value) and kind is not Shader):
            # A name is the file's text, whatever letters it has.
            fields = value if kind is dict else {key: part for key, part in vars(value).items() if key != "name"}
            if parts := self._all(fields.values()):
                made = dict(zip(fields, parts, strict=True))
                return made if kind is dict else copy_with(value, made)
        return value
