"""Shows a float model its calibration samples, and what it writes itself, to learn its moments."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opgap.tasks.graphs.samples import Sample
from opgap.tasks.searches.cure.simulated.simulator import Modules, Simulator
from opgap.tasks.searches.cure.tuning.moments import Moments, is_layer, moments_of, watching
from opgap.tasks.searches.cure.tuning.writing import Writer

# For each column of the widest layer, and as far as about a minute of two cores goes.
_TOKENS_PER_COLUMN, _MOST_PRODUCTS, _FEWEST_TOKENS = 8, 2e12, 1024
_MOST_SAMPLES = 128


def observe(simulator: Simulator, modules: Modules) -> tuple[dict[Node, Moments], list[Sample]]:
    """Of each layer that was reached, with the texts that were written."""
    each = {it: moments_of([*filter(is_layer, it.graph.nodes)]) for it in modules.values()}
    moments = {layer: it for own in each.values() for layer, it in own.items()}
    samples = itertools.islice(simulator.model.calibration(spares_samples=True), _MOST_SAMPLES)
    with contextlib.ExitStack() as watchers:
        for module, own in each.items():
            watchers.enter_context(watching(module, own, Moments.add))
        simulator.run(modules, samples)
    written = _write(simulator, modules, moments) if moments else []
    return {layer: it for layer, it in moments.items() if it.count}, [*written]


def _write(
    simulator: Simulator, modules: Modules, moments: Mapping[Node, Moments]
) -> Sequence[Sample]:
    """Only a decoder that takes nothing but tokens and their positions can."""
    facts, module = simulator.model.facts, next(iter(modules.values()))
    if not (facts.prompts and len(modules) == 1 and len(facts.arguments) == 2):
        return ()
    wanted = _TOKENS_PER_COLUMN * max(it.width for it in moments.values())
    wanted = min(wanted, max(int(4 * _MOST_PRODUCTS / simulator.weight_bytes), _FEWEST_TOKENS))
    if (lacking := wanted - min(it.count for it in moments.values())) <= 0:
        return ()
    samples, seen = [*simulator.model.samples(simulator.numbers)], list[tuple[Moments, Any]]()
    with torch.no_grad(), watching(module, moments, lambda *it: seen.append(it)):
        try:
            return Writer(module, facts.state, samples).write(lacking, seen, Moments.add)
        except (RuntimeError, IndexError) as error:
            # vmap cannot take every operator, and the prompts alone still calibrate.
            print(f"The model could not write its own calibration text: {error}")
            return ()
