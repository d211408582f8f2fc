"""The plugin API: everything that a backend may import. docs/plugins.md is its manual."""

from .backend.copy import copy_bytes
from .backend.discovery import register_backend, skip_device, unregister_backend
from .backend.emitter import Emitter
from .backend.hookspecs import API_VERSION, hookimpl
from .backend.info import DeviceKind, GpuInfo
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
    Resource,
    Texture,
)
from .backend.shader import Binding, Shader, SharedArray
from .codegen.c_style import CDialect
from .codegen.dialect import Dialect
from .codegen.glsl import GlslDialect
from .codegen.spirv import compile_glsl, require_glsl_compiler
from .descriptors import Access, DataType, GPUBufferDescriptor, GPUImage2DDescriptor, MemoryType
from .errors import DeviceError, UnsupportedError
from .graph import Graph, Node, Tensor
from .kernels.toolkit.registry import Unsupported
from .ops.custom import register_op

__all__ = [
    "API_VERSION",
    "Access",
    "Adapter",
    "Backend",
    "Binding",
    "Buffer",
    "BufferView",
    "CDialect",
    "DataType",
    "Device",
    "DeviceError",
    "DeviceKind",
    "Dialect",
    "Dispatch",
    "Emitter",
    "GPUBufferDescriptor",
    "GPUImage2DDescriptor",
    "GlslDialect",
    "GpuInfo",
    "Graph",
    "Job",
    "MemoryType",
    "Node",
    "Program",
    "ProgramSource",
    "Recording",
    "Resource",
    "Shader",
    "SharedArray",
    "Tensor",
    "Texture",
    "Unsupported",
    "UnsupportedError",
    "compile_glsl",
    "copy_bytes",
    "hookimpl",
    "register_backend",
    "register_op",
    "require_glsl_compiler",
    "skip_device",
    "unregister_backend",
]
