"""Descriptors: what a kernel's arguments are, and what their selectors mean."""

from .addressing import Layout
from .base import GPUObjectDescriptor, SelectorError
from .buffer import BufferDescriptor
from .linear import LinearStorageType, TensorLinearDescriptor
from .resources import LONG, Access, DataType, GPUBufferDescriptor, GPUImage2DDescriptor, GPUResources, MemoryType
from .tensor import Storage, TensorDescriptor, View

__all__ = [
    "LONG",
    "Access",
    "BufferDescriptor",
    "DataType",
    "GPUBufferDescriptor",
    "GPUImage2DDescriptor",
    "GPUObjectDescriptor",
    "GPUResources",
    "Layout",
    "LinearStorageType",
    "MemoryType",
    "SelectorError",
    "Storage",
    "TensorDescriptor",
    "TensorLinearDescriptor",
    "View",
]
