"""Splices elementwise kernels into the kernels that produce their operands.

producer:  vec4 sum = ...;                       fused:  vec4 sum = ...;
           $inplace_update:sum$                          { sum = max(sum, 0.0f); }
           args.dst.Write4(sum, out_index);              $inplace_update:sum$
follower:  value_0 = max(value_0, 0.0f);                 args.dst.Write4(sum, out_index);
"""

from __future__ import annotations

from collections.abc import Sequence

from ..backend.info import GpuInfo
from ..descriptors import TensorDescriptor
from ..descriptors.base import vector_of
from .kernel import Kernel, Update
from .size_reads import leaves_room
from .slots import without_epilogues
from .transformer import KernelGraph, NodeTransformation, SequenceTransformation, TransformStatus

# Longer chains save little, and compile slowly.
_LONGEST_CHAIN = 24


class FuseInplaceUpdate(SequenceTransformation):
    """Each value that a follower replaces stays in a variable, and is stored while anyone else needs it."""

    def __init__(self, info: GpuInfo) -> None:
        self._info = info

    def apply_to_nodes_sequence(self, sequence: Sequence[Kernel], graph: KernelGraph) -> TransformStatus:
        producer, follower = sequence
        if follower.inline is None or not producer.takes_followers:
            return TransformStatus.SKIPPED
        old, new = producer.args["dst"], follower.args["dst"]
        assert isinstance(old, TensorDescriptor) and isinstance(new, TensorDescriptor)

        kept = f"kept_{len(producer.held)}"
        held = {**producer.held, old.view: "value_0"}
        taken = follower.inline.held_operands(held, old.compute_type)
        if not taken or new.compute_type != old.compute_type or len(held) > _LONGEST_CHAIN:
            return TransformStatus.DECLINED

        # Other threads of the producer write what the follower would read from memory, or the reverse.
        from_memory = follower.reads
        for view in taken:
            from_memory.remove(view.storage)
        touched = producer.reads + producer.writes
        if set(from_memory) & set(producer.writes) or any(s.mutable and s in touched for s in follower.writes):
            return TransformStatus.DECLINED

        code, added = follower.inline.write(producer.lanes, held, f"f{len(producer.held)}_")
        held[old.view] = kept
        args = {**producer.args, **added, kept: old, "dst": new}
        unneeded = [
            name
            for view, name in held.items()
            if name in args
            and not view.storage.mutable
            and graph.uses[view.storage] == sum(other.storage is view.storage for other in taken)
        ]
        for name in unneeded:
            del args[name]
        if not leaves_room(args, self._info):
            return TransformStatus.DECLINED

        producer.updates.append(Update(kept, vector_of(old.compute_type, producer.lanes), code))
        producer.args, producer.held, producer.inline = args, held, None
        producer.origins += follower.origins
        graph.uses.subtract(view.storage for view in taken)
        return TransformStatus.APPLIED


class RemoveUnusedInplaceUpdates(NodeTransformation):
    def apply_to_node(self, node: Kernel, graph: KernelGraph) -> TransformStatus:
        if node.updates or node.tail or not node.takes_followers:
            return TransformStatus.SKIPPED
        node.body = without_epilogues(node.body)
        return TransformStatus.APPLIED
