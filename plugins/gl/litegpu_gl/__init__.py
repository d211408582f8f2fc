"""litegpu's OpenGL backend."""
