"""Which libraries a script and the workers can import once for both."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source
from opgap.tasks.workers.starters import may_fork
from opgap.tasks.workers.toolchain import Toolchain

# What the workers need of what each of these imports anyway.
_BRINGS = {
    "executorch.exir": "executorch.exir",
    "executorch.backends": "executorch.exir",
    "torchao": "torchao",
    **dict.fromkeys(("torch", "torchaudio", "torchvision", "timm"), "torch"),
}
# It makes no difference to torch whether these come before it.
_NEUTRAL = {*sys.stdlib_module_names, "executorch", "numpy", "PIL", "transformers"}
# A GPU's driver does not survive a fork, and an import may start it.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def shared_imports(model: ModelConfig, toolchain: Toolchain) -> list[str]:
    """Only those that come before any code of the user's, which might set them up."""
    source, shared = Source.parse(model.source), list[str]()
    has_gpu = any(Path(it).exists() for it in _GPU_DEVICES)
    has_gpu |= "xpu" in toolchain.versions.get("torch", "")
    if source.module or source.command or has_gpu or not may_fork():
        return []
    for name in _leading_imports(Path(model.import_path, source.location)):
        known = [it for prefix, it in _BRINGS.items() if f"{name}.".startswith(f"{prefix}.")]
        if not known and name.partition(".")[0] not in _NEUTRAL:
            break
        shared += known
    return [*dict.fromkeys(shared)]


def _leading_imports(script: Path) -> Iterator[str]:
    try:
        statements = ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return  # Python says what is wrong, if the script's own does not take it either.
    for statement in statements:
        match statement:
            case ast.Import(names):
                yield from (it.name for it in names)
            case ast.ImportFrom(module, names, level=0):
                yield from (f"{module}.{it.name}" for it in names)
            case ast.Expr(ast.Constant()):
                pass
            case _:
                return
