"""Teams: the threads of a work group that share one long sum, and the code that joins their results."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...backend.info import GpuInfo
from ...backend.shader import SharedArray
from ...codegen.functions import define_function
from ...graph.sizes import at_most, divides, typical, varies
from .template import ceil_div, fill, power_of_two_above

ADD = "{0} + {1}"
MAX = "max({0}, {1})"
MIN = "min({0}, {1})"

# Threads that keep a big card busy.
FULL_DEVICE = 1 << 16
# Loads that one thread can have in flight for about the price of one.
_SHORT_LOOP = 4
_MOST_UNROLLED, _MOST_HOISTED = 16, 4
# Values that a thread gathers from shared memory between two barriers.
_RADIX = 16

define_function("""
    vec4 shuffle_xor4(vec4 v, int mask) {
      return vec4(shuffle_xor(v.x, mask), shuffle_xor(v.y, mask), shuffle_xor(v.z, mask), shuffle_xor(v.w, mask));
    }""")

# Spare teams repeat the last one's work, so that every thread reaches the barriers.
_PLACE = """
    int member = {member};
    int team = GROUP_ID * {per_group} + {slot};
    bool team_exists = team < {count};
    team = min(team, {count} - 1);
"""

_SHARE = """
    {loop}
      int k = member + turn * {size};
      bool k_exists = {exists};
      k = {clamped};
      {body}
    {end}
"""

_SHUFFLE = "{ {type} other = {shuffle}({value}, {distance}); {value} = {joined}; }"

_GATHER = """
    {array}[LOCAL_ID] = {value};
    BARRIER;
    if ({gathers}) {
      int first = LOCAL_ID - (LOCAL_ID / {distance} % {radix}) * {distance};
      {value} = {array}[first];
      UNROLL for (int peer = 1; peer < {radix}; peer++) {
        {type} other = {array}[first + peer * {distance}];
        {value} = {joined};
      }
    }
    BARRIER;
"""


@dataclass
class Teams:
    """`count` teams of `size` threads, `per_group` in each work group. Both are powers of two."""

    count: int
    size: int
    per_group: int
    # Neighbouring threads belong to neighbouring teams, rather than to the same one.
    interleaved: bool = False
    subgroup_size: int = 0
    # What the code written so far needs.
    shared: list[SharedArray] = field(default_factory=list)

    @property
    def threads(self) -> int:
        return self.size * self.per_group

    @property
    def groups(self) -> int:
        return ceil_div(self.count, self.per_group)

    def turns(self, length: int) -> int:
        return ceil_div(length, self.size)

    def place(self) -> str:
        """Declares `team`, `team_exists` and `member`."""
        if self.interleaved:
            member, slot = f"LOCAL_ID / {self.per_group}", f"LOCAL_ID % {self.per_group}"
        else:
            member, slot = f"LOCAL_ID % {self.size}", f"LOCAL_ID / {self.size}"
        return fill(_PLACE, member=member, slot=slot, per_group=self.per_group, count=self.count)

    def share(self, length: int, body: str, own_arrays: bool = False, bound: str = "") -> str:
        """Runs `body` for each `k` below `length`. Spare turns repeat the last `k`, with `k_exists` false.

        With `own_arrays`, `turn` indexes arrays of the thread's own. `bound` is the code for the number of turns.
        """
        turns, even = self.turns(length), divides(self.size, length)
        loop, end = f"for (int turn = 0; turn < {bound or turns}; turn++) {{", "}"
        if own_arrays:
            turns, even = at_most(turns), even and not varies(turns)
        if not varies(turns) and turns <= _MOST_UNROLLED:
            loop, end = (f"$repeat:turn:{turns}$", "$end$") if own_arrays else (f"UNROLL {loop}", end)
        return fill(
            _SHARE,
            loop=loop,
            end=end,
            size=self.size,
            exists="true" if even else f"k < {length}",
            clamped="k" if even else f"min(k, {length - 1})",
            body=body,
        )

    def join(self, value: str, value_type: str, combine: str, first_only: bool = False) -> str:
        """Leaves the whole team's `value` in each member's, or in the first's. All threads of the group must run it."""
        parts = {"value": value, "type": value_type, "joined": fill(combine, value, "other")}
        shuffle = {"float": "shuffle_xor", "vec4": "shuffle_xor4"}.get(value_type)
        array = SharedArray(value_type, f"team_{value_type}", self.threads)
        distance = self.per_group if self.interleaved else 1
        end, steps = distance * self.size, []
        while distance < end:
            if shuffle and distance < self.subgroup_size <= self.threads:
                steps.append(fill(_SHUFFLE, shuffle=shuffle, distance=distance, **parts))
                distance *= 2
                continue
            radix = min(end // distance, _RADIX)
            gathers = f"LOCAL_ID / {distance} % {radix} == 0" if first_only else "true"
            steps.append(fill(_GATHER, array=array.name, distance=distance, radix=radix, gathers=gathers, **parts))
            distance *= radix
            if array not in self.shared:
                self.shared.append(array)
        return "\n".join(steps)


def loop_bound(info: GpuInfo, trips: int, most_hoisted: int = _MOST_HOISTED) -> str:
    """A compiler that hoists loads also unrolls any loop of known length, and then spills."""
    return f"{trips} + UNKNOWN_ZERO" if info.hoists_loads and (varies(trips) or trips > most_hoisted) else f"{trips}"


def largest_group(info: GpuInfo) -> int:
    """The most threads worth a work group: a power of two, with room for a shared vector each."""
    limit = min(64 if info.kind == "software" else 512, info.max_work_group_size, info.shared_memory_bytes // 32)
    return 1 << (limit.bit_length() - 1)


def form_teams(info: GpuInfo, count: int, length: int, interleaved: bool, lanes: int) -> Teams:
    """Teams for `count` sums of `length` loads, each `lanes` wide."""
    most, usual, length = largest_group(info), typical(count), typical(length)
    # Interleaved teams must be enough to use a whole 32-byte line between them.
    abreast = min(8 // lanes, power_of_two_above(usual)) if interleaved else 1
    if info.kind == "software":
        size = power_of_two_above(ceil_div(length, 256))
    elif length <= 2 * _SHORT_LOOP + 1:
        size = 1
    else:
        # Members that read along a row are kept for their whole lines even when the device is full.
        wanted = max(power_of_two_above(ceil_div(FULL_DEVICE, usual)), 1 if interleaved else 32)
        size = min(power_of_two_above(ceil_div(length, _SHORT_LOOP)), wanted)
    size = min(size, most // abreast)
    threads = max(size * abreast, min(128 if usual * size >= 1 << 14 else 64, most))
    return Teams(count, size, threads // size, interleaved, info.subgroup_size)


def leaves_idle(info: GpuInfo, teams: Teams) -> bool:
    return info.kind != "software" and typical(teams.count) * teams.size < FULL_DEVICE // 2


def is_too_long(info: GpuInfo, teams: Teams, length: int, patience: int = 32) -> bool:
    """Whether the sums should be cut in parts: `patience` turns take as long as the dispatches that adds."""
    # Longer serial sums also drift, and come near Mesa's limit on loops.
    turns = teams.turns(length)
    return (leaves_idle(info, teams) and typical(turns) > patience) or turns > 1024
