"""Measures the steps of a user's own lowering, and puts a faulty pass among the culprits."""

import shutil
from functools import partial
from typing import Any

from opgap.artifacts.files import DEVICE, EAGER_OUTPUTS, GAPS, PICTURES, REFERENCE
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.records import Pictures
from opgap.artifacts.store.results import Compared
from opgap.artifacts.tables.tensors import TensorReader
from opgap.tasks.engine.blame.pictures import draw
from opgap.tasks.engine.blame.steps import Steps
from opgap.tasks.engine.export.exporting import narrowest_dtype
from opgap.tasks.graphs.operators import is_quantization
from opgap.tasks.graphs.state import StateLog
from opgap.tasks.graphs.tensors import read_sequence
from opgap.tasks.graphs.weights import has_integer_weights
from opgap.tasks.stages.loading import (
    backend_of,
    methods_to_lower,
    model_of,
    plan_of,
    recorded_steps_of,
    reference_of,
    verdict_of,
)
from opgap.tasks.stages.stored_cell import StoredCell

_CHANGED_GRAPH = "a change before to_edge"
_STEPS_BY_CAUSE = {
    "export": ["export"],
    "quantization": ["quantization"],
    "overflow": ["quantization", "backend"],
}


def compare_steps(stored: StoredCell, with_passes: bool) -> Compared:
    compared = stored.compared
    sample = (*compared.failing_samples, *compared.by_sample)[0]
    # Where none fails, the first call that returns anything.
    facts = stored.exported
    returning = (at for at, it in enumerate(facts.calls_of(sample)) if facts.interfaces[it].outputs)
    usual = facts.prompts.first_calls[sample] if facts.prompts else next(returning, 0)
    call = compared.first_failing_call(sample) or min(usual, len(facts.calls_of(sample)) - 1)
    steps = _measure(stored, sample, call, with_passes)
    gaps = steps.gaps(compared.verdict == "gap", facts.is_random)
    compared = compared.model_copy(update={"steps": gaps})
    accused = [*steps.culprits(sample, call)] if compared.verdict == "gap" else []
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
        and not lost.isdisjoint(_STEPS_BY_CAUSE.get(culprit.cause, ["backend"]))
    ]
    with stored.store.draft() as draft:
        for name in (GAPS, *[REFERENCE] * compared.has_reference):
            shutil.copy(stored.store.path(compared, name), draft)
        pictures = drawn.model_copy(update={"by_culprit": tuple(picture for _, picture in named)})
        (draft / PICTURES).write_text(pictures.model_dump_json())
        entry = f"gaps/{content_key(sorted(map(file_digest, draft.iterdir())))}"
        update = {
            "entry": entry,
            "culprits": tuple(culprit for culprit, _ in named),
            "has_pictures": True,
        }
        return stored.store.commit(draft, compared.model_copy(update=update))


def _measure(stored: StoredCell, sample: int, call: int, with_passes: bool) -> Steps:
    method, target = stored.exported.calls_of(sample)[call], stored.cell.target
    steps = _start(stored, sample, call)
    lowered = program = reference_of(stored)[method]
    steps.add("export", "export", program)
    if stored.partitioned.program.entry != stored.handled.entry:
        lowered = methods_to_lower(stored)[method]
        is_quantized = any(map(is_quantization, lowered.calls)) or has_integer_weights(
            lowered.exported
        )
        if is_quantized and stored.exported.reference_precision != "quantized":
            steps.add("quantization", "quantization", lowered)
        elif narrowest_dtype([lowered.exported]) != stored.exported.dtype:
            steps.add(f"the cast to {narrowest_dtype([lowered.exported])}", "quantization", lowered)
        else:
            own = stored.lowering.recorded
            steps.add((own and own.loose_passes) or _CHANGED_GRAPH, "pass", lowered)
    if with_passes:
        backend = backend_of(stored, in_float=True).for_method(method)
        plan = plan_of(stored).of_method(method)
        recorded = next(it for it in recorded_steps_of(stored).methods if it.method == method)
        steps.add_edge_steps(backend, lowered.exported, recorded, plan)
    with TensorReader(stored.store.path(stored.executed.shipped, DEVICE)) as device:
        name = target.title if stored.partitioned.partitions else "the CPU kernels"
        steps.add_device(name, [*read_sequence(device, "output", sample, call)])
    return steps


def _start(stored: StoredCell, sample: int, turn: int) -> Steps:
    model = model_of(stored)
    (calls,) = model.samples([sample])
    with model.read(REFERENCE) as reference, model.read(EAGER_OUTPUTS) as eager:
        expected = [*read_sequence(eager, "output", sample, turn)]
        log = StateLog(reference.state(sample))
    earlier: list[Any] = [
        it.inputs
        if it.method == calls[turn].method
        else {name: log.value(name, at) for name in log.written_in(at)}
        for at, it in enumerate(calls[:turn] if model.facts.state else ())
    ]
    written = model.facts.interfaces[calls[turn].method].written_inputs
    compare = partial(verdict_of(stored, stored.executed.shipped).compare, (sample, turn))
    return Steps(
        stored.operators(), earlier, calls[turn].inputs, written, expected, stored.limit_db, compare
    )
