"""What a device can do. The core asks this, and never a backend's name."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from .makers import family_fields

DeviceKind = Literal["discrete", "integrated", "software"]
# Best first.
DEVICE_KINDS: tuple[str, ...] = get_args(DeviceKind)


@dataclass(frozen=True, kw_only=True)
class GpuInfo:
    """The defaults are safe on any device with compute shaders."""

    name: str
    kind: DeviceKind
    # Changes whenever compiled binaries may stop being valid.
    driver_version: str
    vendor: str = ""
    # The card's UUID as 32 hex digits, the same through every API; empty if unknown.
    uuid: str = ""
    # Device memory; 0 if unknown.
    memory_bytes: int = 0
    # Multiprocessors or cores; 0 if unknown.
    compute_units: int = 0
    # The 32-bit registers that one invocation can have without spilling to memory; 0 if unknown.
    thread_registers: int = 0
    # The compiler starts all the loads of unrolled code at once, even if it must spill to do so.
    hoists_loads: bool = False
    # What one compute unit shares out among its work groups; 0 if unknown.
    unit_registers: int = 0
    unit_threads: int = 0
    unit_shared_bytes: int = 0

    # Invocations in a work group, which is always one-dimensional.
    max_work_group_size: int = 128
    # Work groups along each of the first two axes of a dispatch.
    max_work_groups: int = 65535
    shared_memory_bytes: int = 16384
    # Storage buffers that one kernel may bind.
    max_storage_buffers: int = 8
    # The largest buffer that can be both allocated and bound whole.
    max_buffer_bytes: int = 1 << 27
    # Views start at multiples of this, which suits storage and constant bindings alike.
    offset_alignment: int = 256
    # Constant (uniform) buffers: the size of one, and how many a kernel may bind. 0: none.
    max_constant_bytes: int = 0
    max_constant_buffers: int = 0
    # 2-D textures: the width of one, and how many a kernel may bind. 0: none.
    max_texture_size: int = 0
    max_textures: int = 0
    # Loop trips after which the driver silently ends a thread's loops; 0 if it never does.
    max_loop_trips: int = 0
    # Multiply-adds that one submission may hold, where the system resets a GPU that stays busy; 0 if it never does.
    max_submission_work: int = 0

    # Buffers can hold halves; no fp16 arithmetic is implied.
    fp16_storage: bool = True
    # Nonzero only if the dialect has `shuffle_xor` and every subgroup is this many consecutive invocations.
    subgroup_size: int = 0
    # (m, n, k) of the fp16 matrix unit with fp32 sums that the dialect's `matrix_*` words use.
    matrix_shape: tuple[int, int, int] | None = None
    # The dialect also has `lanes_mad`, which runs on that unit.
    matrix_lanes: bool = False
    # The dialect has `dot_bytes`, and the device an instruction for it.
    integer_dot: bool = False
    # (m, n, k) of the int8 matrix unit with int32 sums, for the dialect's `INT_MATRIX_*` types.
    integer_matrix_shape: tuple[int, int, int] | None = None
    # A recording is replayed with one driver call, rather than one for each dispatch.
    replays_recording: bool = False
    # `Device.import_gl_buffer` works on the caller's GL buffers without a copy.
    shares_gl_buffers: bool = False
    # CUDA can see the buffers of `Device.allocate_shared`.
    shares_cuda_memory: bool = False

    def with_family(self) -> GpuInfo:
        """Fills in the absent sizes from what is known of the GPUs of this vendor and name."""
        known = family_fields(f"{self.vendor} {self.name}", self.kind)
        absent: dict[str, Any] = {field: value for field, value in known.items() if not getattr(self, field)}
        info = replace(self, **absent)
        if not known.get("hoists_loads"):
            return info
        # A larger group would leave each invocation fewer registers, which such a compiler does not make up for.
        roomy = info.unit_registers // info.thread_registers
        return replace(info, max_work_group_size=min(info.max_work_group_size, roomy))
