#version 430
// With a batch of 1 and up to four channels, DHWC4 is one vec4 a pixel, row by row.
layout(local_size_x = 8, local_size_y = 8) in;
layout(std430, binding = 0) writeonly buffer Frame { vec4 pixels[]; };
uniform int size;
uniform float radius;

void main() {
  ivec2 at = ivec2(gl_GlobalInvocationID.xy);
  float inside = step(distance(vec2(at) / float(size), vec2(0.5)), radius);
  pixels[at.y * size + at.x] = vec4(inside * vec3(1.0, 0.7, 0.3), 0.0);
}
