"""What is said of a cell's calls, state and tokens, the same in every place that shows one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from opgap.artifacts.report.blocks import Listing
from opgap.artifacts.report.calls import CallReport, FreeRun
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import decibels, kl_text

_MOST_CALLS_LISTED = 10
_MOST_ROWS = 5
_DIAGNOSES = {
    "noise": "Plain quantization noise. No operator is wrong beyond rounding, and the caches are"
    " written where they should be.",
    "cache": "A cache is broken. This is not plain quantization noise.",
    "position": "The positions are wrong. This is not plain quantization noise.",
    "operator": "An operator is wrong beyond rounding. This is not plain quantization noise.",
    "export": "The exported program is already wrong, before any backend.",
    "unknown": "Neither one operator nor the rounding of all explains it.",
}


def lines(cell: CellReport) -> Iterator[tuple[str, str]]:
    """Each with its label."""
    if tokens := cell.generation:
        first = tokens.first_divergence
        free = (
            "the texts are the same" if first is None else f"token {first} is the first to differ"
        )
        yield (
            "Tokens",
            f"top-1 agreement {tokens.top1_agreement:.1%} (at least"
            f" {tokens.min_top1_agreement:.0%}), KL {kl_text(tokens.kl)} (at most"
            f" {tokens.max_kl:g}). Generating from the device's own tokens, {free}.",
        )
        if tokens.diagnosis:
            yield "Kind", _DIAGNOSES[tokens.diagnosis]
    elif calls := calls_shown(cell):
        yield "Calls", _calls_text(cell, calls)
    if cell.state:
        yield "State", _state_text(cell)
    if cell.free_runs and not tokens:
        yield (
            "Free run",
            _free_text(next((it for it in cell.free_runs if not it.matches), cell.free_runs[0])),
        )


def listings(cell: CellReport, in_full: bool) -> Iterator[Listing]:
    most = None if in_full else _MOST_ROWS
    if tokens := cell.generation:
        differing = ("-" if it.first_item is None else str(it.first_item) for it in cell.free_runs)
        texts = zip(
            tokens.prompts, tokens.reference_text, tokens.device_text, differing, strict=True
        )
        yield Listing("Texts", ("prompt", "float model", "device", ">differs at"), [*texts]).first(
            most
        )
        if layers := [it for it in tokens.layers if in_full or it.harm_kl]:
            rows = [
                (it.name, "-" if it.harm_kl is None else kl_text(it.harm_kl), _figure(it.sqnr_db))
                for it in layers
            ]
            yield Listing(
                "Layers", ("layer", ">KL with its error alone", ">output dB"), rows
            ).first(most)
    if tokens and in_full:
        positions = enumerate(tokens.by_position)
        by_position = [
            (str(at), f"{it.top1_agreement:.0%}", kl_text(it.kl)) for at, it in positions
        ]
        yield Listing("By position", (">token", ">top-1 agreement", ">KL"), by_position)
    if cell.state and in_full:
        state = [
            (
                it.name,
                it.module,
                _figure(it.sqnr_db),
                "-" if it.first_call is None else str(it.first_call),
                it.misplaced or "",
            )
            for it in cell.state
        ]
        yield Listing(
            "State", ("state", "written in", ">worst dB", ">below the limit from call", ""), state
        )


def calls_shown(cell: CellReport) -> list[CallReport]:
    """Of the sample that fails first, or else of the worst."""

    def rank(call: CallReport) -> tuple[bool, int, float]:
        level = -math.inf if call.sqnr_db is None and call.verdict == "gap" else call.sqnr_db
        return (
            call.verdict != "gap",
            call.call * (call.verdict == "gap"),
            math.inf if level is None else level,
        )

    longer = {call.sample for call in cell.calls if call.call}
    first = min((call for call in cell.calls if call.sample in longer), key=rank, default=None)
    own = (call for call in cell.calls if first and call.sample == first.sample)
    # A method may return nothing.
    return [call for call in own if call.sqnr_db is not None or call.verdict != "pass"]


def _calls_text(cell: CellReport, calls: Sequence[CallReport]) -> str:
    made = [call for call in calls if call.verdict != "not_run"]
    by_method: dict[str, list[CallReport]] = defaultdict(list)
    for call in made:
        by_method[call.method].append(call)
    figures = "; ".join(
        f"{method} " * (len(by_method) > 1) + _series(own) for method, own in by_method.items()
    )
    parts = [f"{figures} (dB by call, on sample {calls[0].sample})."]
    if wrong := next((call for call in made if call.verdict == "gap"), None):
        parts.append(
            f"It goes wrong at call {wrong.call}{f' ({wrong.method})' * (len(by_method) > 1)}."
        )
    if cell.error_grows or (wrong and cell.error_grows is False):
        trend = "grows" if cell.error_grows else "does not keep growing"
        parts.append(f"The error {trend} from call to call.")
    if len(made) < len(calls):
        parts.append(f"Calls {calls[len(made)].call} to {calls[-1].call} were not run.")
    return " ".join(parts)


def _series(calls: Sequence[CallReport]) -> str:
    """Of many, the first, the last, and those around the first gap."""
    wrong = next((at for at, call in enumerate(calls) if call.verdict == "gap"), 0)
    shown = {0, 1, 2, wrong - 1, wrong, wrong + 1, len(calls) - 1}
    is_short = len(calls) <= _MOST_CALLS_LISTED
    return ", ".join(
        _figure(call.sqnr_db) if is_short or at in shown else "..."
        for at, call in enumerate(calls)
        if is_short or {at, at - 1} & shown
    )


def _state_text(cell: CellReport) -> str:
    worst = cell.state[0]
    which = f"of {len(cell.state)}, the worst is " * (len(cell.state) > 1)
    level = _figure(worst.sqnr_db) + " dB" * _figure(worst.sqnr_db)[-1].isdigit()
    since = "" if worst.first_call is None else f", below the limit from call {worst.first_call}"
    return f"{which}'{worst.name}': {level}{f'; {worst.misplaced}' if worst.misplaced else since}."


def _free_text(run: FreeRun) -> str:
    if run.matches:
        return f"the same {run.calls} call(s) and the same result as with the float model."
    parts = [f"it fails after {run.calls} call(s): {run.problem}"] if run.problem else []
    if run.first_divergence is not None:
        parts.append(f"its calls differ from the float model's from call {run.first_divergence}")
    if run.first_item is not None and not run.problem:
        parts.append(f"it returns {run.device_result}, and the float model {run.reference_result}")
    return f"{'; '.join(parts).rstrip('.')}."


def _figure(sqnr_db: float | None) -> str:
    return "NaN/Inf" if sqnr_db is None else decibels(sqnr_db)
