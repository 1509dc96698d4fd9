"""The Vulkan delegate."""
