"""ExecuTorch's own Arm build, under qemu."""
