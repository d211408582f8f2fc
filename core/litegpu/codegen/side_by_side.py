"""Kernels that do not depend on each other, as one dispatch: each has its own range of the work groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .kernel import Arguments, Kernel, Looped, Text, in_turn


@dataclass(eq=False, kw_only=True)
class SideBySide(Kernel):
    members: Sequence[Kernel]

    @staticmethod
    def of(members: Sequence[Kernel]) -> SideBySide:
        name, groups = "|".join(each.name for each in members), sum(each.groups for each in members)
        origins = tuple(origin for each in members for origin in each.origins)
        shared = in_turn(array for each in members for array in each.shared)
        made = SideBySide(name, (), {}, groups, members[0].threads, shared, origins=origins, members=members)
        made.multiplies = sum(each.multiplies for each in members)
        return made

    @property
    def arguments(self) -> Arguments:
        own = (each.arguments.items() for each in self.members)
        return {_scope(position) + name: arg for position, items in enumerate(own) for name, arg in items}

    def compose(self) -> list[Text | Looped]:
        pieces: list[Text | Looped] = [Text("int own_group = GROUP_ID;\n", "")]
        # PoCL miscompiles a branch with barriers in it, unless there is one on each side of its end.
        first, closing = 0, "\nBARRIER;\n}\nBARRIER;\n" if self.shared else "\n}\n"
        for position, member in enumerate(self.members):
            opening = f"if (uint(own_group - {first}) < {member.groups}u) {{\nGROUP_ID = own_group - {first};\n"
            pieces += [Text(opening, ""), *_within(member.compose(), _scope(position)), Text(closing, "")]
            first += member.groups
        return pieces


def _scope(position: int) -> str:
    return f"side{position}_"


def _within(pieces: Sequence[Text | Looped], scope: str) -> list[Text | Looped]:
    return [
        Text(piece.code, scope + piece.scope)
        if isinstance(piece, Text)
        else piece._replace(pieces=_within(piece.pieces, scope))
        for piece in pieces
    ]
