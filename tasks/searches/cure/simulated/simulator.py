"""Runs the samples of a search through a simulated model: to judge it, or to find what harms it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils.flop_counter import FlopCounterMode

from opgap.artifacts.facts import TOKENS
from opgap.artifacts.files import CALIBRATION, EAGER_OUTPUTS
from opgap.configs.metrics import Criteria
from opgap.tasks.engine.compare.judging import Pairs, judge_outputs
from opgap.tasks.engine.compare.parts import PartMaps
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.engine.export.decisions import floats_behind
from opgap.tasks.engine.export.fingerprint import weights
from opgap.tasks.engine.model.eager import run_graphs
from opgap.tasks.graphs.operators import results_of
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.samples import Call, ModelData, Sample
from opgap.tasks.graphs.saving import computed_outputs
from opgap.tasks.graphs.state import buffers_of, tie_state, values_restored
from opgap.tasks.graphs.tensors import as_tensor, read_sequence

Modules = Mapping[str, GraphModule]
Results = Mapping[int, Sequence[Sequence[torch.Tensor]]]
"""By sample and call."""
# About ten seconds of two cores.
_MOST_FLOPS_PER_TRIAL = 1.2e12
_MOST_SAMPLES, _MOST_SCORED_SAMPLES, _FEWEST_SAMPLES = 24, 1024, 2
_MOST_PROBED_SAMPLES, _MOST_PROBED_TEXTS, _MOST_PROBED_CALLS = 8, 16, 16


class Simulator:
    def __init__(
        self,
        programs: Mapping[str, ExportedProgram],
        model: ModelData,
        criteria: Criteria,
        allowed: Sequence[int],
    ) -> None:
        self.programs, self.model, self._criteria = programs, model, criteria
        facts, in_float = model.facts, self.float_modules()
        self._parts = PartMaps(model)
        self._computed = {name: computed_outputs(it) for name, it in programs.items()}
        with FlopCounterMode(display=False) as counter:
            [*self._outputs(in_float, self._sample(allowed[0]))]
        is_scored = bool(model.scoring)
        self.flops_per_sample = counter.get_total_flops() or 1
        affordable = int(_MOST_FLOPS_PER_TRIAL / self.flops_per_sample)
        most = max(
            min(affordable, _MOST_SCORED_SAMPLES if is_scored else _MOST_SAMPLES), _FEWEST_SAMPLES
        )
        self.numbers = _spread(allowed, most)
        """Calibration samples count down from -1. They have no labels, and are no prompts."""
        spare = 0 if is_scored or facts.prompts else most - len(self.numbers)
        others = range(-1, -1 - min(spare, facts.inputs.calibration_samples), -1)
        more = [it for it in others if facts.calls_of(~it, CALIBRATION) == facts.calls_of(0)]
        self._in_float = {it: [*self._outputs(in_float, self._sample(it))] for it in more}
        self.numbers += more

    @property
    def weight_bytes(self) -> int:
        """In float, with a weight that has two names counted once. A program holds no state."""
        tensors = (tensor for it in self.programs.values() for tensor in weights(it))
        held = (it.state_dict | it.constants for it in self.programs.values())
        state = {own[it].data_ptr() for own in held for it in self.model.facts.state if it in own}
        return sum(
            {it.data_ptr(): it.nbytes for it in tensors if it.data_ptr() not in state}.values()
        )

    def float_modules(self) -> dict[str, GraphModule]:
        modules = {name: it.module(check_guards=False) for name, it in self.programs.items()}
        for module in modules.values():
            module.requires_grad_(False)
            # Its checks would refuse a whole text in one call.
            vars(module)["validate_inputs"] = False
            for node in module.graph.find_nodes(
                op="call_function", target=torch.ops.aten._assert_scalar.default
            ):
                module.graph.erase_node(node)
            module.recompile()
            # As they are loaded they are views, which cannot be cut off from a gradient.
            for name in buffers_of(module).keys() & {*self.model.facts.state}:
                owner, _, own = name.rpartition(".")
                setattr(module.get_submodule(owner), own, module.get_buffer(name).clone())
        return modules

    def outputs(self, modules: Modules) -> Results:
        return {it: [*self._outputs(modules, self._sample(it))] for it in self.numbers}

    def judge(self, results: Results, gain: float = 1.0) -> Judgement:
        """With their errors made `gain` times as large."""
        with self.model.read(EAGER_OUTPUTS) as eager:

            def pairs(number: int) -> Pairs:
                for turn, outputs in enumerate(results[number]):
                    known = self._in_float.get(number)
                    right = known[turn] if known else read_sequence(eager, "output", number, turn)
                    yield right, [*map(partial(_amplified, gain), right, outputs)]

            return judge_outputs(self.model, ((it, pairs(it)) for it in results), self._criteria)

    def run(self, modules: Modules, samples: Iterator[Sample]) -> None:
        for sample in samples:
            [*self._outputs(modules, sample)]

    def probe(self, modules: Modules, written: Sequence[Sample] = ()) -> None:
        """Sends a random gradient back from the outputs of a few samples, for the modules' hooks.

        An error times its gradient, squared, is on average the share of the limit that it uses up.
        """
        noise, deciding = torch.Generator().manual_seed(0), list[torch.Tensor]()

        def keep(value: torch.Tensor) -> None:
            deciding.append(value)

        keepers = [node for it in modules.values() for node in _keep_deciding_floats(it, keep)]
        state = tie_state(modules.values(), self.model.facts.state).values()
        # With these, autograd lets a later operator write into a tensor that it has saved.
        saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda it: it)
        own = [(it, self._sample(it)) for it in _spread(self.numbers, _MOST_PROBED_SAMPLES)]
        own += ((self.numbers[0], it) for it in written[: _MOST_PROBED_TEXTS - len(own)])
        for number, sample in counted(own, "probe"):
            calls = self._joined(sample)
            probed = _spread(range(len(calls)), _MOST_PROBED_CALLS)
            with values_restored(state), saving:
                for turn, (call, lengths) in enumerate(calls):
                    with torch.set_grad_enabled(turn in probed):
                        outputs = [*self._in_parts(call, number, turn, modules), *deciding]
                        # What it predicts inside the prompt is never judged.
                        outputs[0] = outputs[0][:, lengths[0] - 1 :] if lengths else outputs[0]
                        seeds = [self._seed(call, it, noise) for it in outputs if it.requires_grad]
                        torch.autograd.backward(seeds)
                    deciding.clear()
                    for buffer in state:
                        buffer.detach_()
        for node in keepers:
            node.graph.erase_node(node)
        for module in modules.values():
            module.recompile()

    def _in_parts(
        self, call: Call, number: int, turn: int, modules: Modules
    ) -> Iterator[torch.Tensor]:
        """The call's outputs, and each part of a joined one, which has a limit of its own."""
        for index, output in enumerate(self._call(modules[call.method], call.method, *call.inputs)):
            regions = self._parts.regions((call.method, index))
            chosen = (region((number, turn), output.shape) for region in regions)
            yield from (output, *(output[it] for it in chosen if it is not None))

    def _seed(self, call: Call, output: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        prompts, values = self.model.facts.prompts, output.detach()
        draw = torch.randn(values.shape, generator=noise)
        if prompts and call.method == prompts.decoder:
            # Its covariance is the Fisher information, whose quadratic form is twice the KL.
            chances = values.softmax(-1)
            draw = draw * chances.sqrt()
            draw = draw - chances * draw.sum(-1, keepdim=True)
            allowed = 2 * values[..., 0].numel() * max(self._criteria.tokens.max_kl, 1e-9)
        else:
            power = float(values[values.isfinite()].square().sum()) or 1.0
            allowed = power * 10 ** (-self._criteria.limit_db / 10)
        return (output * draw).nansum() / math.sqrt(allowed)

    def _sample(self, number: int) -> Sample:
        samples = (
            self.model.samples([~number], table=CALIBRATION)
            if number < 0
            else self.model.samples([number])
        )
        return next(samples)

    def _outputs(self, modules: Modules, sample: Sample) -> Iterator[list[torch.Tensor]]:
        """Each call's."""
        state, calls = tie_state(modules.values(), self.model.facts.state), self._joined(sample)
        methods = {name: partial(self._call, modules[name], name) for name in modules}
        results = run_graphs(methods, (call for call, _ in calls), state.values())
        for returned, (_, lengths) in zip(results, calls, strict=True):
            outputs = [it.clone() for it in returned]
            yield from ([it] for it in outputs[0].split(lengths, 1)) if lengths else [outputs]

    def _call(self, module: GraphModule, method: str, *given: Any) -> list[torch.Tensor]:
        inputs = copy.deepcopy(given)
        returned = module(*inputs)
        written = self.model.facts.interfaces[method].written_inputs
        outputs = [
            *(returned[at] for at in self._computed[method]),
            *(inputs[at] for at in written),
        ]
        return [it if isinstance(it, torch.Tensor) else as_tensor(it) for it in outputs]

    def _joined(self, sample: Sample) -> list[tuple[Call, list[int]]]:
        """A decoder's tokens are known beforehand, so one call can take all. With their lengths."""
        facts, calls = self.model.facts, []
        for method, run in itertools.groupby(sample, lambda call: call.method):
            is_decoder = facts.prompts and method == facts.prompts.decoder
            if not (is_decoder and facts.interfaces[method].traced.get(TOKENS)):
                calls += [(call, list[int]()) for call in run]
                continue
            ids, positions, *others = zip(*(call.inputs for call in run), strict=True)
            inputs = torch.cat(ids, 1), torch.cat(positions), *(same[0] for same in others)
            calls.append((Call(method, inputs), [*map(len, positions)]))
        return calls


def _keep_deciding_floats(module: GraphModule, keep: Callable[[Any], None]) -> list[Node]:
    """An integer output has no gradient, but the floats that decide it do."""
    results, added = [it for it in results_of(module.graph) if isinstance(it, Node)], []
    for node in dict.fromkeys(it for result in results for it in floats_behind(result)):
        if node not in results:
            with module.graph.inserting_after(node):
                added.append(module.graph.call_function(keep, (node,)))
    module.recompile()
    return added


def _amplified(gain: float, right: torch.Tensor, wrong: torch.Tensor) -> torch.Tensor:
    if gain == 1 or not right.is_floating_point() or right.shape != wrong.shape:
        return wrong
    return torch.where(right == wrong, wrong, right + gain * (wrong - right))


def _spread(numbers: Sequence[int], most: int) -> list[int]:
    count = min(most, len(numbers))
    return [numbers[at * len(numbers) // count] for at in range(count)]
