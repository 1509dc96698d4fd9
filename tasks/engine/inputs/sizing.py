"""Adds samples of other sizes to those of a dynamic model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opgap.artifacts.facts import Sizing
from opgap.configs.dims import Size, named_sizes, size_text
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.signature import Signature
from opgap.tasks.graphs.footprint import Footprint
from opgap.tasks.graphs.samples import Call, Sample, first_of_each_method
from opgap.tasks.graphs.sizes import awkward_sizes, extremes, resize

_MEGABYTE = 2**20
MOST_RETURNED, _MOST_COMPUTED = 32 * _MEGABYTE, 8192 * _MEGABYTE
# Where the upper bound is out of reach, a large size shows no more than a moderate one.
_SHARE_BELOW_THE_BOUND = 1 / 8
_LEAST_STEPS = 16
_HEAVY = 64 * _MEGABYTE


class Sizer:
    def __init__(self, signatures: Mapping[str, Signature], listed: Sequence[int | Size]) -> None:
        self._signatures, every = signatures, signatures.values()
        self._dims = {dim: bounds for it in every for dim, bounds in it.dims.items()}
        self._example = {dim: value for it in every for dim, value in it.example_size.items()}
        try:
            named = named_sizes(listed, self._dims)
        except ValueError as error:
            raise ModelError(f"sizes: {error}") from None
        self._listed = [{**self._example, **size} for size in named]
        self._sizes: list[Size] = []
        self._mixed: list[int] = []
        self._revisit: tuple[int, int] | None = None
        self._footprints: list[Footprint] = []
        self.added = 0

    @property
    def is_dynamic(self) -> bool:
        return bool(self._dims)

    def keep_within_bounds(self, footprints: Mapping[str, Footprint]) -> list[str]:
        """Lowers the upper bounds at which a call would take too much. Returns the warning."""
        self._footprints = [*footprints.values()]
        largest = extremes(self._dims)[0]
        if self._listed or not self._dims or self._load(largest) <= 1:
            return []
        size = largest
        while self._load(size) > _SHARE_BELOW_THE_BOUND and (less := self._halved(size)) != size:
            size = less
        self._dims = {dim: (low, size[dim]) for dim, (low, _) in self._dims.items()}
        returned, computed = (it / _MEGABYTE for it in self._bytes(largest))
        return [
            f"opgap added no size above {size_text(size)}. At {size_text(largest)}, one call"
            f" returns {returned:,.0f} MB and computes {computed:,.0f} MB. To try it, list it in"
            " 'sizes' or --sizes."
        ] * (size != largest)

    def extend(self, given: Iterable[Sample], first: int = 0) -> Iterator[Sample]:
        """The given samples, then large, small and large again, then the other sizes.

        Those are made of the given ones from `first` on.
        """
        real: dict[tuple[int, ...], Sample] = {}
        for number, sample in enumerate(given):
            self._note_size(sample)
            if number >= first:
                real.setdefault(tuple(self._sizes[-1].values()), first_of_each_method(sample))
            yield sample
        largest = max(real.values(), key=_elements)
        for size in self._wanted():
            self._sizes.append(size)
            self.added += 1
            calls = real.get(tuple(size.values()), largest)
            yield [
                Call(it.method, resize(self._signatures[it.method].arguments, it.inputs, size))
                for it in calls
            ]

    def sizing(self) -> Sizing:
        fixed = self._listed or [self._sizes[0], *extremes(self._dims)]
        added = range(len(self._sizes) - self.added, len(self._sizes))
        return Sizing(
            of_sample=tuple(self._sizes),
            traced={
                dim: at for it in self._signatures.values() for dim, at in it.traced_size.items()
            },
            fixed=tuple(_distinct(fixed)),
            revisit=self._revisit,
            mixed=tuple(self._mixed),
            heavy=tuple(at for at in added if self._bytes(self._sizes[at])[1] > _HEAVY),
        )

    def is_large(self, calls: int) -> bool:
        """Whether so many calls at each size would return or compute too much."""
        added = self._sizes[len(self._sizes) - self.added :]
        returned, computed = (sum(self._bytes(it)[at] for it in added) * calls for at in (0, 1))
        return returned > MOST_RETURNED or computed > _MOST_COMPUTED

    def _bytes(self, size: Size) -> tuple[int, int]:
        each = self._footprints
        return sum(it.returned(size) for it in each), sum(it.computed(size) for it in each)

    def _load(self, size: Size) -> float:
        returned, computed = self._bytes(size)
        return max(returned / MOST_RETURNED, computed / _MOST_COMPUTED)

    def _halved(self, size: Size) -> Size:
        """Never below the example, nor so far that no awkward size is left."""
        least = {
            dim: max(low + _LEAST_STEPS, self._example[dim]) for dim, (low, _) in self._dims.items()
        }
        return {dim: min(max(it // 2, least[dim]), it) for dim, it in size.items()}

    def _note_size(self, sample: Sample) -> None:
        where = f"sample {len(self._sizes)}"
        sizes = [self._signatures[call.method].size_of(call.inputs, where) for call in sample]
        found = {dim: value for size in reversed(sizes) for dim, value in size.items()}
        if not all(size.items() <= found.items() for size in sizes):
            self._mixed.append(len(self._sizes))
        self._sizes.append({**self._example, **found})

    def _wanted(self) -> list[Size]:
        largest, smallest = extremes(self._dims)
        mixed = [self._sizes[it] for it in self._mixed]
        others = [self._example, *mixed, *awkward_sizes(self._dims)]
        if self._listed:
            others = sorted(self._listed, key=lambda size: math.prod(size.values()))
            largest, smallest = others[-1], others[0]
        first = len(self._sizes)
        if largest == smallest:
            return [largest]
        self._revisit = first, first + 2
        tried = [size for number, size in enumerate(self._sizes) if number not in self._mixed]
        tried += largest, smallest
        return [largest, smallest, largest, *(it for it in _distinct(others) if it not in tried)]


def _elements(sample: Sample) -> int:
    return sum(tensor.numel() for call in sample for tensor in call.inputs)


def _distinct(sizes: Sequence[Size]) -> list[Size]:
    return [size for index, size in enumerate(sizes) if size not in sizes[:index]]
