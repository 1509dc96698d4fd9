"""Adds samples of other sizes to those of a dynamic model."""

import math
from collections.abc import Iterable, Iterator, Sequence

from opgap.artifacts.records import Sizing
from opgap.configs.dims import Size, named_sizes
from opgap.tasks.engine.errors import ModelError
from opgap.tasks.engine.tracing.signature import Signature, Tensors
from opgap.tasks.graphs.sizes import extremes, resize, telling_sizes


class Sizer:
    def __init__(self, signature: Signature, listed: Sequence[int | Size]) -> None:
        try:
            named = named_sizes(listed, signature.dims)
        except ValueError as error:
            raise ModelError(f"sizes: {error}") from None
        self._signature = signature
        self._listed = [{**signature.example_size, **size} for size in named]
        self._sizes: list[Size] = []
        self._revisit: tuple[int, int] | None = None
        self.added = 0

    def extend(self, given: Iterable[Tensors]) -> Iterator[Tensors]:
        """The given samples, then large, small and large again, then the other sizes."""
        signature = self._signature
        real: dict[tuple[int, ...], Tensors] = {}
        for sample in given:
            self._sizes.append(signature.size_of(sample, f"sample {len(self._sizes)}"))
            real.setdefault(tuple(self._sizes[-1].values()), sample)
            yield sample
        largest = max(real.values(), key=_elements)
        for size in self._wanted() if signature.dims else ():
            self._sizes.append(size)
            self.added += 1
            yield real.get(tuple(size.values())) or resize(signature.arguments, largest, size)

    def sizing(self) -> Sizing | None:
        signature = self._signature
        if not signature.dims:
            return None
        fixed = self._listed or [self._sizes[0], *extremes(signature.dims)]
        return Sizing(
            of_sample=tuple(self._sizes),
            traced=signature.traced_size,
            fixed=tuple(_distinct(fixed)),
            revisit=self._revisit,
        )

    def _wanted(self) -> list[Size]:
        dims = self._signature.dims
        largest, smallest = extremes(dims)
        others = [self._signature.example_size, *telling_sizes(dims)]
        if self._listed:
            others = sorted(self._listed, key=lambda size: math.prod(size.values()))
            largest, smallest = others[-1], others[0]
        first = len(self._sizes)
        if largest == smallest:
            return [largest]
        self._revisit = first, first + 2
        tried = [*self._sizes, largest, smallest]
        return [largest, smallest, largest, *(it for it in _distinct(others) if it not in tried)]


def _elements(sample: Tensors) -> int:
    return sum(tensor.numel() for tensor in sample)


def _distinct(sizes: Sequence[Size]) -> list[Size]:
    return [size for index, size in enumerate(sizes) if size not in sizes[:index]]
