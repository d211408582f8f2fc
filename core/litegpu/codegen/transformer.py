"""Drivers that apply node and sequence transformations to a run of kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum

from ..descriptors import Storage
from .kernel import Kernel


class TransformStatus(Enum):
    # The transformation is not about these kernels.
    SKIPPED = "skipped"
    # It is, but applying it here would be wrong or impossible.
    DECLINED = "declined"
    APPLIED = "applied"


class Hazards:
    """Says which earlier position a kernel must wait for."""

    def __init__(self) -> None:
        self._written: dict[Storage, int] = defaultdict(lambda: -1)
        self._touched: dict[Storage, int] = defaultdict(lambda: -1)

    def latest(self, kernel: Kernel) -> int:
        """-1 if none. Writers of a storage that is not mutable fill separate parts, in any order."""
        waits = [self._written[storage] for storage in kernel.reads]
        waits += [self._touched[storage] for storage in kernel.writes if storage.mutable]
        return max(waits, default=-1)

    def note(self, kernel: Kernel, position: int) -> None:
        for storage in kernel.writes:
            self._written[storage] = max(self._written[storage], position)
        for storage in kernel.reads + kernel.writes:
            self._touched[storage] = max(self._touched[storage], position)


class NodeTransformation(ABC):
    @abstractmethod
    def apply_to_node(self, node: Kernel, graph: KernelGraph) -> TransformStatus: ...


class SequenceTransformation(ABC):
    """Sees chains in which each kernel is the last one that the next must wait for."""

    expected_sequence_length = 2

    @abstractmethod
    def apply_to_nodes_sequence(self, sequence: Sequence[Kernel], graph: KernelGraph) -> TransformStatus:
        """APPLIED means that the last kernel has been merged into the one before it."""


class KernelGraph:
    """Kernels in an order in which they can run, and the storages that are needed after them."""

    def __init__(self, kernels: Iterable[Kernel], needed: Iterable[Storage]) -> None:
        self.kernels = list(kernels)
        self.uses = Counter(storage for kernel in self.kernels for storage in kernel.reads)
        self.uses.update(needed)
        # A node transformation notes here what takes a kernel's place, if that is not just the kernel.
        self.replaced: dict[Kernel, list[Kernel]] = {}

    def apply(self, transformation: NodeTransformation | SequenceTransformation) -> int:
        """Returns how often it applied."""
        if isinstance(transformation, NodeTransformation):
            results = [transformation.apply_to_node(kernel, self) for kernel in self.kernels]
            self.kernels = [each for kernel in self.kernels for each in self.replaced.pop(kernel, [kernel])]
            return results.count(TransformStatus.APPLIED)

        kept: list[Kernel] = []
        waits_for: list[int] = []
        hazards = Hazards()
        for kernel in self.kernels:
            latest = position = hazards.latest(kernel)
            sequence = [kernel]
            while position >= 0 and len(sequence) < transformation.expected_sequence_length:
                sequence.insert(0, kept[position])
                position = waits_for[position]
            if (
                len(sequence) == transformation.expected_sequence_length
                and transformation.apply_to_nodes_sequence(sequence, self) is TransformStatus.APPLIED
            ):
                hazards.note(kernel, latest)
            else:
                hazards.note(kernel, len(kept))
                kept.append(kernel)
                waits_for.append(latest)
        merged = len(self.kernels) - len(kept)
        self.kernels = kept
        return merged
