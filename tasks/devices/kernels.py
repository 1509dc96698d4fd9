"""Which of the wheel's kernel libraries runs an operator that no delegate has taken."""

import re
from collections.abc import Iterable, Mapping

from opgap.artifacts.tables.placement import Placement
from opgap.configs.foreign_targets import ImportedDump
from opgap.configs.targets import Target

# The wheel links these in place of the portable kernels, and its runtime cannot be asked.
OPTIMIZED = frozenset(
    """
    _fft_c2r _fft_r2c _log_softmax _to_copy add bmm div elu exp gelu grid_sampler_2d le linear mm
    mul native_layer_norm sub sum where
    """.split()  # noqa: SIM905
)
_CORE = ("aten", "dim_order_ops")
_WITHOUT_KERNEL = ("executorch_prim", "et_copy", "higher_order")


def stem_of(operator: str) -> tuple[str, ...]:
    """Its namespace and name, the same for 'aten.add.Tensor' and 'aten::add.out'."""
    return (*re.split(r"::|\.", operator)[:2],)


def library_of(operator: str) -> str | None:
    """None for what the runtime does itself."""
    space, *rest = stem_of(operator)
    if not rest or space in _WITHOUT_KERNEL or rest[0].startswith("sym_"):
        return None
    if space not in _CORE:
        return "quantized" if space == "quantized_decomposed" else "custom"
    is_optimized = rest[0] in OPTIMIZED and not operator.endswith(("mode", "mode_out"))
    return "optimized" if is_optimized else "portable"


def by_library(operators: Iterable[str]) -> dict[str, tuple[str, ...]]:
    found = {name: library for name in sorted({*operators}) if (library := library_of(name))}
    return {
        library: tuple(name for name in found if found[name] == library)
        for library in sorted({*found.values()})
    }


def libraries_behind(
    target: Target, placements: Mapping[int, Placement], handles: Iterable[int]
) -> tuple[str, ...]:
    """None where the runtime is not this machine's wheel, since nothing says what it links."""
    if target.device or isinstance(target, ImportedDump):
        return ()
    return (*by_library(op for it in handles for op in placements.get(it, Placement()).cpu_ops),)


def kernel_text(libraries: Iterable[str]) -> str:
    return f"ExecuTorch's {' or '.join(libraries) or 'CPU'} kernel"
