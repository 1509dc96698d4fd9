"""A model as its source gives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL.Image import Image
from torch.export import ExportedProgram

from opgap.configs.dims import Bounds, Shape
from opgap.configs.methods import Drive
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.model.items import Item


@dataclass(frozen=True)
class LoadedModel:
    """One method."""

    model: torch.nn.Module | ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    example_is_random: bool = False
    prepare_image: Callable[[Image], torch.Tensor] | None = None
    """The model's own preprocessing, from a picture to a CHW tensor."""
    tokenizer: Any = None
    warnings: tuple[str, ...] = ()
    shaped_like: dict[str, str] = field(default_factory=dict)
    """Arguments that have another's shape, unless the sweep file gives them their own."""
    feature_extractor: Any = None
    """A speech model's, which takes a waveform."""
    eager: torch.nn.Module | None = None
    """What an exported `model` came from, if that is known."""
    calibration: Sequence[Any] = ()
    """The args and kwargs with which the user's own script calibrated it."""
    dims: dict[str, Bounds] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    """With `dims`, where the source knows them itself."""
    classes: Sequence[Sequence[str]] = ()
    """Of a classifier, the names that each of its outputs goes by."""
    why_unjudged: str | None = None
    """Why it is not the model that was asked for, so that no program of it can pass."""


@dataclass(frozen=True)
class LoadedApp:
    """All of a model's methods, and the loops that call them. Each loop makes a sample."""

    methods: dict[str, LoadedModel]
    drives: Sequence[Drive] = ()
    calibration_drives: Sequence[Drive] = ()
    prompts: Sequence[Item] = ()
    """Of a model that generates, what each drive starts from. They return their tokens."""
    decoder: str = FORWARD
    """Of such a model, the method that returns logits."""

    @classmethod
    def of(cls, loaded: LoadedModel) -> "LoadedApp":
        return cls({FORWARD: loaded})
