"""What blame starts from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opgap.artifacts.records import Replay, TensorCapture
from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.dims import Size
from opgap.configs.targets import Target
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.program import Methods
from opgap.tasks.graphs.samples import ModelData


@dataclass(frozen=True)
class Case:
    """All that the earlier stages found out about a cell."""

    name: str
    target: Target
    verdict: Judgement
    model: ModelData
    operators: Sequence[HandleRow]
    placements: dict[int, Placement]
    programs: Callable[[], tuple[Methods, Methods]]
    """Loads the float program and the target's."""
    replay: Replay
    outputs: Path
    capture: TensorCapture | None
    tensors: Path
    """The captured tensors, or else the outputs again."""
    why_no_capture: str = ""
    hiding_handles: Sequence[int] = ()
    fixed_size: Size | None = None
    is_rewritten: bool = False
    shares_state: bool = True
    unseen: Sequence[int] = ()
    """The samples that a search for this program has set aside."""
    rescaled: Mapping[int, Any] = field(default_factory=dict)
    """By handle, what a cure's weights have divided an operator's channels by."""
    processes: int = 1
    """How many may share the work."""

    @functools.cached_property
    def by_handle(self) -> dict[int, HandleRow]:
        return {row.debug_handle: row for row in self.operators}

    @functools.cached_property
    def tapped(self) -> Mapping[int, Sequence[int]]:
        """The samples to look into, each with the calls whose tensors were captured."""
        if self.capture:
            return self.capture.calls or dict.fromkeys(self.verdict.calls, (0,))
        return dict.fromkeys(self.verdict.calls, ()) if self.verdict.failing_samples else {}

    @property
    def reference(self) -> Methods:
        return self._programs[0]

    @property
    def lowered(self) -> Methods:
        return self._programs[1]

    @functools.cached_property
    def _programs(self) -> tuple[Methods, Methods]:
        return self.programs()
