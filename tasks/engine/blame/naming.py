"""Makes a culprit of some operators."""

from collections.abc import Mapping, Sequence
from typing import Any

from opgap.artifacts.report.schema import Cause, Culprit
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.targets import FORWARD


def culprit_of(
    operators: Mapping[int, HandleRow],
    handles: Sequence[int],
    cause: Cause,
    finding: str,
    advice: str,
    sample: int,
    effect_db: float | None = None,
    **details: Any,
) -> Culprit:
    rows = [operators[handle] for handle in handles]
    return Culprit(
        handles=tuple(handles),
        ops=tuple(row.op for row in rows),
        modules=tuple(dict.fromkeys(row.module for row in rows)),
        source=next((row.source for row in rows if row.source), ""),
        cause=cause,
        effect_sqnr_db=None if effect_db is None else round(effect_db, 2),
        sample=sample,
        finding=finding,
        advice=advice,
        method=rows[-1].method if rows else FORWARD,
        **details,
    )
