"""Which axes and integer arguments vary: as the sweep file says, or as a .pt2 was exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from opgap.configs.dims import Bounds, Extent, Shape
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.graphs.saving import input_values

NUMBER = -1
"""In place of an axis, for the value of an integer argument."""


@dataclass(frozen=True)
class Dynamism:
    dims: dict[str, Bounds] = field(default_factory=dict)
    extents: dict[str, dict[int, Extent]] = field(default_factory=dict)
    """By argument, then by axis."""
    warnings: list[str] = field(default_factory=list)


def as_declared(
    dims: Mapping[str, Bounds], shapes: Mapping[str, Shape], leaves: Mapping[str, Any]
) -> Dynamism:
    found = Dynamism()
    for name, shape in shapes.items():
        leaf = leaves[name]
        if isinstance(shape, str) and type(leaf) is int:
            found.extents[name] = {NUMBER: Extent.parse(shape)}
            continue
        if not isinstance(leaf, torch.Tensor):
            advice = "Give it one name, not a list." if type(leaf) is int else "Make it a tensor."
            raise ModelError(f"shapes: '{name}' is a Python {type(leaf).__name__}. {advice}")
        is_like = not isinstance(shape, str) and len(shape) == leaf.dim()
        pairs = zip(shape, leaf.shape, strict=False)
        if not is_like or any(isinstance(axis, int) and axis != size for axis, size in pairs):
            raise ModelError(
                f"shapes: the example of '{name}' has shape {list(leaf.shape)}. List those"
                " numbers, with a name from 'dims' in place of each that varies."
            )
        found.extents[name] = {
            axis: Extent.parse(text) for axis, text in enumerate(shape) if isinstance(text, str)
        }
    used = {extent.dim for axes in found.extents.values() for extent in axes.values()}
    found.dims.update((dim, bounds) for dim, bounds in dims.items() if dim in used)
    return found


def as_exported(program: ExportedProgram, leaves: Mapping[str, Any], prefix: str) -> Dynamism:
    """A .pt2 keeps no names, so each dimension is called after the first axis that has it."""
    found = Dynamism()
    names: dict[Any, str] = {}
    for (name, leaf), value in zip(leaves.items(), input_values(program), strict=True):
        is_tensor = isinstance(value, torch.Tensor)
        for axis, size in enumerate(value.shape) if is_tensor else [(NUMBER, value)]:
            if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
                continue
            symbol, scale, offset = _as_line(size.node.expr, name)
            is_new = symbol not in names
            dim = names.setdefault(symbol, prefix + (f"{name}.{axis}" if is_tensor else name))
            extent = found.extents.setdefault(name, {})[axis] = Extent(dim, scale, offset)
            if is_new:
                example = extent.dim_for(leaf.shape[axis] if is_tensor else leaf)
                least = extent.dim_for(1 if is_tensor else 0)
                _note_bounds(found, dim, _range_of(program, symbol, size), least, example)
    return found


def _range_of(program: ExportedProgram, symbol: Any, size: torch.SymInt) -> Any:
    assert size.node.shape_env is not None
    return program.range_constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]


def _note_bounds(found: Dynamism, dim: str, allowed: Any, least: int, example: int) -> None:
    low = max(int(allowed.lower), least) if allowed.lower.is_Integer else least
    found.dims[dim] = low, int(allowed.upper) if allowed.upper.is_Integer else example
    if not allowed.upper.is_Integer:
        found.warnings.append(
            f"{dim} has no upper bound, so ExecuTorch plans memory for the example's {example},"
            " and nothing larger runs. Export with Dim(..., max=N)."
        )


def _as_line(expression: Any, name: str) -> tuple[Any, int, int]:
    symbol, *others = expression.free_symbols
    line = None if others else expression.as_poly(symbol)
    if line is None or line.degree() != 1:
        raise ModelError(
            f"A size of '{name}' is {expression}, which is not of the form a*n+b. Export with a"
            " named Dim for each axis that varies."
        )
    scale, offset = map(int, line.all_coeffs())
    return symbol, scale, offset


def export_spec(dynamism: Dynamism, names: Sequence[str], is_strict: bool) -> list[Any]:
    """torch.export's `dynamic_shapes` for each argument.

    A named Dim makes export prove that the graph holds for every size. A hint does not.
    """
    named = {
        dim: Dim(dim if dim.isidentifier() else f"dim{number}", min=low, max=high)
        for number, (dim, (low, high)) in enumerate(dynamism.dims.items())
    }

    def spec(axis: int, extent: Extent) -> Any:
        if axis == NUMBER or not is_strict:
            low, high = (extent.at({extent.dim: bound}) for bound in dynamism.dims[extent.dim])
            return Dim.DYNAMIC(min=low, max=high)
        scaled = named[extent.dim] * extent.scale if extent.scale != 1 else named[extent.dim]
        return scaled + extent.offset if extent.offset else scaled

    specs = []
    for name in names:
        axes = {axis: spec(axis, it) for axis, it in dynamism.extents.get(name, {}).items()}
        specs.append(axes.get(NUMBER, axes or None))
    return specs
