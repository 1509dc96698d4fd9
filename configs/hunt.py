"""A hunt as it was asked for."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from opgap.configs.sweep import Cell, Sweep

MOST_MINUTES = 7 * 24 * 60
# A sweep needs a model to cross its targets with. Nothing loads it.
_NO_MODEL = "opgap.configs.hunt:hunt"


class HuntRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    sweep_file: str | None = None
    """For its targets, environments and resources."""
    targets: tuple[str, ...] = ()
    minutes: float = 10.0
    seed: int | None = None
    python: str | None = None
    store: str | None = None
    folder: Path = Field(default_factory=Path.cwd)

    def load(self) -> Sweep:
        if not 0 < self.minutes <= MOST_MINUTES:
            raise ConfigError(f"A hunt's minutes have to be above 0, and at most {MOST_MINUTES:,}.")
        given = {"targets": self.targets, "python": self.python, "folder": self.folder}
        return Request(file=self.sweep_file, models=(_NO_MODEL,), **given).load()


def why_no_hunt(cell: Cell) -> str | None:
    target = cell.target
    if target.lowered_by:
        return "A hunt lowers by a backend's own steps, and not by a recipe."
    if target.device or target.cpu or target.runs_in:
        return "A hunt runs its graphs where it lowers them. Leave out the target's 'device'."
    return None


def as_stock(cell: Cell) -> Cell:
    """Rules and overrides would hide what a hunt looks for."""
    return replace(cell, target=cell.target.as_stock())
