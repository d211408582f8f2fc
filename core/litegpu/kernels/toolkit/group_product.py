"""A few vectors times a matrix, by one work group, as a step inside a larger kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...descriptors.base import vector_of
from .teams import ADD, Teams, loop_bound
from .template import ceil_div, each_lane, fill, power_of_two_above, suffix

_PRODUCT = """
    for (int sweep = 0; sweep < {sweeps}; sweep++) {
      int member = LOCAL_ID / {abreast};
      int column = (sweep * {abreast} + LOCAL_ID % {abreast}) * {lanes};
      bool owner = member == 0 && column < {columns};
      column = min(column, {columns} - {lanes});
      {start}
      {loop}
      {endings}
    }
"""

_ENDING = """
    {join}
    if (owner) {
      int row = {row};
      {type} total = total_{row};
      {store}
    }
"""


@dataclass
class Group:
    """The work group of a kernel made of several steps, and what those steps need."""

    info: GpuInfo
    threads: int
    shared: list[SharedArray] = field(default_factory=list)
    # A bound on how often a thread loops in the products.
    trips: int = 0

    def teams(self, size: int, interleaved: bool = False) -> Teams:
        count = self.threads // size
        return Teams(count, size, count, interleaved, self.info.subgroup_size, self.shared)

    def product(self, factors: Sequence[str], matrix: str, depth: int, columns: int, store: str) -> str:
        """Runs `store` with `total`, the sum over `k` of `factors[row] * matrix`, for each `row` and `column`.

        `matrix` is a call of `Read{suffix}` at `k` and `column`; it is 4-wide if `columns` is a multiple of 4.
        """
        lanes = lanes_for(columns)
        value_type, abreast = vector_of("float", lanes), min(power_of_two_above(columns // lanes), self.threads)
        teams = self.teams(self.threads // abreast, interleaved=True)
        sweeps, rows = ceil_div(columns // lanes, abreast), range(len(factors))
        self.trips += sweeps * (2 * teams.turns(depth) + 40 * len(factors))
        terms = " ".join(f"total_{row} += entry * {factors[row]};" for row in rows)
        body = f"{value_type} entry = {fill(matrix, suffix=suffix(lanes))};\nif (k_exists) {{ {terms} }}"
        endings = [
            fill(_ENDING, join=join, row=row, type=value_type, store=store)
            for row, join in enumerate(teams.join(f"total_{row}", value_type, ADD, first_only=True) for row in rows)
        ]
        return fill(
            _PRODUCT,
            sweeps=sweeps,
            abreast=abreast,
            lanes=lanes,
            columns=columns,
            start="\n".join(f"{value_type} total_{row} = {value_type}(0.0f);" for row in rows),
            loop=teams.share(depth, body, bound=loop_bound(self.info, teams.turns(depth))),
            endings="\n".join(endings),
        )

    def product_into(self, name: str, factor: str, matrix: str, depth: int, columns: int, finish: str = "{0}") -> str:
        """One vector's product, each sum passed through `finish`, in a new shared array that all may then read."""
        self.shared.append(SharedArray("float", name, columns))
        stores = [
            f"{{ int n = column + {position}; float sum = total{lane}; {name}[n] = {fill(finish, 'sum')}; }}"
            for position, lane in enumerate(each_lane(lanes_for(columns)))
        ]
        return self.product([factor], matrix, depth, columns, "\n".join(stores)) + "BARRIER;"

    @property
    def fits(self) -> bool:
        return sum(array.nbytes for array in self.shared) <= self.info.shared_memory_bytes


def lanes_for(columns: int) -> int:
    return 4 if columns % 4 == 0 else 1
