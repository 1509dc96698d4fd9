"""Errors inside a program whose outputs pass, which other inputs or a phone would let out."""

from collections.abc import Iterator

import torch

from opgap.tasks.engine.blame.effects import ByCall, Finding, Suspect, try_alone
from opgap.tasks.engine.compare.evidence import CallTensors
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement, is_within_input_rounding
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.operators import arguments, base_name, producer

_MOST_TRIED = 10
_RANKINGS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue", "median")


def hidden_faults(
    sample_tensors: SampleTensors, measured: ByCall, verdict: Judgement, tried: set[Group]
) -> Iterator[Finding]:
    """Each group is tried once over all samples, and is then added to `tried`."""
    for call, groups in measured.items():
        for group, it in groups.items():
            if group in tried or len(tried) >= _MOST_TRIED:
                continue
            is_fault = _misses_limit(sample_tensors.at(call), group, it, verdict.criteria.limit_db)
            is_fault = is_fault and not _reads_unwritten_state(sample_tensors, call, group)
            if is_fault or it.overflow:
                tried.add(group)
                suspect = Suspect(group, it, sample_tensors.number, is_fault, (call,))
                found = try_alone(sample_tensors, verdict, suspect)
                # x86 may carry fp16 in float32, so an overflow counts by what it would do.
                if is_fault or found.fails_alone:
                    yield found


def _misses_limit(tensors: CallTensors, group: Group, own: Measurement, limit_db: float) -> bool:
    if not (own.is_fault and own.local.problem(limit_db)) or group.is_random:
        return False
    is_rounding = is_within_input_rounding(tensors, group, own.local)
    return not (is_rounding or _breaks_a_tie(tensors, group))


def _reads_unwritten_state(sample_tensors: SampleTensors, call: int, group: Group) -> bool:
    """ExecuTorch leaves a new cache unset. That is no kernel's fault, and a mask hides it."""
    names = sample_tensors.at(call).evidence.target.buffer_names
    read = {names.get(node) for node in group.reads}.intersection(sample_tensors.facts.state)
    earlier = (
        sample_tensors.facts.interfaces[it].written_buffers for it in sample_tensors.methods[:call]
    )
    return bool(read.difference(*earlier))


def _breaks_a_tie(tensors: CallTensors, group: Group) -> bool:
    """It gives other indices than PyTorch, and they point at the same values."""
    node = producer(group.node)[0]
    name = base_name(node) if node.op == "call_function" else ""
    if group.dtype.is_floating_point or not (name in _RANKINGS or "max_pool" in name):
        return False
    values, change = tensors.in_target(tensors.device_value).value, tensors.local(group)
    source, axis = values(node.all_input_nodes[0]), arguments(node).get("dim")
    indices = [change.right, change.wrong]
    if "max_pool" in name:
        axes = 3 if "3d" in name else 2
        source, axis, indices = source.flatten(-axes), -1, [it.flatten(-axes) for it in indices]
    elif axis is None:
        source, axis, indices = source.flatten(), 0, [it.flatten() for it in indices]
    try:
        wide = (it if it.dim() == source.dim() else it.unsqueeze(axis) for it in indices)
        return torch.equal(*(source.gather(axis, it.long()) for it in wide))
    except (RuntimeError, IndexError):
        return False
