"""Halves that a kernel reads two elements at a time."""

import pytest

from litegpu.plugin import Access, Binding, DataType, GlslDialect, GPUBufferDescriptor, Shader, compile_glsl


class Plain(GlslDialect):
    def header(self, shader):
        return "#version 450"


class Declaring(Plain):
    def declare(self, binding, slot):
        return f"layout(std430, {slot}) readonly buffer block {{ uvec2 {binding.name}[]; }};"


class Reading(Plain):
    def read_buffer(self, name, buffer, index):
        return f"unpack_half4({name}[{index}])"


@pytest.mark.parametrize(("dialect", "element"), [(Plain, "uvec4"), (Declaring, "uvec2"), (Reading, "uvec2")])
def test_a_dialect_with_its_own_buffers_gets_single_elements(dialect, element):
    halves = Binding("weights", GPUBufferDescriptor(DataType.FLOAT16, Access.READ, 4, in_pairs=True))
    text = dialect().program(Shader((halves,), (), "", "vec4 value = READ_BUFFER(weights, 3);", 32))
    assert f"{element} weights[]" in text
    assert compile_glsl(text)
