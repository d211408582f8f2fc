"""litegpu's Vulkan backend."""
