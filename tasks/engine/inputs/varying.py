"""Makes varied, valid samples for a model whose own are constant, as an example of zeros is."""

import copy
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.keys import digest
from opgap.tasks.engine.inputs.variety import is_uniform
from opgap.tasks.engine.model.eager import Eager, run_graphs, run_sample
from opgap.tasks.engine.model.signature import Signature
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.operators import CASTS, base_name, is_rearrangement
from opgap.tasks.graphs.samples import Call, Sample
from opgap.tasks.graphs.tensors import raw_bytes

_ADDED_SAMPLES = 3
Role = Literal["data", "ids", "mask", "position", "gain", "setting"]
_POSITION = re.compile(r"(^|[._])(pos|positions?|offsets?|steps?)($|[._])")
_SETTING = re.compile(r"(^|[._])(len|lens|lengths?|shapes?|sizes?)($|[._])")
_MASK = re.compile(r"masks?($|[^a-z])")
_ATTENTION = re.compile(r"att|causal|pad|src|tgt")
_FEW_IDS, _UNKNOWN_INTEGERS = 4, 100


@dataclass
class _Input:
    """One tensor argument of one method, over the user's samples."""

    name: str
    role: Role
    rows: int | None
    """Of the smallest table that it looks values up in."""
    is_constant: bool = True
    ids: frozenset[int] = frozenset()
    is_picture: bool = False
    """Of a mask, that it covers pixels and not tokens."""

    @property
    def has_to_vary(self) -> bool:
        """Token types have a table of two rows, and are mostly zero."""
        is_ids = self.role == "ids" and (self.rows or 0) > 2
        return is_ids or self.role in ("data", "gain") or self.is_picture

    def add(self, tensor: torch.Tensor) -> None:
        if self.role == "ids" and self.is_constant:
            # A few ids, such as [2, 3, 4] or the unknown token, read only a few rows of the table.
            self.ids |= {*tensor.unique()[: _FEW_IDS + 1].tolist()}
            few = min(_FEW_IDS, (self.rows or 0) // _FEW_IDS)
            self.is_constant = len(self.ids) <= max(few, 1)
        elif self.is_constant:
            is_single = tensor.numel() == 1 and tensor.item() in (0, 1)
            self.is_constant = is_single or is_uniform(tensor)


class Variation:
    def __init__(
        self,
        signatures: Mapping[str, Signature],
        programs: Mapping[str, ExportedProgram],
        given: Iterable[Sample],
    ) -> None:
        self._inputs = {name: [*_inputs(it, programs[name])] for name, it in signatures.items()}
        self._calibration = copy.deepcopy(self._inputs)
        self._is_varied = _observe(self._inputs, given)

    @property
    def constant_inputs(self) -> list[str]:
        """Those that call for more samples. Masks and positions are often meant to be constant."""
        names: list[str] = []
        for inputs in self._inputs.values():
            data = [it for it in inputs if it.has_to_vary]
            constant = [it.name for it in data if it.is_constant]
            # With several samples that differ, the user has shown what stays the same.
            names += constant if len(constant) == len(data) or not self._is_varied else ()
        return [*dict.fromkeys(names)]

    def from_calibration(self, base: Sample, calibration: Sequence[Sample]) -> list[Sample]:
        """Those are valid, and lie within the ranges that the program was made for."""
        is_varied = _observe(self._calibration, calibration)
        inputs = (it for own in self._calibration.values() for it in own if it.has_to_vary)
        # Where they differ, the user has shown what stays the same.
        if not (calibration and (is_varied or not any(it.is_constant for it in inputs))):
            return []
        step = max(len(calibration) // _ADDED_SAMPLES, 1)
        numbers = range(0, len(calibration), step)[:_ADDED_SAMPLES]
        by_method = ({it.method: it for it in calibration[at]} for at in numbers)
        return [[own.get(call.method, call) for call in base] for own in by_method]

    def drawn(self, base: Sample, is_valid: Callable[[Sample], bool]) -> Iterator[Sample]:
        """Each is the boldest that the float model takes."""
        for number in range(_ADDED_SAMPLES):
            tries = (self._draw(base, number, caution) for caution in range(4))
            if sample := next(filter(is_valid, tries), None):
                yield sample

    def _draw(self, base: Sample, number: int, caution: int) -> Sample:
        random = torch.Generator().manual_seed(number)
        return [
            Call(
                call.method,
                [
                    _varied(it, tensor, number, caution, random) if it.is_constant else tensor
                    for it, tensor in zip(self._inputs[call.method], call.inputs, strict=True)
                ],
            )
            for call in base
        ]


def validator(
    methods: Eager, programs: Mapping[str, ExportedProgram], base: Sample
) -> Callable[[Sample], bool]:
    """Whether the model and its graph take a sample, with no more NaN and Inf than for `base`."""
    modules = {name: program.module(check_guards=False) for name, program in programs.items()}

    def broken_values(sample: Sample) -> int:
        leaves = (it for returned, _ in run_sample(methods, sample, 0) for _, it in returned)
        floats = (it for it in leaves if torch.is_tensor(it) and it.is_floating_point())
        return sum(int((it.isnan() | it.isposinf()).sum()) for it in floats)

    def is_valid(sample: Sample) -> bool:
        try:
            is_finite = broken_values(sample) <= usual
            calls = (
                Call(it, lay_out(methods[it].signature.program_arguments, own))
                for it, own in sample
            )
            deque(run_graphs(modules, calls if is_finite else ()), 0)
        except Exception as error:
            print(f"The model does not take a sample that opgap made: {error}")
            return False
        return is_finite

    usual = broken_values(base)
    return is_valid


def _observe(inputs: Mapping[str, Sequence[_Input]], samples: Iterable[Sample]) -> bool:
    """Whether any two calls of a method differ."""
    first: dict[str, str] = {}
    is_varied = False
    for call in (call for sample in samples for call in sample):
        for known, tensor in zip(inputs[call.method], call.inputs, strict=True):
            known.add(tensor)
        key = "" if is_varied else digest(map(raw_bytes, call.inputs))
        is_varied = is_varied or first.setdefault(call.method, key) != key
        data = (it for own in inputs.values() for it in own if it.has_to_vary)
        if is_varied and not any(it.is_constant for it in data):
            break
    return is_varied


def _inputs(signature: Signature, program: ExportedProgram) -> Iterator[_Input]:
    count = len(signature.arguments)
    nodes = [*program.graph.find_nodes(op="placeholder")][-count:] if count else []
    tensors = [pair for pair in zip(signature.arguments, nodes, strict=True) if pair[0].dtype]
    has_arrays = any(slot.example.numel() > 1 for slot in signature.slots)
    for at, ((argument, node), slot) in enumerate(zip(tensors, signature.slots, strict=True)):
        name, example, rows = slot.name.lower(), slot.example, _rows_behind(node)
        is_whole = not (example.is_floating_point() or example.is_complex())
        role: Role = "data"
        if argument.number or (is_whole and _SETTING.search(name)):
            role = "setting"
        elif (_MASK.search(name) and len(tensors) > 1) or (at and example.dtype is torch.bool):
            role = "mask"
        elif is_whole and _POSITION.search(name):
            role = "position"
        elif is_whole and rows:
            role = "ids"
        elif has_arrays and example.numel() == 1:
            # A factor of zero would hide all that it multiplies.
            role = "setting" if is_whole or example.any() else "gain"
        is_picture = role == "mask" and example.dim() > 2 and not _ATTENTION.search(name)
        yield _Input(slot.name, role, rows, is_picture=is_picture)


def _rows_behind(node: Node) -> int | None:
    found = []
    for user in node.users:
        name = base_name(user) if user.op == "call_function" else ""
        if name.lstrip("_").startswith("embedding") and user.args[0] is not node:
            found.append(user.all_input_nodes[0].meta["val"].shape[0])
        elif name in CASTS or (is_rearrangement(user) and user.args[0] is node):
            found.append(_rows_behind(user))
    return min((it for it in found if isinstance(it, int)), default=None)


def _varied(
    known: _Input, like: torch.Tensor, number: int, caution: int, random: torch.Generator
) -> torch.Tensor:
    """With caution, masks and positions stay. With more, values keep to narrower ranges."""
    if known.role == "ids":
        return torch.randint(known.rows or 1, like.shape, generator=random).to(like.dtype)
    if known.role == "data":
        return _drawn_data(like, max(caution - 1, 0), random)
    if known.role == "gain" or (known.is_picture and not caution):
        fractions = torch.rand(like.shape, generator=random)
        return (fractions.round() if known.is_picture else 1 - fractions / 2).to(like.dtype)
    if caution or known.role == "setting" or not like.numel():
        return like
    length = like.shape[-1] if like.dim() else 1
    if known.role == "position":
        steps = torch.arange(length) if length > 1 else torch.tensor(number + 1)
        return like + steps.to(like.dtype)
    flags = (1,) if like.is_floating_point() else (0, 1)
    is_flags = like.dim() == 2 and like.flatten()[0] in flags
    if not (is_flags and number and length > 1):
        return like
    # As padding would. A mask of zeros may mark what to keep or what to hide, so it gets both.
    is_tail = torch.arange(length) >= length - max(length // 4, 1)
    keeps_head = bool(like.any()) or number % 2
    return (~is_tail if keeps_head else is_tail).expand(like.shape).to(like.dtype).clone()


def _drawn_data(like: torch.Tensor, caution: int, random: torch.Generator) -> torch.Tensor:
    if like.is_floating_point() or like.is_complex():
        size = max([1.0, *like.nan_to_num(0, 0, 0).abs().flatten()[:1].tolist()])
        if not caution:
            return (torch.randn(like.shape, generator=random) * size).to(like.dtype)
        fractions = 0.05 + 0.9 * torch.rand(like.shape, generator=random)
        return (fractions * size if caution == 1 else like + fractions / 10).to(like.dtype)
    low, high = 0, 2
    if like.dtype is not torch.bool and caution < 2:
        high = _UNKNOWN_INTEGERS // 10**caution
        if like.element_size() <= 2 and not caution:
            # Such small integers are pixels or sound, which fill their range.
            low, high = torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max + 1
    return torch.randint(low, high, like.shape, generator=random).to(like.dtype)
