"""Whether the samples can tell a right program from a wrong one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opgap.artifacts.keys import digest
from opgap.tasks.graphs.samples import Call
from opgap.tasks.graphs.tensors import as_tensor, raw_bytes

_MOST_NAMED = 5
_SAYS_LITTLE = "so a pass says little"


@dataclass
class _Output:
    is_float: bool = False
    is_level: bool = True
    """It has several elements, and one value in all of them so far."""
    first: torch.Tensor | None = None
    versions: set[str] = field(default_factory=set)


class Variety:
    """Is shown every call of the samples that the user gave."""

    def __init__(self) -> None:
        self._inputs: dict[int, list[str]] = defaultdict(list)
        self._is_level: dict[int, bool] = {}
        self._outputs: dict[str, _Output] = defaultdict(_Output)

    def add(self, sample: int, call: Call, outputs: Sequence[Any], names: Sequence[str]) -> None:
        self._inputs[sample].append(digest(map(raw_bytes, call.inputs)))
        # Later arguments are often masks and blank states, which are meant to be constant.
        watched = [*call.inputs[:1], *filter(_is_a_picture, call.inputs[1:])]
        if leading := [tensor for tensor in watched if tensor.numel() > 1]:
            is_level = any(map(_is_level, leading))
            self._is_level[sample] = self._is_level.get(sample, True) and is_level
        for name, tensor in zip(names, map(as_tensor, outputs), strict=True):
            seen, flat = self._outputs[name], tensor.flatten()
            seen.first = flat[:1].clone() if seen.first is None else seen.first
            seen.is_level &= len(flat) > 1 and _is_level(torch.cat([seen.first, flat]))
            seen.is_float = tensor.is_floating_point()
            if len(seen.versions) < 2:
                seen.versions.add(digest([raw_bytes(tensor)]))

    def doubts(self) -> Iterator[str]:
        count, distinct = len(self._inputs), len({(*it,) for it in self._inputs.values()})
        if level := [str(sample) for sample, is_level in self._is_level.items() if is_level]:
            more = f" and {len(level) - _MOST_NAMED} more" * (len(level) > _MOST_NAMED)
            which = f"sample {', '.join(level[:_MOST_NAMED])}{more}"
            yield (
                f"The input is constant in {'every sample' if len(level) == count else which},"
                f" {_SAYS_LITTLE} there. Give real inputs, and check how they were read."
            )
        if count > 1 and 2 * distinct <= count:
            how = "are identical" if distinct == 1 else f"are copies of only {distinct}"
            yield f"The {count} samples {how}, {_SAYS_LITTLE}. Check how they were read."
        outputs = self._outputs
        if outputs and all(it.is_level for it in outputs.values()):
            yield (
                f"The model returns one and the same value everywhere, {_SAYS_LITTLE}. Check its"
                " weights."
            )
        elif outputs and distinct > 1 and all(len(it.versions) == 1 for it in outputs.values()):
            yield f"Every sample gives the same outputs, {_SAYS_LITTLE}. Check the model."
        elif names := [name for name, it in outputs.items() if it.is_level and it.is_float]:
            yield f"The output '{names[0]}' is constant, {_SAYS_LITTLE} about it."


def _is_a_picture(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() == 4 and tensor.shape[1] == 3


def _is_level(tensor: torch.Tensor) -> bool:
    """A blank picture has a value for each channel, once it is normalized."""
    readings = [tensor.reshape(1, -1)]
    if tensor.dim() == 4:
        readings += (tensor.movedim(at, 0).flatten(1) for at in (1, 3) if tensor.shape[at] <= 4)
    alike = ((it == it[:, :1]) | (it.isnan() & it[:, :1].isnan()) for it in readings)
    return any(it.shape[1] > 1 and bool(it.all()) for it in alike)
