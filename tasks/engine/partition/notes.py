"""What a user should know about a plan."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opgap.artifacts.facts import Sizing
from opgap.artifacts.report.schema import Departure
from opgap.artifacts.report.wording import reason_text, short_op, sizes_text
from opgap.artifacts.tables.rows import PlanRow
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.partition.plan import Plan
from opgap.tasks.engine.partition.script_lines import partitioner_lines, script_lines

_MOST_REASONS = 2


def plan_warnings(backend: Backend, plan: Plan, sizing: Sizing | None) -> Iterator[str]:
    """`sizing` is that of a model which got a program for each size."""
    if sizing:
        yield (
            f"{backend.target.title} cannot do dynamic shapes, so it got one program for each of"
            f" the fixed sizes {sizes_text(sizing.fixed)}. Choose others with 'sizes'."
        )
    yield from (f"keep_on_cpu: no operator matches {text}." for text in plan.unmatched)
    if backend.target.delegates and all(row.partition is None for row in plan.rows):
        yield f"Nothing was delegated, so CPU kernels ran it all.{_main_reasons(plan.rows)}"


def _main_reasons(plan: Sequence[PlanRow]) -> str:
    own = [row for row in plan if row.is_own]
    rows = [row for row in own if row.rule] or [row for row in own if row.is_compute] or own
    first_with = {row.reason: row for row in reversed(rows)}
    common = Counter(row.reason for row in rows).most_common(_MOST_REASONS)
    shown = [row for row in rows if any(first_with[reason] is row for reason, _ in common)]
    return "".join(f" For {short_op(row.op)}, {reason_text(row)}." for row in shown)


def departure_of(backend: Backend, plan: Sequence[PlanRow]) -> Departure | None:
    withdrawn = [row for row in plan if row.rule]
    if backend.target.overrides:
        return Departure(
            summary="Overrides changed some operators, so this is not the stock program.",
            recipe=script_lines(backend),
        )
    if not withdrawn:
        return None
    rules = ", ".join(dict.fromkeys(str(row.rule) for row in withdrawn))
    operators = {row.debug_handle for row in withdrawn if not row.inserted}
    what = f"{len(operators)} operator(s)" if operators else "conversions"
    return Departure(
        summary=f"Rules moved {what} to the CPU ({rules}), so this is not the stock program.",
        recipe="\n".join(partitioner_lines(backend)),
    )
