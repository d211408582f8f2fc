"""The base of dialects in which a kernel is a C function with a parameter for each binding: OpenCL C, CUDA, Metal."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from ..backend.shader import Binding, Shader, SharedArray
from ..descriptors import DataType, GPUBufferDescriptor
from .dialect import Dialect

_PROGRAM = """\
{functions}
{signature}({parameters}) {{
{declarations}
{body}
}}
"""


class CDialect(Dialect):
    """A subclass gives the signature, the parameters, shared arrays, and the access to halves."""

    words: Mapping[str, str] = {
        "vec4": "float4",
        "ivec4": "int4",
        "uvec4": "uint4",
        "abs": "fabs",
        "roundEven": "rint",
        "inversesqrt": "rsqrt",
    }
    # Definitions that a program gets if it calls them; one may call those before it. It must have `pack_half2`.
    helpers: Mapping[str, str] = {}

    @abstractmethod
    def signature(self, shader: Shader) -> str:
        """What stands before the kernel's parameters: its attributes, its type and its name."""

    @abstractmethod
    def parameter(self, binding: Binding) -> str:
        """Declares a pointer or an image of the binding's name."""

    @abstractmethod
    def shared_array(self, array: SharedArray) -> str:
        """A declaration, which passes through `words`."""

    @abstractmethod
    def read_halves(self, name: str, buffer: GPUBufferDescriptor, index: str) -> str:
        """As `read_buffer`, for a buffer of halves."""

    @abstractmethod
    def write_halves(self, name: str, buffer: GPUBufferDescriptor, index: str, value: str) -> str:
        """As `write_buffer`, for four halves."""

    def prologue(self, shader: Shader) -> Sequence[str]:
        """Statements that come before the body."""
        return ()

    def program(self, shader: Shader) -> str:
        functions, body = self.translate(shader.functions, shader), self.translate(shader.body, shader)
        for name, source in reversed(list(self.helpers.items())):
            if f"{name}(" in functions + body:
                functions = f"{source}\n{functions}"
        shared = self.translate("\n".join(map(self.shared_array, shader.shared)), shader)
        return _PROGRAM.format(
            functions=functions,
            signature=self.signature(shader),
            parameters=", ".join(map(self.parameter, shader.bindings)),
            declarations="\n".join([shared, *self.prologue(shader)]),
            body=body,
        )

    def read_buffer(self, name: str, buffer: GPUBufferDescriptor, index: str) -> str:
        return self.read_halves(name, buffer, index) if buffer.data_type is DataType.FLOAT16 else f"{name}[{index}]"

    def write_buffer(self, name: str, buffer: GPUBufferDescriptor, index: str, value: str) -> str:
        if buffer.data_type is DataType.FLOAT16:
            return self.write_halves(name, buffer, index, value)
        return f"{name}[{index}] = {value}"

    def construct(self, type_name: str, args: Sequence[str]) -> str:
        return f"(({type_name})({', '.join(args)}))"
