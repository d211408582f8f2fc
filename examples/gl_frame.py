"""Keeps a frame on the GPU: a GL shader draws it, a model finds its edges, and another shader shows them.

    python examples/gl_frame.py [edges.png]

Only the last picture is read back, to be saved. In an application it would be a window's framebuffer.
"""

import sys
from typing import Any

import moderngl
import numpy as np
from PIL import Image

import litegpu
from litegpu.testing import GraphBuilder

SIZE = 256

# With a batch of 1 and up to four channels, DHWC4 is one vec4 a pixel, row by row.
DRAW = """
#version 430
layout(local_size_x = 8, local_size_y = 8) in;
layout(std430, binding = 0) writeonly buffer Frame { vec4 pixels[]; };
uniform int size;
uniform float radius;

void main() {
  ivec2 at = ivec2(gl_GlobalInvocationID.xy);
  float inside = step(distance(vec2(at) / float(size), vec2(0.5)), radius);
  pixels[at.y * size + at.x] = vec4(inside * vec3(1.0, 0.7, 0.3), 0.0);
}
"""

COVER = """
#version 430
void main() {
  gl_Position = vec4(gl_VertexID == 1 ? 3.0 : -1.0, gl_VertexID == 2 ? 3.0 : -1.0, 0.0, 1.0);
}
"""

# As float16, a pixel is two words of two halves each.
SHOW = """
#version 430
layout(std430, binding = 1) readonly buffer Edges { uvec2 pixels[]; };
uniform int size;
out vec4 colour;

void main() {
  uvec2 pixel = pixels[int(gl_FragCoord.y) * size + int(gl_FragCoord.x)];
  colour = vec4(unpackHalf2x16(pixel.x), unpackHalf2x16(pixel.y).x, 1.0);
}
"""


def edge_model() -> bytes:
    """A Laplacian of each colour. Any .tflite file with float images in and out works the same way."""
    b = GraphBuilder()
    frame = b.input(np.zeros((1, SIZE, SIZE, 3), np.float32))
    laplacian = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32).reshape(1, 3, 3, 1).repeat(3, axis=3)
    edges = b.op("DEPTHWISE_CONV_2D", frame, laplacian, np.zeros(3, np.float32), depth_multiplier=1)
    return b.build(b.op("ABS", edges))


def main(path: str = "edges.png") -> None:
    headless: dict[str, Any] = {"backend": "egl"} if sys.platform == "linux" else {}
    gl = moderngl.create_context(require=430, standalone=True, **headless)
    frame, edges = gl.buffer(reserve=SIZE * SIZE * 16), gl.buffer(reserve=SIZE * SIZE * 8)
    draw, show = gl.compute_shader(DRAW), gl.program(vertex_shader=COVER, fragment_shader=SHOW)
    draw["size"] = show["size"] = SIZE
    triangle = gl.vertex_array(show, [])
    screen = gl.simple_framebuffer((SIZE, SIZE))

    # litegpu puts back whatever it changes, so these are set once.
    screen.use()
    frame.bind_to_storage_buffer(0)
    edges.bind_to_storage_buffer(1)

    with litegpu.Interpreter(model_content=edge_model(), options=litegpu.Options(gl_context=gl)) as interpreter:
        interpreter.bind_gl_buffer(frame, interpreter.get_input_details()[0]["index"], "float32", "DHWC4")
        interpreter.bind_gl_buffer(edges, interpreter.get_output_details()[0]["index"], "float16", "DHWC4")
        interpreter.allocate_tensors()
        for radius in (0.1, 0.2, 0.3):
            draw["radius"] = radius
            draw.run(SIZE // 8, SIZE // 8)
            interpreter.invoke()
            triangle.render(vertices=3)
        report = interpreter.report

    Image.frombytes("RGB", (SIZE, SIZE), screen.read()).save(path)
    assert report.device is not None
    print(f"Saved {path}, made on {report.device.id} ({report.device.name}).", *report.notes, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:2])
