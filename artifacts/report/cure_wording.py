"""How what `opgap fix` found is put into words, the same in every place that shows it."""

from collections.abc import Iterator

from opgap.artifacts.report.blocks import Block, Listing, Section, Text
from opgap.artifacts.report.cures import Cure, Standing
from opgap.artifacts.report.metric_wording import sentence
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import decibels, kl_text, metric_text, short_source
from opgap.configs.environments import AT


def sections(cell: CellReport) -> Iterator[Section]:
    if (cure := cell.cure) is None:
        return
    parts: list[Block] = [*map(Text, (*cure.changes, *cure.notes))]
    parts += [_front(cell, cure)] * bool(cure.front)
    if cure.changes:
        parts += (
            Listing("", ("", ">before", ">after"), _figures(cell, cure)),
            Text(_proof(cell, cure)),
        )
        files = {"Program": cell.files.program, "Its data": cell.files.program_data}
        files |= {f"Its {cure.weights_file}": cell.files.weights}
        parts += (Text(short_source(it), "verbatim", name) for name, it in files.items() if it)
        parts.append(Section("In your own export script", [Text(cure.script_lines, "code")]))
    status = Text(_headline(cell, cure), "good" if is_cured(cell, cure) else "bad")
    yield Section(cell.name, parts, status)
    if cure.sweep_lines:
        title = (
            f"In the sweep file, in place of {cell.target.removesuffix(AT + cell.environment.name)}"
        )
        yield Section(title, [Text(cure.sweep_lines, "code")])


def is_cured(cell: CellReport, cure: Cure) -> bool:
    is_too_large = cure.max_bytes and (cell.program_bytes or 0) > cure.max_bytes
    return cell.verdict == "pass" and not is_too_large


def _headline(cell: CellReport, cure: Cure) -> str:
    tried = f"{cure.attempts} attempt(s){', before time ran out' * cure.is_out_of_time}"
    tried += f", after {cure.simulated_trials} trial(s) in PyTorch" * bool(cure.simulated_trials)
    if is_cured(cell, cure):
        return f"fixed, in {tried}" if cure.changes else "it passes now, with no change"
    what = f"no cure of at most {cure.max_bytes:,} bytes" if cure.max_bytes else "no cure"
    if cure.changes:
        return f"{what} found in {tried}. The best of them:"
    is_tried = cure.attempts or cure.simulated_trials
    return (
        f"{what} found: nothing helped in {tried}"
        if is_tried
        else f"{what} found: opgap knows no change that could help here"
    )


def _figures(cell: CellReport, cure: Cure) -> list[tuple[str, str, str]]:
    """Rows of a name, the figure before, and the figure after."""
    total = max(cell.operators.total, 1)

    def figures(it: Standing) -> dict[str, str]:
        has_run = it.verdict in ("pass", "gap")
        return {
            "verdict": it.verdict,
            **{metric.name: metric_text(metric.device) for metric in it.metrics},
            **({} if it.kl is None else {"KL": kl_text(it.kl)}),
            "SQNR, dB": decibels(it.sqnr_db),
            "delegated": f"{it.delegated}/{total} ({it.delegated / total:.0%})" if has_run else "-",
            "latency, ms": _latency(it.latency_ms),
            "size, bytes": f"{it.program_bytes:,}" if it.program_bytes else "-",
        }

    before, after = figures(cure.before), figures(cell.standing)
    return [(name, before.get(name, "-"), after[name]) for name in after]


def _front(cell: CellReport, cure: Cure) -> Listing:
    name = cell.figure[0]
    rows = [
        (
            f"{it.program_bytes:,}",
            decibels(it.figure) if name.endswith("dB") else metric_text(it.figure),
            "pass" if it.passes else "gap",
            _latency(it.latency_ms),
            "lowered" if it.is_lowered else "simulated",
            it.what,
        )
        for it in cure.front
    ]
    return Listing(f"Size against {name}", (">bytes", f">{name}", "", ">ms", "how", "what"), rows)


def _proof(cell: CellReport, cure: Cure) -> str:
    proof = (
        "Calibration or the search used every sample. To check it on others, give more 'inputs',"
        " and a 'calibration' apart from them."
    )
    if cure.unseen_samples:
        found = [f"SQNR {decibels(cure.unseen_sqnr_db)} dB."]
        if (unseen := cure.unseen) and unseen.top1_agreement is not None:
            found = [f"top-1 agreement {unseen.top1_agreement:.1%}, KL {kl_text(unseen.kl)}."]
        limited = [it for it in (unseen.metrics if unseen else ()) if it.has_limit]
        found = [f"{it.name} {sentence(it)}" for it in limited] or found
        which = f"{len(cure.unseen_samples)} sample(s) that neither calibration nor the search saw"
        proof = f"On the {which}: {' '.join(found)}"
    share = cure.quantized_weight_share
    weights = "" if share is None else f" {share:.0%} of the layers' weights are still quantized."
    also = " and on the emulator" if cell.on_arm and cell.on_arm.by == "emulator" else ""
    return f"Verified on {cell.ran_on or 'nothing'}{also}. {proof}{weights}"


def _latency(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds:.3g}"
