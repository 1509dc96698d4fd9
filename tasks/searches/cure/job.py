"""The work of a search for a cure."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch.export import ExportedProgram

from opgap.artifacts.files import WATCHED_PROGRAM, WEIGHTS_FILE
from opgap.artifacts.keys import file_digest
from opgap.artifacts.store.local import Stored
from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import HALF
from opgap.tasks.backends.base import load_backend
from opgap.tasks.engine.handles.resolution import mark_by_origin
from opgap.tasks.engine.partition.script_lines import script_lines
from opgap.tasks.engine.partition.standalone import without_opgap
from opgap.tasks.graphs.layers import has_only_plain_layers
from opgap.tasks.graphs.operators import arguments, call_nodes, is_dequantize
from opgap.tasks.searches.cure.changes import Move, amend
from opgap.tasks.searches.cure.flags import flags_for, flags_of
from opgap.tasks.searches.cure.plan import Candidate, Goal, Proposal
from opgap.tasks.searches.cure.simulated.by_layer import ByLayer
from opgap.tasks.searches.cure.simulated.by_quantizer import ByQuantizer
from opgap.tasks.searches.cure.simulated.simulator import Simulator
from opgap.tasks.searches.cure.simulated.trials import Trials
from opgap.tasks.searches.cure.tuning.changes import Changes, write_weights
from opgap.tasks.searches.cure.ways import with_weights
from opgap.tasks.stages.loading import backend_of, load_programs, model_of
from opgap.tasks.stages.stored_cell import StoredCell

# With less of its weights in other operators than this, a model is one of linear layers.
_MOSTLY_LAYERS = 0.3
# On small operators, threads mostly wait for each other.
_FLOPS_WORTH_THREADS = 2e9
_FOUR_BIT_STEPS = 16


def lines_for_script(stored: StoredCell, target: BackendTarget) -> tuple[str, dict[str, str]]:
    """With the files that they import, by name."""
    backend = load_backend(target, is_dynamic=stored.exported.is_symbolic)
    is_by_layer = target.quantizes_only_layers and not stored.lowering.can_quantize
    programs = load_programs(stored, stored.exported).values() if is_by_layer else ()
    uses_torchao = is_by_layer and all(map(has_only_plain_layers, programs))
    lines = script_lines(backend, uses_torchao)
    if uses_torchao and (flags := flags_for(stored.cell.model, target)):
        lines = (
            f"# In place of its flags for quantization, give the exporter: {flags}\n"
            "# That was not verified, and rounds a little differently. Check it again, or use:\n"
            f"{lines}"
        )
    if target.precision != stored.cell.target.precision:
        how = "Export model.half()" if target.casts_to else "Turn on the backend's fp16"
        lines = (
            f"# Leave out the quantizer. {how}, as for {target.backend}-{HALF}.\n{lines}".strip()
        )
    return without_opgap(lines, backend, stored.operators())


def simulate(stored: StoredCell, goal: Goal) -> Proposal:
    backend, programs = backend_of(stored), load_programs(stored, stored.exported)
    target, rows = backend.target, stored.operators()
    for name, program in programs.items():
        mark_by_origin(program, [row for row in rows if row.method == name])
    simulator = Simulator(programs, model_of(stored), stored.criteria, goal.samples)
    torch.set_num_threads(goal.threads if simulator.flops_per_sample > _FLOPS_WORTH_THREADS else 1)
    trials = Trials(simulator, goal, len(rows), HALF in target.uses)
    operators = {row.debug_handle: row for row in rows}
    has_quantizer = stored.lowering.can_quantize
    by_layer = ByLayer(
        trials, amend(target, goal.taken, operators, (), False), has_quantizer, _bits_of(stored)
    )
    searches: list[Callable[[], list[Candidate]]] = []
    if target.layer_ways and by_layer.least_bytes < math.inf:
        flags = flags_of(stored.cell.model)
        searches += [partial(by_layer.search_alike, flags)] * bool(flags) + [by_layer.search]
    if target.is_calibrated and has_quantizer:
        backend.target = amend(target, goal.taken, operators, (), False)
        by_quantizer = ByQuantizer(trials, backend, operators)
        is_first = by_layer.least_bytes - trials.overhead > _MOSTLY_LAYERS * simulator.weight_bytes
        searches.insert(0 if is_first else len(searches), by_quantizer.search)
    found: list[list[Candidate]] = []
    for search in searches:
        found.append(search())
        if found[-1][0].passes and found[-1][0].size <= trials.most_bytes:
            break

    def rank(own: list[Candidate]) -> tuple[bool, bool, float]:
        return own[0].size <= trials.most_bytes, own[0].passes, own[0].level_db

    chosen = max(found, key=rank, default=[])
    half = trials.untried([Move(HALF, ())], simulator.weight_bytes // 2)
    halves = [half] * (HALF in target.uses and half.size <= (goal.max_bytes or math.inf))
    is_hopeful = chosen and chosen[0].passes
    to_lower = (
        [*chosen, *halves] if is_hopeful else [*halves, *chosen[: None if goal.max_bytes else 1]]
    )
    tuned = {move for it in to_lower for move in it.moves} & trials.weights.keys()
    kept = {move: _store_weights(stored, programs, trials.weights[move]) for move in tuned}
    to_lower = [replace(it, moves=tuple(kept.get(own, own) for own in it.moves)) for it in to_lower]
    return Proposal(to_lower, trials.made, trials.notes)


def _bits_of(stored: StoredCell) -> int:
    """Of its narrowest weights. A script's precision is int8, whatever it has given them."""
    if not (own := stored.lowering.graph):
        return 8 if stored.cell.target.is_calibrated else 4
    programs = load_programs(stored, own, WATCHED_PROGRAM).values()
    nodes = (node for it in programs for node in call_nodes(it.graph_module))
    tops = (arguments(it).get("quant_max") for it in nodes if is_dequantize(it))
    return 4 if any(top and top < _FOUR_BIT_STEPS for top in tops) else 8


def _store_weights(
    stored: StoredCell, programs: Mapping[str, ExportedProgram], changes: Mapping[str, Changes]
) -> Move:
    with stored.store.draft() as draft:
        methods = {name: it.content(programs[name].state_dict) for name, it in changes.items()}
        write_weights(draft / WEIGHTS_FILE, methods)
        entry = f"weights/{file_digest(draft / WEIGHTS_FILE)}"
        return Move(with_weights(stored.store.commit(draft, Stored(entry=entry)).entry), ())
