"""A hunt, told once for the terminal, Prefect and its folder."""

from collections.abc import Iterator, Sequence

from opgap.artifacts.hunts.findings import Finding
from opgap.artifacts.hunts.folder import Hunt, Hunted
from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text

_COUNTS = ("delegated", "right", "wrong", "crash", "unsupported")
_LEGEND = (
    "Each number counts the graphs in which the operator read such a tensor. A failure counts only"
    " for the operators that it needs, and may need several together. Unsupported: the CPU kernels"
    " say that they lack it. What is not listed was not tried."
)


def count_text(hunt: Hunt) -> str:
    graphs = sum(it.graphs for it in hunt.targets)
    news = f"{len(hunt.new)} new, {len(hunt.fixed)} fixed"
    return f"{len(hunt.findings)} fault(s) in {graphs:,} graphs, {news}"


def finding_text(finding: Finding) -> str:
    where = f" in {finding.pass_name}" * bool(finding.pass_name)
    return f"{finding.title} {'is wrong' if finding.kind == 'wrong' else 'crashes'}{where}"


def sections(hunt: Hunt) -> Iterator[Block]:
    for title, own in {
        "New": [it for it in hunt.findings if it.id in hunt.new],
        "Fixed": [*hunt.fixed],
        "Still there": [it for it in hunt.findings if it.id not in hunt.new],
    }.items():
        if own:
            yield Section(title, [*map(_bullet, sorted(own, key=lambda it: (it.backend, it.kind)))])
    headings = "target", "ExecuTorch", "ran on", ">graphs", ">lowerings"
    yield Listing("", headings, [*map(_row, hunt.targets)])
    for it in hunt.targets:
        if it.not_run_reason:
            yield Text(it.not_run_reason, "idle", f"{it.target} did not run")
        if it.unexplained:
            said = f"{it.unexplained} failure(s) on {it.target} could not be repeated or reduced."
            yield Text(said, "quiet")
    if doubtful := "; ".join(f"{it.title} on {it.backend}" for it in hunt.unconfirmed):
        yield Text(f"No script could confirm these, so they are no findings: {doubtful}.", "quiet")
    yield from (Text(it, "warning", "Warning") for it in hunt.warnings)
    yield Text(hunt.support_table, "verbatim", "Support table")
    yield Text(f"Hunt {hunt.run}, seed {hunt.seed}: {count_text(hunt)}.", "strong")


def _bullet(finding: Finding) -> Bullet:
    failing = ", ".join(release for release, fails in finding.fails_in.items() if fails)
    facts = [f"Met {finding.count} time(s), first on {finding.target} in hunt {finding.first_run}."]
    facts += [f"It fails in {failing}."] * bool(failing)
    facts += [f"It is fixed in {finding.fixed_in}."] * bool(finding.fixed_in)
    lines = [*[Text(finding.said)] * bool(finding.said), Text(" ".join(facts), "quiet")]
    return Bullet(
        f"{finding.backend}:",
        Text(f" {finding_text(finding)}"),
        [*lines, Text(finding.repro, "code")],
    )


def _row(it: Hunted) -> list[str]:
    return [
        it.target,
        it.environment.executorch or "",
        it.ran_on or "",
        f"{it.graphs:,}",
        f"{it.lowerings:,}",
    ]


def support_sections(targets: Sequence[Hunted]) -> Iterator[Block]:
    yield Text(_LEGEND)
    for target in (it for it in targets if it.support):
        rows = [
            [it.op, it.dtype, it.layout, *(str(getattr(it, name) or "") for name in _COUNTS)]
            for it in target.support
        ]
        title = f"{target.target} in ExecuTorch {target.environment.executorch}"
        yield Section(title, [Listing("", ["operator", "dtype", "layout", *_COUNTS], rows)])
