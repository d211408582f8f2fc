"""A litegpu backend on wgpu. Read plugin, device, buffers, dialect and dispatch, in that order."""
