"""Lowers a model, or a piece of one, to see which of the backend's passes is at fault."""

import contextlib
import math
from functools import partial
from typing import NamedTuple

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.store.searches import FaultyPass, PassesChecked, PassRun
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.lowering import only_program
from opgap.tasks.engine.execute.plainly import left_on_cpu, run_plainly, to_edge_plainly
from opgap.tasks.engine.partition.plan import follow
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.tensors import read_sequence
from opgap.tasks.searches.passes.naming import faulty_pass
from opgap.tasks.searches.passes.watching import Watch, leaving_out
from opgap.tasks.stages.loading import backend_of, converted, methods_to_lower, model_of, plan_of
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.workers.apart import Apart, Died

_LONGEST_TRIAL_SECONDS = 300
# Near the limit, rounding alone could take a piece across it.
_CLEAR_GAIN_DB = 10.0


class _Result(NamedTuple):
    level_db: float = -math.inf
    on_cpu: int = 0
    passes: tuple[PassRun, ...] = ()


def in_whole_model(stored: StoredCell, entry: str) -> PassesChecked:
    """It needs no device. Each method is followed through its first call."""
    backend, model, runs = backend_of(stored), model_of(stored), list[PassRun]()
    size, dtype = stored.partitioned.fixed_size, backend.target.casts_to
    (sample,) = model.samples(stored.exported.samples_at(size)[:1], dtype)
    for name, program in methods_to_lower(stored).items():
        own, calls = backend.for_method(name), [it.inputs for it in sample if it.method == name]
        watch = Watch(own, calls[0] if calls else model.example(name, dtype, size), stored.limit_db)
        with watch.installed():
            own.to_edge(
                program.exported, follow(own, program.exported, plan_of(stored).of_method(name))
            )
        runs += watch.runs
    return _kept(stored, entry, faulty_pass(runs, lambda name: False))


def in_piece(stored: StoredCell, entry: str, may_run: bool) -> PassesChecked:
    """Without `may_run`, this machine's runtime says nothing about the cell's device."""
    backend_of(stored)
    with Apart(_LONGEST_TRIAL_SECONDS) as apart:

        def attempt(without: str | None, runs: bool = may_run) -> _Result:
            try:
                return apart(partial(_attempt, stored, without, runs))
            except Died:
                # What it had seen of the passes has died with it.
                return attempt(None, False) if runs and not without else _Result()

        def works_without(name: str) -> bool:
            other = attempt(name)
            least_db = max(stored.limit_db, usual.level_db + _CLEAR_GAIN_DB)
            # On the CPU it would be right whatever the backend's fault is.
            return other.level_db >= least_db and other.on_cpu <= usual.on_cpu

        usual = attempt(None)
        fails = may_run and usual.level_db < stored.limit_db
        return _kept(
            stored, entry, faulty_pass(usual.passes, lambda it: fails and works_without(it))
        )


def _attempt(stored: StoredCell, without: str | None, runs: bool) -> _Result:
    backend, model, result = backend_of(stored), model_of(stored), _Result()
    samples = [*model.samples(range(stored.exported.inputs.samples), backend.target.casts_to)]
    calls = {(at, turn): it.inputs for at, own in enumerate(samples) for turn, it in enumerate(own)}
    watch = Watch(backend, calls[0, 0], stored.limit_db)
    with leaving_out(without) if without else watch.installed(), contextlib.suppress(Exception):
        edge = to_edge_plainly(backend, converted(stored, backend, None).programs[FORWARD])
        result = _Result(on_cpu=len(left_on_cpu(only_program(edge))))
        outputs = (
            zip(calls, run_plainly(backend, edge, calls.values()), strict=True) if runs else ()
        )
        with model.read(EAGER_OUTPUTS) as eager:
            # A program returns what it has written first.
            pairs = (
                pair
                for place, own in outputs
                for pair in zip(
                    [*read_sequence(eager, "output", *place)][::-1], own[::-1], strict=False
                )
            )
            result = result._replace(level_db=min(measure(*it).rank_db for it in pairs))
    return result._replace(passes=(*watch.runs,))


def _kept(stored: StoredCell, entry: str, found: FaultyPass | None) -> PassesChecked:
    with stored.store.draft() as draft:
        return stored.store.commit(draft, PassesChecked(entry=entry, faulty=found))
