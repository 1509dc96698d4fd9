"""Time and size, in words."""

from collections.abc import Iterator, Sequence

from opgap.artifacts.report import wording
from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text, the_rest
from opgap.artifacts.report.costs import WITH_ITS_OPERATOR, Costs, Fallback
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.tables.rows import GapRow

_CASTS = ("_to_dim_order_copy", "_to_copy")
_NORMS = ("native_group_norm", "group_norm", "instance_norm", "batch_norm")
_MOST_MODULES_NAMED = 3
_NO_BREAKDOWN = (
    "There are no times by operator, since no profile added up to the latency. On an idle machine,"
    " 'opgap rerun --cell CELL' measures both again."
)


def costs_text(cell: CellReport, between: str = " · ") -> str:
    """As in '3.1 ms · 10.2 MB · 97% delegated'."""
    counts, parts = cell.operators, []
    if cell.latency_ms is not None:
        parts.append(f"{wording.ms_text(cell.latency_ms)} ms")
    if cell.program_bytes:
        parts.append(size_text(cell.program_bytes))
    if counts.total and cell.files.plan and cell.files.gaps:
        # Rounded down, so that 100% means all.
        pieces = f"{between}{cell.partitions} partitions" * ((cell.partitions or 0) > 1)
        parts.append(f"{counts.delegated * 100 // counts.total}% delegated{pieces}")
    return between.join(parts)


def size_text(size: int) -> str:
    unit, name = next((it for it in ((1e9, "GB"), (1e6, "MB")) if size >= it[0]), (1e3, "kB"))
    return f"{size / unit:.1f} {name}"


def timed_text(ms: float | None, costs: Costs, unit: str = "") -> str:
    """As in '0.73 (6%)'."""
    if ms is None or not costs.total_ms:
        return "-"
    return f"{wording.ms_text(ms)}{unit} ({ms / costs.total_ms:.0%})"


def sections(
    cell: CellReport,
    costs: Costs,
    operators: Sequence[GapRow],
    most: int | None,
    in_full: bool = False,
) -> Iterator[Block]:
    """In full, it has every fallback."""
    if cell.latency_ms and not costs.total_ms and (cell.ran_on == "host" or cell.files.times):
        yield Text(_NO_BREAKDOWN, "quiet")
    yield from _listings(costs, operators, most)
    if items := [_fallback(it, costs, rank) for rank, it in enumerate(costs.fallbacks, 1)]:
        most = None if in_full else most
        more = the_rest(items, most, ", which 'opgap show CELL --plan --all' lists")
        yield Section("Left on the CPU, the most expensive first", [*items[:most], *more])


def _fallback(fallback: Fallback, costs: Costs, rank: int) -> Bullet:
    """What and where it is, what it costs, why, and what to do."""
    op, node = wording.short_op(fallback.op), wording.short_op(fallback.node_op)
    what = op if op in node else f"{node} for {op}"
    what = f"cast for {op}" if node in _CASTS and fallback.is_added else what
    modules = [it or "(root)" for it in fallback.modules]
    names = wording.listed(modules, ", ", _MOST_MODULES_NAMED)
    place = f" in module{'s' * (len(modules) > 1)} {names}" * bool(modules)
    crossing = f"{fallback.border_bytes:,} bytes"
    cost = f"{crossing} cross its borders."
    if costs.total_ms and fallback.ms is not None:
        spent = f"{wording.ms_text(fallback.ms)} ms on the CPU"
        border = f". {cost}"
        if fallback.border_ms:
            converting = f"{wording.ms_text(fallback.border_ms)} ms in converting the {crossing}"
            border = f", and {converting} that cross its borders."
        cost = f"{fallback.total_ms / costs.total_ms:.0%} of the time: {spent}{border}"
    why = f"{fallback.reason} (rule {fallback.rule})" if fallback.rule else fallback.reason
    lines = [
        Text(cost),
        Text(f"{why.rstrip('.')}.", label="Why"),
        Text(advice(fallback), label="Next"),
    ]
    return Bullet(f"{fallback.nodes} × {what}{place}", Text(""), lines, rank)


def advice(fallback: Fallback) -> str:
    op, node = wording.short_op(fallback.op), wording.short_op(fallback.node_op)
    if fallback.rule:
        return "A rule took it from the delegate. Weigh this cost against the rule's reason."
    if fallback.reason == WITH_ITS_OPERATOR:
        return "It converts at the model's border. An app that passes quantized tensors spares it."
    if node in _CASTS and fallback.is_added:
        return (
            f"Lowering takes {op} apart and computes it in another dtype. Write it with operators"
            " that keep their dtype, or use another precision."
        )
    if node in _CASTS:
        return "Cast before the model or after it, so that the delegate sees one dtype."
    if "dtype" in fallback.reason:
        return "Give it float tensors of one dtype, or compute it before the model, in the app."
    if op == "scaled_dot_product_attention":
        return "Lowering takes attention apart. ExecuTorch's custom SDPA operator keeps it whole."
    if op in _NORMS:
        return (
            "A batch norm right after a convolution is folded into it and costs nothing. To keep"
            " this norm, write it as means, products and sums, which the delegate may take."
        )
    return (
        "Write it with operators that the delegate takes, or move it to the model's start or end,"
        " where it splits no partition."
    )


def _listings(costs: Costs, operators: Sequence[GapRow], most: int | None) -> Iterator[Listing]:
    by_handle = {row.debug_handle: row for row in operators}
    slowest = sorted(costs.operator_ms.items(), key=lambda it: -it[1])
    rows = [
        [str(handle), wording.operator_name(row), row.module, timed_text(ms, costs)]
        for handle, ms in slowest
        if (row := by_handle.get(handle))
    ]
    if rows:
        yield Listing("Slowest operators", (">handle", "operator", "module", ">ms"), rows).first(
            most
        )
    whole = sum(costs.module_bytes.values())
    rows = [
        [module or "(root)", f"{size:,} ({size / whole:.0%})"]
        for module, size in costs.module_bytes.items()
    ]
    if rows:
        yield Listing("Largest modules", ("module", ">bytes of weights"), rows).first(most)
