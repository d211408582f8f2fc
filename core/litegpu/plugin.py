"""The plugin API: everything that a backend may import. docs/plugins.md is its manual."""

from .backend.copy import copy_bytes
from .backend.discovery import register_backend, unregister_backend
from .backend.hookspecs import API_VERSION, hookimpl
from .backend.info import GpuInfo
from .backend.interfaces import (
    Adapter,
    Backend,
    Buffer,
    BufferView,
    Device,
    Dispatch,
    Job,
    Program,
    ProgramSource,
    Recording,
    Texture,
)
from .codegen.dialect import Binding, Dialect, Shader, SharedArray
from .codegen.glsl import GlslDialect
from .codegen.spirv import compile_glsl
from .descriptors import Access, DataType, GPUBufferDescriptor, GPUImage2DDescriptor, MemoryType
from .errors import DeviceError

__all__ = [
    "API_VERSION",
    "Access",
    "Adapter",
    "Backend",
    "Binding",
    "Buffer",
    "BufferView",
    "DataType",
    "Device",
    "DeviceError",
    "Dialect",
    "Dispatch",
    "GPUBufferDescriptor",
    "GPUImage2DDescriptor",
    "GlslDialect",
    "GpuInfo",
    "Job",
    "MemoryType",
    "Program",
    "ProgramSource",
    "Recording",
    "Shader",
    "SharedArray",
    "Texture",
    "compile_glsl",
    "copy_bytes",
    "hookimpl",
    "register_backend",
    "unregister_backend",
]
