"""ExecuTorch's ETRecord and ETDump: writes them, and reads a dump under opgap's handles."""
