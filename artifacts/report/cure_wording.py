"""How what `opgap fix` found is put into words, the same in every place that shows it."""

from opgap.artifacts.report.schema import CellReport, Cure, Standing
from opgap.artifacts.report.wording import decibels


def headline(cell: CellReport, cure: Cure) -> str:
    tried = f"{cure.attempts} attempt(s){', before time ran out' * cure.is_out_of_time}"
    if cell.verdict == "pass":
        return f"fixed, in {tried}" if cure.changes else "it passes now, with no change"
    if cure.changes:
        return f"no cure found in {tried}. The best of them:"
    return f"no cure found: nothing helped in {tried}" if cure.attempts else "no cure applies"


def figures(cell: CellReport, cure: Cure) -> list[tuple[str, str, str]]:
    """Rows of a name, the figure before, and the figure after."""
    total = max(cell.operators.total, 1)

    def figures(it: Standing) -> dict[str, str]:
        has_run = it.verdict in ("pass", "gap")
        return {
            "verdict": it.verdict,
            "SQNR, dB": decibels(it.sqnr_db),
            "delegated": f"{it.delegated}/{total} ({it.delegated / total:.0%})" if has_run else "-",
            "latency, ms": "-" if it.latency_ms is None else f"{it.latency_ms:.3g}",
            "size, bytes": f"{it.program_bytes:,}" if it.program_bytes else "-",
        }

    before, after = figures(cure.before), figures(cell.standing)
    return [(name, before[name], after[name]) for name in before]


def proof(cell: CellReport, cure: Cure) -> str:
    proof = "The search used every sample, so give more 'inputs' to check it on others."
    if cure.unseen_samples:
        count, sqnr = len(cure.unseen_samples), decibels(cure.unseen_sqnr_db)
        proof = f"SQNR on the {count} sample(s) that the search did not use: {sqnr}."
    share = cure.quantized_weight_share
    weights = "" if share is None else f" {share:.0%} of the layers' weights are still quantized."
    return f"Verified on {cell.ran_on or 'nothing'}. {proof}{weights}"
