"""Device memory: buffers, textures, and the mapped staging that data crosses on its way."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from litegpu.plugin import Buffer, Texture, copy_bytes

from .api import NULL, check, fetch, ffi, new, vk
from .commands import ANY_WORK, HOST, TRANSFER, Commands, Stage
from .context import Context, Fence, Handles

_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT

# The properties of a memory type for each purpose, best first.
HOST_MEMORY = (_MAPPED | _CACHED, _MAPPED)
# The host writes straight into the card, so its copy and the crossing of the bus are one pass. Reads crawl.
_WINDOW = _LOCAL | _MAPPED

_USAGE = (
    vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
)
_FORMATS = {"float32": vk.VK_FORMAT_R32G32B32A32_SFLOAT, "float16": vk.VK_FORMAT_R16G16B16A16_SFLOAT}
_COURIER_BYTES = 4 << 20
_NO_BYTES = np.empty(0, np.uint8)


def _offers(context: Context, flags: int) -> bool:
    return any(kind.propertyFlags & flags == flags for kind in context.physical.memory.memoryTypes)


def _device_memory(context: Context) -> int:
    return _LOCAL if _offers(context, _LOCAL) else 0


def _buffer_memory(context: Context) -> Sequence[int]:
    """An integrated GPU's memory is the host's. Only Intel's also share its cache, and lose nothing by using it."""
    info, own = context.physical.info, _device_memory(context)
    if info.kind != "integrated":
        return (own,)
    return (own | _MAPPED | _CACHED, own | _MAPPED, own)[0 if info.vendor == "Intel" else 1 :]


def _constants_memory(context: Context) -> Sequence[int]:
    """The window, if it spans all of the card's memory, as it does with a resizable BAR."""
    kinds = context.physical.memory.memoryTypes
    heaps = [
        next((k.heapIndex for k in kinds if k.propertyFlags & flags == flags), None) for flags in (_LOCAL, _WINDOW)
    ]
    whole = heaps[0] == heaps[1] and context.physical.info.kind != "integrated"
    return (*[_WINDOW] * whole, *_buffer_memory(context))


def upload_memory(context: Context, size: int) -> Sequence[int]:
    """Preferences for staging that the host only writes. A small window, often 256 MB, is used sparingly."""
    memory = context.physical.memory
    roomy = any(
        kind.propertyFlags & _WINDOW == _WINDOW and memory.memoryHeaps[kind.heapIndex].size >= 64 * size
        for kind in memory.memoryTypes
    )
    return (_WINDOW, *HOST_MEMORY) if roomy and context.physical.info.kind == "discrete" else HOST_MEMORY


def allocate_memory(handles: Handles, needs: Any, preferences: Sequence[int], external: Any = NULL) -> tuple[Any, int]:
    """Takes the first preference that there is room for. Returns the memory and its properties."""
    device, offered = handles.context.device, handles.context.physical.memory
    memory, result = ffi.new("VkDeviceMemory*"), vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
    for flags in preferences:
        suitable = [
            index
            for index, kind in enumerate(offered.memoryTypes)
            if needs.memoryTypeBits >> index & 1
            and kind.propertyFlags & flags == flags
            and needs.size <= offered.memoryHeaps[kind.heapIndex].size
        ]
        if suitable:
            # Drivers list the types with the fewest other properties first.
            request = new("MemoryAllocateInfo", pNext=external, allocationSize=needs.size, memoryTypeIndex=suitable[0])
            result = vk.vkAllocateMemory(device, request, NULL, memory)
            if result == vk.VK_SUCCESS:
                break
    check(result, f"allocate {needs.size} bytes")
    return handles.adopt(vk.vkFreeMemory, memory[0]), offered.memoryTypes[suitable[0]].propertyFlags


def _create_buffer(
    handles: Handles, size: int, preferences: Sequence[int], exported: int = 0, **fields: Any
) -> tuple[Any, Any, int]:
    """`exported` has the kinds of handle that other APIs may ask for."""
    device = handles.context.device
    external, export = (
        new(name, handleTypes=exported) if exported else NULL
        for name in ("ExternalMemoryBufferCreateInfo", "ExportMemoryAllocateInfo")
    )
    buffer = handles.create("Buffer", pNext=external, size=max(size, 4), usage=_USAGE, **fields)
    needs = fetch("MemoryRequirements", vk.vkGetBufferMemoryRequirements, device, buffer)
    memory, properties = allocate_memory(handles, needs, preferences, export)
    check(vk.vkBindBufferMemory(device, buffer, memory, 0), "bind a buffer's memory")
    return buffer, memory, properties


def _map(context: Context, memory: Any, size: int) -> np.ndarray:
    address = ffi.new("void**")
    check(vk.vkMapMemory(context.device, memory, 0, max(size, 4), 0, address), "map memory")
    return np.frombuffer(ffi.buffer(address[0], size), np.uint8)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class Staging:
    """A buffer that the host sees as `bytes`, until `handles` is released."""

    def __init__(self, handles: Handles, size: int, preferences: Sequence[int] = HOST_MEMORY) -> None:
        self.handle, memory, properties = _create_buffer(handles, size, preferences)
        self.on_card = properties & preferences[0] == _WINDOW
        self.bytes = _map(handles.context, memory, size)


def relay_buffer(handles: Handles, size: int) -> Any:
    """Device memory that both the kernels' queue and the transfer queues may use."""
    families = sorted({family for family, _ in handles.context.physical.queues})
    sharing = {
        "sharingMode": vk.VK_SHARING_MODE_CONCURRENT,
        "queueFamilyIndexCount": len(families),
        "pQueueFamilyIndices": families,
    }
    return _create_buffer(handles, size, [_device_memory(handles.context)], **sharing if len(families) > 1 else {})[0]


class Courier:
    """Does the work that is no part of a recording. Data crosses in pieces, through one staging buffer."""

    def __init__(self, context: Context) -> None:
        self.context = context
        handles = Handles(context)
        self._staging = Staging(handles, _COURIER_BYTES)
        self._commands, self._fence = Commands(handles), Fence(handles)
        self._lock = threading.RLock()

    @contextmanager
    def run(self) -> Iterator[Commands]:
        """Runs the commands written in the block, after all submitted work, and waits for them."""
        with self._lock:
            self._fence.prepare()
            self._commands.begin()
            yield self._commands
            try:
                self._fence.submit([self._commands.finish()])
                self._fence.wait()
            finally:
                # Even if interrupted, the caller is about to free what these commands touch.
                self._fence.settle()

    def write(self, buffer: Any, offset: int, data: np.ndarray) -> None:
        for start in range(0, len(data), _COURIER_BYTES):
            piece = data[start : start + _COURIER_BYTES]
            with self.run() as commands:
                copy_bytes(self._staging.bytes, piece)
                commands.copy(self._staging.handle, 0, buffer, offset + start, len(piece))

    def read(self, buffer: Any, offset: int, out: np.ndarray) -> None:
        for start in range(0, len(out), _COURIER_BYTES):
            piece = out[start : start + _COURIER_BYTES]
            with self._lock:
                with self.run() as commands:
                    commands.copy(buffer, offset + start, self._staging.handle, 0, len(piece))
                    commands.barrier(TRANSFER, HOST)
                copy_bytes(piece, self._staging.bytes)


class VulkanBuffer(Buffer):
    def __init__(self, courier: Courier, size: int, exported: int = 0, constant: bool = False) -> None:
        self.size = size
        self._courier = courier
        context = courier.context
        self._handles = Handles(context)
        with self._handles.released_on_error():
            preferences = (_constants_memory if constant else _buffer_memory)(context)
            self.handle, self.memory, properties = _create_buffer(self._handles, size, preferences, exported)
            mappable = properties & _MAPPED == _MAPPED
            # No job uses it before it is written, so threads write it side by side, and need no helpers.
            self._unguarded = constant and mappable
            # The host can write `bytes`, and can read them as quickly as it could a staging buffer.
            self.host_writes = context.physical.info.kind == "integrated" and mappable
            self.host_reads = self.host_writes and (bool(properties & _CACHED) or not _offers(context, HOST_MEMORY[0]))
            self.bytes = _map(context, self.memory, size) if self.host_writes or self._unguarded else _NO_BYTES

    def write(self, offset: int, data: np.ndarray) -> None:
        if not data.size:
            return
        self.view(offset, data.nbytes)
        if self._unguarded:
            self.bytes[offset : offset + data.nbytes] = _bytes_of(data)
        elif self.host_writes:
            with self._courier.context.alone():
                copy_bytes(self.bytes[offset:], _bytes_of(data))
        else:
            self._courier.write(self.handle, offset, _bytes_of(data))

    def read(self, offset: int, out: np.ndarray) -> None:
        if out.size:
            self.view(offset, out.nbytes)
            self._courier.read(self.handle, offset, _bytes_of(out))

    def release(self) -> None:
        self.bytes = _NO_BYTES
        self._handles.release()


class VulkanTexture(Texture):
    def __init__(self, courier: Courier, texels: np.ndarray) -> None:
        context = courier.context
        height, width, _ = texels.shape
        extent, texel_format = (width, height, 1), _FORMATS[texels.dtype.name]
        self._range = {"aspectMask": vk.VK_IMAGE_ASPECT_COLOR_BIT, "levelCount": 1, "layerCount": 1}
        self._handles = handles = Handles(context)
        with handles.released_on_error():
            self._image = handles.create(
                "Image",
                imageType=vk.VK_IMAGE_TYPE_2D,
                format=texel_format,
                extent=extent,
                mipLevels=1,
                arrayLayers=1,
                samples=vk.VK_SAMPLE_COUNT_1_BIT,
                usage=vk.VK_IMAGE_USAGE_SAMPLED_BIT | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT,
            )
            needs = fetch("MemoryRequirements", vk.vkGetImageMemoryRequirements, context.device, self._image)
            memory, _ = allocate_memory(handles, needs, [_device_memory(context)])
            check(vk.vkBindImageMemory(context.device, self._image, memory, 0), "bind a texture's memory")
            self.view = handles.create(
                "ImageView",
                image=self._image,
                viewType=vk.VK_IMAGE_VIEW_TYPE_2D,
                format=texel_format,
                subresourceRange=self._range,
            )
            self._fill(courier, texels, extent)

    def _fill(self, courier: Courier, texels: np.ndarray, extent: tuple[int, int, int]) -> None:
        writable = vk.VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL
        layers = {"aspectMask": vk.VK_IMAGE_ASPECT_COLOR_BIT, "layerCount": 1}
        region = new("BufferImageCopy", imageSubresource=layers, imageExtent=extent)
        with Handles(courier.context) as handles, courier.run() as commands:
            staging = Staging(handles, texels.nbytes)
            copy_bytes(staging.bytes, _bytes_of(texels))
            self._change_layout(commands, vk.VK_IMAGE_LAYOUT_UNDEFINED, writable, TRANSFER)
            vk.vkCmdCopyBufferToImage(commands.handle, staging.handle, self._image, writable, 1, region)
            self._change_layout(commands, writable, vk.VK_IMAGE_LAYOUT_SHADER_READ_ONLY_OPTIMAL, ANY_WORK)

    def _change_layout(self, commands: Commands, old: int, layout: int, user: Stage) -> None:
        barrier = new(
            "ImageMemoryBarrier",
            srcAccessMask=TRANSFER.writes,
            dstAccessMask=user.reads | user.writes,
            oldLayout=old,
            newLayout=layout,
            image=self._image,
            subresourceRange=self._range,
        )
        vk.vkCmdPipelineBarrier(commands.handle, TRANSFER.mask, user.mask, 0, 0, NULL, 0, NULL, 1, barrier)

    def release(self) -> None:
        self._handles.release()
