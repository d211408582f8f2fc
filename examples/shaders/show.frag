#version 430
// As float16, a pixel is two words of two halves each.
layout(std430, binding = 1) readonly buffer Edges { uvec2 pixels[]; };
uniform int size;
out vec4 colour;

void main() {
  uvec2 pixel = pixels[int(gl_FragCoord.y) * size + int(gl_FragCoord.x)];
  colour = vec4(unpackHalf2x16(pixel.x), unpackHalf2x16(pixel.y).x, 1.0);
}
