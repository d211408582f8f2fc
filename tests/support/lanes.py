"""A backend with `lanes_mad`. No software driver has it, so there it goes through shared memory."""

from contextlib import contextmanager
from dataclasses import replace

import litegpu
from litegpu.backend.discovery import register_backend, unregister_backend
from litegpu.testing.limited import LimitedDevice, WrapperPlugin

_EMULATION = """
shared uvec4 lefts[gl_WorkGroupSize.x];
shared uvec2 rights[gl_WorkGroupSize.x];
vec4 lanes_mad(vec4 c, uvec4 a, uint b0, uint b1) {
  uint own = gl_LocalInvocationID.x;
  barrier();
  lefts[own] = a;
  rights[own] = uvec2(b0, b1);
  barrier();
  for (uint i = 0u; i < 8u; i++) {
    uint member = i / 2u, column = own % 4u * 2u + i % 2u;
    uvec4 left = lefts[own / 4u * 4u + member];
    uvec2 right = rights[own / 32u * 32u + column * 4u + member];
    vec4 down = vec4(unpackHalf2x16(right.x), unpackHalf2x16(right.y));
    float top = dot(vec4(unpackHalf2x16(left.x), unpackHalf2x16(left.z)), down);
    float bottom = dot(vec4(unpackHalf2x16(left.y), unpackHalf2x16(left.w)), down);
    c += i % 2u == 0u ? vec4(top, 0.0f, bottom, 0.0f) : vec4(0.0f, top, 0.0f, bottom);
  }
  return RESULT;
}
"""


class _Dialect:
    def __init__(self, inner, result):
        self._inner, self._emulation = inner, _EMULATION.replace("RESULT", result)

    def program(self, shader):
        if "lanes_mad" not in shader.words:
            return self._inner.program(shader)
        # Under another name the dialect leaves it alone, and its loops stay rolled, which compiles sooner.
        renamed = replace(shader, body=shader.body.replace("lanes_mad", "emulated_mad"), outline=())
        text = self._inner.program(renamed).replace("[[unroll]]", "")
        return text.replace(") in;", ") in;" + self._emulation, 1).replace("emulated_mad", "lanes_mad")


@contextmanager
def emulated_lanes(result="c", name="lanes"):
    """Gives the backend's name. `result` may put the sums in the wrong lanes."""

    def wrap(inner, info):
        fields = {"matrix_lanes": True, "matrix_shape": info.matrix_shape or (16, 16, 16)}
        device = LimitedDevice(inner, replace(info, **fields))
        device.dialect = _Dialect(inner.dialect, result)
        return device

    register_backend(WrapperPlugin("vk", name, {"driver_version": f"lanes giving {result}"}, wrap))
    try:
        yield name
    finally:
        unregister_backend(name)


def has_lanes(backend):
    return any(device.backend == backend and device.info.matrix_lanes for device in litegpu.devices())
