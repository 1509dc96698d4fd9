"""What an interpreter says of itself. Run as a script in any environment, it prints that."""

import sys

if __name__ == "__main__":
    # This file's folder, which must not shadow the standard library.
    del sys.path[: not getattr(sys.flags, "safe_path", False)]

import json
import platform
from importlib.util import find_spec

LIBRARIES = ("executorch", "torch", "torchao")


def facts() -> "tuple[str, list[str], dict[str, list[str]]]":
    """Its version, its import path, and the folders of each library, which is not imported."""
    specs = filter(None, map(find_spec, LIBRARIES))
    homes = {it.name: [*(it.submodule_search_locations or ())] for it in specs}
    return platform.python_version(), [*filter(None, sys.path)], homes


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(facts())}")
