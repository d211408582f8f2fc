"""GLSL for OpenGL 4.3 and OpenGL ES 3.1."""

from __future__ import annotations

from litegpu.plugin import Binding, GlslDialect, GPUImage2DDescriptor, MemoryType, Shader

from . import enums as GL


def target_of(binding: Binding) -> int:
    """Each of the three targets numbers its bindings from 0."""
    if isinstance(binding.resource, GPUImage2DDescriptor):
        return GL.TEXTURE_2D
    constant = binding.resource.memory_type is MemoryType.CONSTANT
    return GL.UNIFORM_BUFFER if constant else GL.SHADER_STORAGE_BUFFER


class GlDialect(GlslDialect):
    def __init__(self, es: bool, unrolls: bool, packs_to_nearest: bool = False) -> None:
        self._es, self._unrolls, self.packs_to_nearest = es, unrolls, packs_to_nearest

    def unrolls(self, shader: Shader) -> bool:
        return self._unrolls

    def header(self, shader: Shader) -> str:
        lines = ["#version 310 es" if self._es else "#version 430"]
        if "shuffle_xor" in shader.words:
            lines.append("#extension GL_KHR_shader_subgroup_shuffle : require")
        if self._es:
            lines += ["precision highp float;", "precision highp int;"]
        return "\n".join(lines)

    def slot(self, shader: Shader, position: int) -> str:
        targets = [target_of(binding) for binding in shader.bindings]
        return f"binding = {targets[:position].count(targets[position])}"
