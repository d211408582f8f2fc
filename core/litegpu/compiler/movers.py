"""The kernel that copies one array on the device to another, perhaps of another width."""

from __future__ import annotations

import numpy as np

from ..backend.info import GpuInfo
from ..backend.shader import Shader
from ..codegen.selectors import resolve
from ..descriptors import DataType, Storage, TensorDescriptor, View
from ..graph import Tensor
from ..kernels.toolkit.context import Lowering
from ..kernels.toolkit.template import ceil_div
from .guarding import make_conditional


def mover(
    info: GpuInfo, count: int, source: np.dtype, target: np.dtype, only_on_failure: bool = False
) -> tuple[Shader, list[int], int]:
    """For `count` values: a shader, what it binds (0 the source, 1 the target, 2 the error flag), and its groups."""
    ctx, words = Lowering(info), np.dtype(np.int32)

    def placed(size: int, stored: DataType, dtype: np.dtype) -> Tensor:
        view = View.whole(Storage("moved", size, stored))
        return ctx.alias(Tensor("moved", (size,), dtype), (size,), view)

    # Both buffers hold whole vectors.
    size, body, lanes = ceil_div(count * target.itemsize, 16) * 4, "value_0 = args.src.Read4(out_index);", 4
    if source.itemsize == target.itemsize:
        src = dst = None
    elif target.itemsize == 1:
        src, dst, lanes = (
            placed(ceil_div(count, 4) * 4, DataType.INT32, words),
            placed(ceil_div(count, 4), DataType.INT32, words),
            1,
        )
        body = (
            "ivec4 v = args.src.Read4(out_index * 4);\n"
            "value_0 = int(uint(v.x & 255) | uint(v.y & 255) << 8 | uint(v.z & 255) << 16 | uint(v.w & 255) << 24);"
        )
    else:
        src = placed(size, DataType.INT8 if source == np.int8 else DataType.UINT8, target)
        dst = placed(size, DataType.FLOAT32 if target.kind == "f" else DataType.INT32, target)
    src, dst = (each or placed(size, DataType.INT32, words) for each in (src, dst))
    kernel = ctx.emit_per_element("move", body, {"src": ctx.read(src), "dst": ctx.write(dst)}, lanes)
    storages = [ctx.views[src].storage, ctx.views[dst].storage, ctx.flag().view.storage]
    if only_on_failure:
        make_conditional(kernel, storages[2], on_failure=True)
    shader, descriptors = resolve(kernel, info.max_work_groups)
    roles = [storages.index(each.view.storage) for each in descriptors if isinstance(each, TensorDescriptor)]
    return shader, roles, kernel.groups
