"""Decides which kernels go into the slots of others. Nothing else does: a family only leaves slots in what it emits.

1. An elementwise kernel goes into its producer's epilogue.
2. Each product gets its variant. With that, a per-element kernel that only it reads may go into its input stage,
       depthwise -> tensor -> 1x1 convolution      becomes      1x1 convolution, which computes its rows itself
   and the product that reads its rows may be chained to it, so that they pass through shared memory.
   A matrix-vector product and the update of a cache take in such a kernel too, and the former
   also one that normalises its row. A kernel over short rows, such as a layer norm, takes in the per-element
   kernel before it, or the one that joins a split product.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..codegen.fuse_inplace import FuseInplaceUpdate, RemoveUnusedInplaceUpdates
from ..codegen.kernel import Kernel, in_turn
from ..codegen.size_reads import leaves_room
from ..codegen.transformer import Hazards, KernelGraph, NodeTransformation, TransformStatus
from ..descriptors import Storage, TensorDescriptor, View
from ..graph.sizes import varies
from ..kernels.product.blocked import STAGED, Blocking
from ..kernels.product.chains import Chained, ranked_pairs
from ..kernels.product.costs import Size
from ..kernels.product.emit import OpenProduct, write_variant
from ..kernels.product.variants import Variant, ranked
from ..kernels.toolkit.context import Lowering

# Loads that a staged kernel may make in all. More would take longer than its own dispatch.
_MOST_STAGED_READS = 1 << 22
# And for one thread of a kernel over rows, which has them all in flight at once.
_MOST_HELD_READS = 32


def fuse(ctx: Lowering, kernels: Iterable[Kernel], needed: Iterable[Storage], enabled: bool) -> list[Kernel]:
    """`needed` is read after the batch. Unless `enabled`, products only get their variants."""
    graph = KernelGraph(kernels, needed)
    if enabled:
        graph.apply(FuseInplaceUpdate(ctx.info))
    graph.apply(SettleProducts(ctx, graph if enabled else KernelGraph([], [])))
    graph.apply(RemoveUnusedInplaceUpdates())
    return graph.kernels


def _view(kernel: Kernel, name: str) -> View:
    argument = kernel.args[name]
    assert isinstance(argument, TensorDescriptor)
    return argument.view


def _makes(producer: Kernel, view: View, scalar: str) -> bool:
    result = producer.args.get("dst")
    if producer.lanes != 4 or not isinstance(result, TensorDescriptor):
        return False
    return (result.view, result.compute_type) == (view, scalar)


def _without(kernel: Kernel, name: str) -> Kernel:
    return replace(kernel, args={own: arg for own, arg in kernel.args.items() if own != name})


def _stage(node: Kernel, producer: Kernel, graph: KernelGraph) -> None:
    node.stage = _without(producer, "dst")
    graph.replaced[producer] = [each for each in graph.replaced.get(producer, ()) if each is not producer]
    node.name, node.origins = f"{producer.name}+{node.name}", producer.origins + node.origins


def _is_stageable(kernel: Kernel) -> bool:
    product = kernel.product if isinstance(kernel, OpenProduct) and kernel.variant is None else None
    if product is None or product.spread or varies(product.depth, product.columns):
        return False
    return product.plain and product.batches == 1 and product.depth % 4 == 0


class SettleProducts(NodeTransformation):
    """`neighbours` holds the kernels that a product may take in."""

    def __init__(self, ctx: Lowering, neighbours: KernelGraph) -> None:
        self._ctx, self._uses, kernels = ctx, neighbours.uses, neighbours.kernels
        self._writers = {storage: kernel for kernel in kernels for storage in kernel.writes}
        # For each kernel, the products for which it is the last to wait for.
        self._waiting: dict[Kernel, list[OpenProduct]] = defaultdict(list)
        self._readers: dict[Storage, list[Kernel]] = defaultdict(list)
        hazards = Hazards()
        for position, kernel in enumerate(kernels):
            for storage in kernel.reads:
                self._readers[storage].append(kernel)
            if isinstance(kernel, OpenProduct) and (latest := hazards.latest(kernel)) >= 0:
                self._waiting[kernels[latest]].append(kernel)
            hazards.note(kernel, position)

    def apply_to_node(self, node: Kernel, graph: KernelGraph) -> TransformStatus:
        if (node.stage_turns or (node.stage_repeats and node.multiplies)) and self._stage_and_store(node, graph):
            return TransformStatus.APPLIED
        if node.stage_repeats and (producer := self._producer(node)):
            if _view(node, "src").layout.size // 4 * node.stage_repeats * producer.element_reads > _MOST_STAGED_READS:
                return TransformStatus.DECLINED
            _stage(node, producer, graph)
            del node.args["src"]
            return TransformStatus.APPLIED
        if not isinstance(node, OpenProduct) or node in graph.replaced:
            return TransformStatus.SKIPPED
        producer, link = self._producer(node) if _is_stageable(node) else None, None
        variant = node.variant
        if variant is None:
            size = node.size._replace(staged_reads=producer.element_reads) if producer else node.size
            variant, link = self._choose(node, size, self._link(node, producer))
        if producer:
            producer.choice = node.choice
        if producer and isinstance(variant, Blocking) and variant.mode == STAGED:
            _stage(node, producer, graph)
        graph.replaced[node] = write_variant(self._ctx, node, variant, "head" if link else "")
        if link:
            self._chain(node, *link)
            graph.replaced[link[0]] = []
        return TransformStatus.APPLIED

    def _choose(
        self, node: OpenProduct, size: Size, link: tuple[OpenProduct, str] | None
    ) -> tuple[Variant, tuple[OpenProduct, str] | None]:
        """The variant, and the link if it is to be made. Two products that could be chained are chosen together."""
        alone = f"product {list(map(int, size))}"
        together = f"products {[list(map(int, each)) for each in (size, link[0].size)]}" if link else alone
        info = self._ctx.info_for(alone, together)
        pairs = ranked_pairs(size, link[0].size, info) if link else []
        if link is None or not pairs:
            node.choice = alone
            return self._ctx.choose(node.choice, ranked(size, info)), None
        tail = link[0]
        node.choice = tail.choice = together
        pair = self._ctx.choose(node.choice, pairs)
        tail.variant = pair.second if isinstance(pair, Chained) else ranked(tail.size, info)[: pair.rank + 1][-1]
        return pair.first, link if isinstance(pair, Chained) else None

    def _stage_and_store(self, node: Kernel, graph: KernelGraph) -> bool:
        """The node stores what it stages if others need that too, so none of those may run before it."""
        view = _view(node, "src")
        producer = self._writers.get(view.storage)
        if producer is None or producer.writes != [view.storage] or not _makes(producer, view, "float"):
            return False
        first, *later = self._readers[view.storage]
        # A product may have moved up, into a chain.
        too_early = first is not node or any(each is node or each in graph.replaced for each in later)
        if too_early or any(each.mutable for each in [view.storage, *producer.reads]):
            return False
        stage, shared = _without(producer, "dst" * (self._uses[view.storage] == 1)), node.shared
        if node.stage_turns:
            worth = 0 < node.stage_turns * producer.element_reads <= _MOST_HELD_READS
        elif producer.as_row_stage is None:
            return False
        else:
            stage.body, stage.element, added = producer.as_row_stage(node.threads)
            worth, shared = node.groups * view.layout.size <= _MOST_STAGED_READS, shared + added
        joined = replace(_without(node, "src"), stage=stage)
        if not worth or not leaves_room(joined.arguments, self._ctx.info):
            return False
        _stage(node, producer, graph)
        node.args, node.stage, node.shared = joined.args, stage, shared
        return True

    def _producer(self, node: Kernel) -> Kernel | None:
        """The per-element kernel that makes the node's `src` for it alone."""
        view = _view(node, "src")
        producer = self._writers.get(view.storage)
        scalar = node.product.arithmetic.scalar if isinstance(node, OpenProduct) else "float"
        # A split product's join belongs to that product's own choice.
        if producer is None or isinstance(producer, OpenProduct) or not producer.element_reads:
            return None
        if not _makes(producer, view, scalar):
            return None
        # It will run later than it would have, so what it reads must not change in between.
        changing = any(each.mutable for each in [view.storage, *producer.reads])
        if changing or self._uses[view.storage] != 1 or producer.writes != [view.storage]:
            return None
        joined = replace(_without(node, "src"), stage=_without(producer, "dst"))
        return producer if leaves_room(joined.arguments, self._ctx.info) else None

    def _link(self, head: OpenProduct, producer: Kernel | None) -> tuple[OpenProduct, str] | None:
        """A product of constant weights over the very rows that `head` makes, and the argument that those are."""
        first = head.product
        if varies(first.depth, first.columns) or first.batches > 1 or first.lanes != 4 or not self._ctx.chains:
            return None
        touched = head.reads + head.writes + (producer.reads if producer else [])
        for view, name in {**head.held, _view(head, "dst"): "dst"}.items():
            for tail in self._waiting[head]:
                second = tail.product
                if not _is_stageable(tail) or _view(tail, "src") != view or view.storage.mutable:
                    continue
                rest = _without(tail, "src")
                fits = second.b.is_constant and (second.rows, second.depth) == (first.rows, first.columns)
                fits = fits and second.arithmetic.scalar == first.arithmetic.scalar
                # Other groups of the head write what the tail would read from memory, or the reverse.
                clash = set(rest.reads) & set(head.writes) or any(s.mutable and s in touched for s in tail.writes)
                joined = replace(_without(head, name if self._uses[view.storage] == 1 else ""), tail=rest)
                staged = replace(_without(joined, "src"), stage=_without(producer, "dst")) if producer else joined
                if fits and not clash and all(leaves_room(k.arguments, self._ctx.info) for k in (joined, staged)):
                    return tail, name
        return None

    def _chain(self, head: OpenProduct, tail: OpenProduct, name: str) -> None:
        storage = _view(tail, "src").storage
        assert tail.variant is not None
        write_variant(self._ctx, tail, tail.variant, "tail")
        assert (head.groups, head.threads) == (tail.groups, tail.threads)
        self._uses[storage] -= 1
        if not self._uses[storage]:
            del head.args[name]
        head.tail, head.handed, head.shared = _without(tail, "src"), name, in_turn(head.shared + tail.shared)
        head.name, head.origins = f"{head.name}+{tail.name}", head.origins + tail.origins
