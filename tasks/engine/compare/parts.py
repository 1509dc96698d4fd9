"""Measures each part of a joined output by itself. In the whole, a large part hides a small one."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from scipy.special import chdtri

from opgap.artifacts.files import PARTS
from opgap.tasks.graphs.gaps import Gap, measure
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import from_row

Place = tuple[int, int]
"""A sample, and one of its calls."""
Output = tuple[str, int]
"""A method, and the position among its outputs."""
Region = Callable[[Place, torch.Size], torch.Tensor | None]
"""Which elements of an output of that shape. None if it has none of them."""

_FEW_VALUES, _CHANCE = 32, 0.001
_RUINED_DB = 6.0


@dataclass(frozen=True)
class PartGaps:
    """Some elements of an output, over the calls that have them."""

    output: Output
    name: str
    region: Region
    gaps: Mapping[Place, Gap]
    values: int = 0
    """How many it has in all."""
    join: int | None = None
    """The handle of the operator that joins it with the others."""
    collapse: str | None = None
    """Of channels, how they have lost their variation."""

    def limit_db(self, limit_db: float, is_quantized: bool) -> float:
        """A few values may be small by chance, and then fall short of a scale that suits them."""
        if not (is_quantized and 0 < self.values < _FEW_VALUES):
            return limit_db
        chance_db = 10 * math.log10(self.values / chdtri(self.values, 1 - _CHANCE))
        return max(limit_db - chance_db, min(limit_db, _RUINED_DB))


class PartMaps:
    """Which part each element of a joined output belongs to."""

    def __init__(self, model: ModelData) -> None:
        self.parts = {(it.method, it.output): it.parts for it in model.layouts if it.parts}
        self._maps: dict[Output, dict[Place, torch.Tensor]] = defaultdict(dict)
        if self.parts:
            with model.read(PARTS) as reader:
                for row in reader.rows():
                    self._maps[row.method, row.output_index][row.sample, row.call] = from_row(row)

    def regions(self, output: Output) -> list[Region]:
        return [partial(self._region, output, it) for it in range(len(self.parts.get(output, ())))]

    def _region(
        self, output: Output, part: int, place: Place, shape: torch.Size
    ) -> torch.Tensor | None:
        maps = self._maps[output]
        found = maps.get(place, next(iter(maps.values()), None))
        if found is None or found.dim() != len(shape):
            return None
        fits = all(it in (1, size) for it, size in zip(found.shape, shape, strict=True))
        return (found == part).expand(shape) if fits and part in found else None


class Parts:
    """Is shown every call."""

    def __init__(self, model: ModelData) -> None:
        self._maps = PartMaps(model)
        self._gaps: dict[tuple[Output, int], dict[Place, Gap]] = defaultdict(dict)
        self._values: dict[tuple[Output, int], int] = defaultdict(int)

    def add(self, output: Output, place: Place, right: torch.Tensor, wrong: torch.Tensor) -> None:
        for number, region in enumerate(self._maps.regions(output)):
            if (chosen := region(place, right.shape)) is not None:
                self._gaps[output, number][place] = measure(right[chosen], wrong[chosen])
                self._values[output, number] += int(chosen.sum())

    def gaps(self) -> Iterator[PartGaps]:
        """One that is quiet in a call is held to its usual size. One of only zeros has none."""
        for (output, number), gaps in self._gaps.items():
            if usual := mean_power([*gaps.values()]):
                part = self._maps.parts[output][number]
                yield PartGaps(
                    output,
                    part.name,
                    self._maps.regions(output)[number],
                    {place: gap.beside(usual) for place, gap in gaps.items()},
                    self._values[output, number],
                    part.join,
                )


def mean_power(gaps: Sequence[Gap]) -> float:
    return fmean(gap.power or 0.0 for gap in gaps) if gaps else 0.0
