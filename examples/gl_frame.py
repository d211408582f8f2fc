"""Keeps a frame on the GPU: a GL shader draws it, a model finds its edges, and another shader shows them."""

import sys
from pathlib import Path
from typing import Any

import moderngl
import numpy as np
from PIL import Image

import litegpu
from litegpu.testing import GraphBuilder

SIZE, b, laplacian = 256, GraphBuilder(), np.tile(np.reshape([0.0, 1, 0, 1, -4, 1, 0, 1, 0], (1, 3, 3, 1)), 3)
edge_map = b.op("DEPTHWISE_CONV_2D", b.input(np.zeros((1, SIZE, SIZE, 3))), laplacian, np.zeros(3), depth_multiplier=1)
model = b.build(b.op("ABS", edge_map))  # Any .tflite file with float images in and out works the same way.

headless: dict[str, Any] = {"backend": "egl"} if sys.platform == "linux" else {}
gl = moderngl.create_context(require=430, standalone=True, **headless)
shaders = {file.stem: file.read_text() for file in Path(__file__).with_name("shaders").iterdir()}
draw, show = gl.compute_shader(shaders["disc"]), gl.program(shaders["cover"], shaders["show"])
draw["size"] = show["size"] = SIZE
frame, edges = gl.buffer(reserve=SIZE * SIZE * 16), gl.buffer(reserve=SIZE * SIZE * 8)
triangle, screen = gl.vertex_array(show, []), gl.simple_framebuffer((SIZE, SIZE))
screen.use()  # litegpu puts back whatever it changes, so these three are set once.
frame.bind_to_storage_buffer(0)
edges.bind_to_storage_buffer(1)

with litegpu.Interpreter(model_content=model, options=litegpu.Options(gl_context=gl)) as interpreter:
    interpreter.bind_gl_buffer(frame, interpreter.get_input_details()[0]["index"], "float32", "DHWC4")
    interpreter.bind_gl_buffer(edges, interpreter.get_output_details()[0]["index"], "float16", "DHWC4")
    interpreter.allocate_tensors()
    for radius in (0.1, 0.2, 0.3):
        draw["radius"] = radius
        draw.run(SIZE // 8, SIZE // 8)
        interpreter.invoke()
        triangle.render(vertices=3)
    print("Made on", interpreter.report.device and interpreter.report.device.id, *interpreter.report.notes)
Image.frombytes("RGB", (SIZE, SIZE), screen.read()).save(sys.argv[1] if sys.argv[1:] else "edges.png")
