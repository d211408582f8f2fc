"""litegpu's OpenCL backend."""
