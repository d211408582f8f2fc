"""Moves a per-element kernel into the one reader that stages its result in shared memory.

before:  depthwise -> tensor -> 1x1 convolution, which copies rows of the tensor to shared memory
after:   1x1 convolution, which computes those rows into shared memory
"""

from __future__ import annotations

import re

from ..backend.info import GpuInfo
from ..descriptors import TensorDescriptor
from .fuse_inplace import MARKER, within_binding_limits
from .kernel import Kernel
from .tokens import prefix_arguments
from .transformer import KernelGraph, NodeTransformation, TransformStatus

# How a kernel that stages its argument `staged` must read it.
STAGED_READ = "value_0 = args.staged.Read4(out_index);"

_ELEMENT = re.compile(r"// element\n(.*)// end of element", re.DOTALL)


class FuseStagedInput(NodeTransformation):
    def __init__(self, info: GpuInfo, graph: KernelGraph) -> None:
        self._info = info
        self._writers = {storage: kernel for kernel in graph.kernels for storage in kernel.writes}

    def apply_to_node(self, node: Kernel, graph: KernelGraph) -> TransformStatus:
        staged = node.args.get("staged")
        if not isinstance(staged, TensorDescriptor) or STAGED_READ not in node.code:
            return TransformStatus.SKIPPED
        storage = staged.view.storage
        producer = self._writers.get(storage)
        if producer is None or not producer.element_reads or producer.lanes != 4 or producer.writes != [storage]:
            return TransformStatus.DECLINED
        result, element = producer.args["dst"], _ELEMENT.search(producer.code)
        assert isinstance(result, TensorDescriptor) and element is not None
        # The producer will run later than it would have, so what it reads must not change in between.
        changing = any(each.mutable for each in [storage, *producer.reads])
        if changing or graph.uses[storage] != 1 or result.view != staged.view or result.compute_type != "float":
            return TransformStatus.DECLINED

        args = {name: arg for name, arg in node.args.items() if name != "staged"}
        args.update({f"staged_{name}": arg for name, arg in producer.args.items() if name != "dst"})
        if not within_binding_limits(args, self._info) or "args.dst." in element[1]:
            return TransformStatus.DECLINED
        node.code = node.code.replace(STAGED_READ, prefix_arguments(MARKER.sub("", element[1]), "staged_"))
        node.args, node.name = args, f"{producer.name}+{node.name}"
        node.origins = producer.origins + node.origins
        graph.removed.add(producer)
        return TransformStatus.APPLIED
