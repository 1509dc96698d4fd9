"""What has been done to one method's weights, as the file of a cure will have it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opgap.tasks.engine.quantize.weight_file import FORMAT, norm_of


@dataclass
class Changes:
    factors: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    """What a weight is multiplied by. Together they leave the model's outputs as they were."""
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)
    """By handle, what an operator's output is then divided by."""
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """Weights that are replaced after that."""
    steps: dict[tuple[str, str, int, int | None], Any] = field(default_factory=dict)
    """A layer's integers and scales, by its weight's name, its kind, its bits and its group."""

    def __bool__(self) -> bool:
        return bool(self.factors or self.values or self.steps)

    def content(self, original: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        names = {*(name for name, _ in self.factors), *self.values, *(it[0] for it in self.steps)}
        norms = {name: norm_of(original[name]) for name in sorted(names & original.keys())}
        return {**vars(self), "norms": norms}


def write_weights(file: Path, methods: Mapping[str, Mapping[str, Any]]) -> None:
    torch.save({"format": FORMAT, "methods": methods}, file)
