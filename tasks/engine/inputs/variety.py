"""Whether the samples can tell a right program from a wrong one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opgap.artifacts.keys import digest
from opgap.artifacts.report.wording import listed
from opgap.tasks.graphs.samples import Call
from opgap.tasks.graphs.tensors import as_tensor, raw_bytes, same_values

_MOST_NAMED = 5
_SAYS_LITTLE = "so a pass says little"
_SHOW_NO_FAULT = "which can show no fault"


@dataclass
class _Output:
    is_float: bool = False
    is_uniform: bool = True
    """It has several elements, and one value in all of them so far."""
    has_numbers: bool = False
    first: torch.Tensor | None = None
    versions: set[str] = field(default_factory=set)


class Variety:
    """Is shown every call of the given samples."""

    def __init__(self, own_samples: int) -> None:
        """Any after the user's own were added, since those are constant."""
        self._own_samples = own_samples
        self._inputs: dict[int, list[str]] = defaultdict(list)
        self._is_level: dict[int, bool] = {}
        self._outputs: dict[str, _Output] = defaultdict(_Output)
        self.overflowing: str | None = None
        """An output in fp16 or bf16 that has a NaN or +Inf."""

    def add(self, sample: int, call: Call, outputs: Sequence[Any], names: Sequence[str]) -> None:
        self._inputs[sample].append(digest(map(raw_bytes, call.inputs)))
        # Later arguments are often masks and blank states, which are meant to be constant.
        watched = [*call.inputs[:1], *filter(_is_a_picture, call.inputs[1:])]
        if leading := [tensor for tensor in watched if tensor.numel() > 1]:
            is_blank = any(map(is_uniform, leading))
            self._is_level[sample] = self._is_level.get(sample, True) and is_blank
        for name, tensor in zip(names, map(as_tensor, outputs), strict=True):
            seen, flat = self._outputs[name], tensor.flatten()
            seen.first = flat[:1].clone() if seen.first is None else seen.first
            seen.is_uniform &= len(flat) > 1 and is_uniform(torch.cat([seen.first, flat]))
            seen.is_float = tensor.is_floating_point()
            seen.has_numbers |= not len(flat) or not bool(flat.isnan().all())
            is_narrow = seen.is_float and tensor.element_size() == 2
            if is_narrow and bool((flat.isnan() | flat.isposinf()).any()):
                self.overflowing = self.overflowing or name
            if len(seen.versions) < 2:
                seen.versions.add(digest([raw_bytes(tensor)]))

    def doubts(self) -> Iterator[str]:
        count, distinct = len(self._inputs), self._distinct
        blank = [str(sample) for sample, is_blank in self._is_level.items() if is_blank]
        if blank and count == self._own_samples:
            yield (
                f"The input is constant in sample {listed(blank, ', ', _MOST_NAMED)},"
                f" {_SAYS_LITTLE} there. Check how it was read."
            )
        if count > 1 and 2 * distinct <= count:
            how = "are identical" if distinct == 1 else f"are copies of only {distinct}"
            yield f"The {count} samples {how}, {_SAYS_LITTLE}. Check how they were read."
        if self.constant_outputs:
            yield self.constant_outputs
        elif names := [name for name, it in self._outputs.items() if it.is_uniform and it.is_float]:
            yield f"The output '{names[0]}' is constant, {_SAYS_LITTLE} about it."

    @property
    def constant_outputs(self) -> str | None:
        outputs, advice = self._outputs.values(), "Check its weights, or give other inputs."
        if outputs and all(it.is_uniform for it in outputs):
            return (
                f"The model returns one and the same value everywhere, {_SHOW_NO_FAULT}. {advice}"
            )
        if outputs and self._distinct > 1 and all(len(it.versions) == 1 for it in outputs):
            return f"Every sample gives the model the same outputs, {_SHOW_NO_FAULT}. {advice}"
        return None

    @property
    def why_unjudged(self) -> str | None:
        """A NaN or an infinity in the reference leaves nothing to compare there."""
        if self.overflowing:
            return (
                f"The model comes in a low precision, and its output '{self.overflowing}' has NaN"
                " or Inf in PyTorch already. To find the overflow, check the float32 model on an"
                " fp16 target."
            )
        if names := [name for name, it in self._outputs.items() if not it.has_numbers]:
            return (
                f"The model's output '{names[0]}' is all NaN in PyTorch, so there is nothing to"
                " compare. Give inputs that the model is made for."
            )
        return None

    @property
    def _distinct(self) -> int:
        return len({(*it,) for it in self._inputs.values()})


def _is_a_picture(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() == 4 and tensor.shape[1] == 3


def is_uniform(tensor: torch.Tensor) -> bool:
    """A blank picture has a value for each channel, once it is normalized."""
    readings = [tensor.reshape(1, -1)]
    if tensor.dim() > 2 and (tensor.dim() > 3 or 1 not in tensor.shape):
        readings += (tensor.movedim(at, 0).flatten(1) for at in (-3, -1) if tensor.shape[at] <= 4)
    return any(it.shape[1] > 1 and bool(same_values(it, it[:, :1]).all()) for it in readings)
