"""The partition stage's Prefect task."""

from opgap.artifacts.results import Partitioned
from opgap.configs.targets import ImportedTarget
from opgap.tasks.lower.task import program_entry
from opgap.tasks.stage import Outcome, Work, stage_task
from opgap.tasks.toolchain import vendor_versions


@stage_task("partition")
def partition_task(work: Work) -> Outcome:
    """Quantizes for the target, and records what the backend's partitioner delegates and why."""
    target, exported, handled = work.cell.target, work.progress.export, work.progress.handles
    assert exported is not None
    assert handled is not None
    half = exported.half.entry if exported.half and target.casts_to_half else None
    own_rules = None
    if target.rules.custom:
        job = "opgap.tasks.partition.configured:digest_own_rules"
        own_rules = work.context.run_job(f"{work.title} (rules)", job, str, target.rules)
    options = target.lowering_options(), vendor_versions(target), own_rules
    fixed = exported.sizing.fixed if exported.sizing and not target.has_dynamic_shapes else None
    size = work.fixed_size or (fixed[0] if fixed else None)
    entry = work.entry("partition", handled.entry, half, fixed, size, *options)
    job, arguments = "opgap.tasks.partition.job:partition", [target, exported, handled, size]
    if isinstance(target, ImportedTarget):
        job, arguments = "opgap.tasks.dumps.importing:plan_from_record", arguments[:-1]
    # Partitioning is the first half of a lowering, and an edge program does not survive saving.
    goes_on = work.lowers_next and target.delegates
    sequel = program_entry(work, "shipped", entry) if goes_on else None
    return Outcome(
        *work.context.build_once(entry, work.title, job, Partitioned, *arguments, sequel=sequel)
    )
