"""Measures the steps of a user's own lowering, and puts a faulty pass among the culprits."""

import shutil

from opgap.artifacts.files import DEVICE, EAGER_OUTPUTS, GAPS, PICTURES
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.records import Pictures
from opgap.artifacts.store.results import Compared
from opgap.artifacts.tables.tensors import TensorReader
from opgap.tasks.engine.blame.pictures import draw
from opgap.tasks.engine.blame.steps import Steps
from opgap.tasks.graphs.operators import is_quantization
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tensors import read_sequence
from opgap.tasks.stages.loading import (
    backend_of,
    load_program,
    model_of,
    plan_of,
    program_to_lower,
    trail_of,
)
from opgap.tasks.stages.stored_cell import StoredCell

_CHANGED_GRAPH = "a change before to_edge"


def compare_steps(stored: StoredCell, with_passes: bool) -> Compared:
    compared = stored.compared
    sample = (*compared.failing_samples, *compared.by_sample)[0]
    steps = _measure(stored, sample, with_passes)
    gaps = steps.gaps(is_failing=compared.verdict == "gap")
    compared = compared.model_copy(update={"steps": gaps})
    accused = [*steps.culprits(sample)] if compared.verdict == "gap" else []
    if not accused:
        return compared
    # The taps blame the backend for whatever a pass did.
    blamed = {handle for culprit, _ in accused for handle in culprit.handles}
    lost = {step.kind for step in gaps if step.lost_them}
    drawn = Pictures.model_validate_json(stored.store.path(compared, PICTURES).read_bytes())
    named = [(culprit, change and draw(change)) for culprit, change in accused] + [
        (culprit, picture)
        for culprit, picture in zip(compared.culprits, drawn.by_culprit, strict=False)
        if blamed.isdisjoint(culprit.handles)
        and (culprit.cause if culprit.cause in ("export", "quantization") else "backend") in lost
    ]
    with stored.store.draft() as draft:
        shutil.copy(stored.store.path(compared, GAPS), draft)
        pictures = Pictures(by_culprit=tuple(picture for _, picture in named))
        (draft / PICTURES).write_text(pictures.model_dump_json())
        entry = f"gaps/{content_key(sorted(map(file_digest, draft.iterdir())))}"
        update = {
            "entry": entry,
            "culprits": tuple(culprit for culprit, _ in named),
            "has_pictures": True,
        }
        return stored.store.commit(draft, compared.model_copy(update=update))


def _measure(stored: StoredCell, sample: int, with_passes: bool) -> Steps:
    model, trail, target = model_of(stored), trail_of(stored), stored.cell.target
    with model.read(EAGER_OUTPUTS) as eager:
        expected = [*read_sequence(eager, "output", sample)]
    steps = Steps(stored.operators(), model.first_inputs(sample), expected, stored.limit_db)
    lowered = program = Program(load_program(stored, stored.handled))
    steps.add("export", "export", program)
    if stored.partitioned.program.entry != stored.handled.entry:
        lowered = program_to_lower(stored)
        if any(map(is_quantization, lowered.calls)) and not stored.exported.is_quantized:
            steps.add("quantization", "quantization", lowered)
        else:
            own = stored.exported.own
            steps.add((own and own.loose_passes) or _CHANGED_GRAPH, "pass", lowered)
    if with_passes:
        steps.add_edge_steps(backend_of(stored), lowered.exported, trail, plan_of(stored))
    with TensorReader(stored.store.path(stored.executed.shipped, DEVICE)) as device:
        name = target.title if stored.partitioned.partitions else "the portable kernels"
        steps.add_device(name, [*read_sequence(device, "output", sample)])
    return steps
