"""Runs a module of opgap's in any environment. Usage: boot.py FIRST LAST MODULE [ARG]...

FIRST is a folder with opgap, and LAST a path with the packages that the environment lacks.
"""

import runpy
import sys


def command_for(module: str) -> list[str]:
    """In a process that was started here, starts another alike."""
    return [sys.executable, *sys.orig_argv[1:4], module]


if __name__ == "__main__":
    # This file's folder. Neither it nor the user's may shadow what torch imports.
    del sys.path[: not getattr(sys.flags, "safe_path", False)]
    first, last, module = (sys.argv.pop(1) for _ in range(3))
    sys.path[:] = filter(None, [first, *sys.path, *last.split(":")])
    runpy.run_module(module, run_name="__main__", alter_sys=True)
