"""Who has lowered a cell. The stages and searches ask its kind what they need to know."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from opgap.artifacts.report.schema import Stage
from opgap.artifacts.store.results import Exported, OwnLowering
from opgap.configs.foreign_targets import ImportedDump
from opgap.configs.sweep import Cell
from opgap.configs.targets import PROGRAM, SCRIPT, Target


@dataclass
class Stock:
    """opgap lowers the model, by the backend's documented steps."""

    target: Target
    exported: Exported

    per_model_stages: ClassVar[tuple[Stage, ...]] = ("export", "handles")

    @property
    def recorded(self) -> OwnLowering | None:
        """The user's steps, if they take the place of the backend's."""
        return None

    @property
    def graph(self) -> OwnLowering | None:
        """What is lowered in place of the model's own graph."""
        return None

    @property
    def why_no_replay(self) -> str | None:
        return None

    @property
    def can_quantize(self) -> bool:
        """Nothing is quantized twice."""
        return self.target.is_quantized and not self.exported.is_quantized

    @property
    def can_quantize_layers(self) -> bool:
        """That takes only the float model, and no quantizer."""
        return self.can_quantize

    @property
    def quantizes(self) -> bool:
        return self.can_quantize

    @property
    def ships_as_made(self) -> bool:
        """The user's own lowering has made the program, or has failed to."""
        return False

    def of_piece(self, method: str | None, is_quantized: bool) -> dict[str, Any]:
        """What differs in the export of a piece of the model."""
        return {}


class Imported(Stock):
    """It was lowered and run elsewhere."""

    @property
    def why_no_replay(self) -> str:
        return "it was imported from an ETRecord"


class Watched(Stock):
    """The user's recipe lowers it, while opgap notes the steps."""

    per_model_stages: ClassVar[tuple[Stage, ...]] = ()

    @cached_property
    def own(self) -> OwnLowering:
        assert self.exported.own is not None
        return self.exported.own

    @property
    def recorded(self) -> OwnLowering | None:
        return None if self.own.no_replay else self.own

    @property
    def graph(self) -> OwnLowering | None:
        """To leave out the passes that made it, a fix starts from the model again, if it can."""
        can_start_again = self.own.has_quantizer or not self.target.is_quantized
        is_skipped = can_start_again and self.own.loose_passes in self.target.skip_passes
        return self.own if self.own.has_graph and not is_skipped else None

    @property
    def why_no_replay(self) -> str | None:
        return self.own.no_replay

    @property
    def can_quantize(self) -> bool:
        return self.own.has_quantizer

    @property
    def can_quantize_layers(self) -> bool:
        has_ways = bool(getattr(self.target, "layer_ways", ())) and not self.own.input_dtype
        return self.can_quantize or (has_ways and self.exported.reference_precision == "float32")

    @property
    def quantizes(self) -> bool:
        """The user's own result is kept."""
        if self.target.quantizes_only_layers:
            return self.can_quantize_layers
        return self.can_quantize and bool(self.target.overrides or not self.graph)

    @property
    def ships_as_made(self) -> bool:
        return bool((self.own.has_program or self.own.failure) and not self.target.changes)

    def of_piece(self, method: str | None, is_quantized: bool) -> dict[str, Any]:
        unmade = {"has_program": False, "has_graph": False, "failure": None, "method": method}
        return {"own": self.own.model_copy(update=unmade), "is_quantized": is_quantized}


class Scripted(Watched):
    """One run of the script makes the programs of all its cells."""

    per_model_stages = ("export",)


class Finished(Watched):
    """The user has given the .pte, and none of its steps."""


_LOWERED_BY = {None: Stock, "recipe": Watched, SCRIPT: Scripted, PROGRAM: Finished}


def kind_of(cell: Cell) -> type[Stock]:
    return (
        Imported if isinstance(cell.target, ImportedDump) else _LOWERED_BY[cell.target.lowered_by]
    )
