"""What is said of a cell's metrics, the same in every place that shows one."""

import textwrap
from collections.abc import Iterator

from opgap.artifacts.report.blocks import Listing
from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import decibels, limit_text, metric_text

_MOST_FLIPS, _LONGEST_NAME = 5, 80


def lines(cell: CellReport) -> Iterator[tuple[str, str]]:
    for metric in cell.metrics:
        is_partial = 0 < len(metric.judges) < len(cell.outputs)
        only = f" It judges only {', '.join(metric.judges)}." * is_partial
        yield metric.name, sentence(metric) + only
    for output in cell.outputs:
        parts = [it for it in output.checks if it.kind == "part"]
        if any(it.problem for it in parts):
            which = f" of {output.name}" * (len(cell.outputs) > 1)
            levels = [f"{it.name} {decibels(it.sqnr_db)} dB" for it in parts]
            yield f"Parts{which}", f"the whole {decibels(output.sqnr_db)} dB; {'; '.join(levels)}."
        if output.agreement is not None:
            which = f"in {output.name}, " * (len(cell.outputs) > 1)
            yield (
                "Agreement",
                f"{which}{output.agreement:.2%} of the integers are the float model's.",
            )


def sentence(metric: MetricReport) -> str:
    share = metric.percentile
    among = "on the worst of" if share == 100 else f"or better on {share:g}% of" if share else "on"
    parts = [
        f"{metric_text(metric.device)}{_range(metric.interval)} {among} {metric.samples:,}"
        f" sample(s), against {metric_text(metric.reference)} in float."
    ]
    if metric.device is not None and metric.reference is not None:
        change = metric.device - metric.reference
        signed = "+" * (change > 0) + metric_text(change)
        parts.append(f"The change is {signed}{_range(metric.change_interval)}.")
    if metric.has_limit:
        parts.append(f"It {limit_text(metric)}, so it {'holds' if metric.holds else 'fails'}.")
    if metric.why_not:
        parts.append(f"It cannot take the place of the limit in dB: {metric.why_not}.")
    elif metric.too_few_samples:
        parts.append("These are too few samples to tell for sure.")
    return " ".join(parts)


def listings(cell: CellReport, in_full: bool) -> Iterator[Listing]:
    flips = cell.flips if in_full else cell.flips[:_MOST_FLIPS]
    rows = [
        (
            str(it.sample),
            it.name if in_full else textwrap.shorten(it.name, _LONGEST_NAME, placeholder="..."),
            it.label or "-",
            it.reference or "",
            it.device or "",
        )
        for it in flips
    ]
    shown = f"{len(flips)} of " * (len(flips) < len(cell.flips))
    title = f"{shown}{len(cell.flips)} flipped answer(s)"
    if rows:
        yield Listing("Flipped answers", (">sample", title, "label", "float model", "device"), rows)


def _range(ends: tuple[float, float] | None) -> str:
    return f" (95%: {metric_text(ends[0])} to {metric_text(ends[1])})" if ends else ""
