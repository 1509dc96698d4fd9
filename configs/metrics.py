"""What a sweep file says about a model's metrics, and about the columns of its tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from typing_extensions import Self

from opgap.configs.precisions import Precision, TokenLimits
from opgap.configs.schema import Count, Name, Settings, as_list, choose, folder_of, problem
from opgap.configs.sources import function_source

MIN_AGREEMENT = 0.95
Figure = Annotated[float, Field(allow_inf_nan=False)]


class BuiltIn(NamedTuple):
    is_share: bool
    """It lies between 0 and 1."""
    lower_is_better: bool = False
    needs_labels: bool = False
    takes_labels: bool = False
    reads_boxes: bool = False


BUILT_IN = {
    "accuracy": BuiltIn(is_share=True, needs_labels=True, takes_labels=True),
    "top_k": BuiltIn(is_share=True, needs_labels=True, takes_labels=True),
    "top1_agreement": BuiltIn(is_share=True),
    "mean_iou": BuiltIn(is_share=True, takes_labels=True),
    "cosine": BuiltIn(is_share=True),
    "perplexity": BuiltIn(is_share=False, lower_is_better=True),
    "kl": BuiltIn(is_share=False, lower_is_better=True),
    "wer": BuiltIn(is_share=False, lower_is_better=True, takes_labels=True),
    "box_agreement": BuiltIn(is_share=True, reads_boxes=True),
    "map": BuiltIn(is_share=True, takes_labels=True, reads_boxes=True),
}
_OTHER_NAMES = {
    "topk": "top_k",
    "top_k_accuracy": "top_k",
    "agreement": "top1_agreement",
    "mean_average_precision": "map",
    "miou": "mean_iou",
    "word_error_rate": "wer",
}


def _worst_as_100(value: Any) -> Any:
    return 100 if value == "worst" else value


class Metric(Settings):
    kind: str
    """A built-in one, or else the source of the user's function."""
    max_drop: Annotated[Figure, Field(ge=0)] | None = None
    max_rise: Annotated[Figure, Field(ge=0)] | None = None
    min: Figure | None = None
    max: Figure | None = None
    k: Count = 5
    output: str | None = None
    axis: int | None = None
    postprocess: str | None = None
    """The source of the user's function that makes boxes of a detector's outputs."""
    iou: Annotated[Figure, Field(gt=0, le=1)] | None = None
    percentile: Annotated[Figure, BeforeValidator(_worst_as_100), Field(gt=0, le=100)] | None = None
    """In place of the figure of all samples, the one that this share of single samples reaches."""

    @field_validator("postprocess")
    @classmethod
    def _found(cls, text: str | None, info: ValidationInfo) -> str | None:
        folder = folder_of(info)
        return str(function_source(text, folder, "function")) if text and folder else text

    @property
    def reads_boxes(self) -> bool:
        return bool(self.built_in and self.built_in.reads_boxes)

    @property
    def function(self) -> str | None:
        """The source of the user's own code that it needs."""
        return self.postprocess if self.built_in else self.kind

    @property
    def built_in(self) -> BuiltIn | None:
        return BUILT_IN.get(self.kind)

    @property
    def lower_is_better(self) -> bool:
        has_ceiling = self.max is not None or self.max_rise is not None
        return self.built_in.lower_is_better if self.built_in else has_ceiling

    @property
    def worsening(self) -> float | None:
        """How much worse than the float model the device may be."""
        return self.max_rise if self.max_drop is None else self.max_drop

    @property
    def bound(self) -> float | None:
        return self.max if self.lower_is_better else self.min

    @property
    def has_limit(self) -> bool:
        return self.worsening is not None or self.bound is not None

    @model_validator(mode="after")
    def _limits_make_sense(self) -> Self:
        for name in () if self.reads_boxes else ("postprocess", "iou"):
            if getattr(self, name):
                raise problem(f"'{name}' is for box_agreement and map.", name)
        if self.percentile and self.percentile < 1:
            raise problem(
                f"a percentile ends at 100. Write {self.percentile * 100:g}.", "percentile"
            )
        lower = self.lower_is_better
        for name in ("min",) if lower else ("max", "max_rise"):
            if getattr(self, name) is not None:
                right = "'max_rise' or 'max'" if lower else "'max_drop' or 'min'"
                raise problem(f"{'lower' if lower else 'higher'} is better, so give {right}.", name)
        if self.max_drop is not None and self.max_rise is not None:
            raise problem("give 'max_drop' or 'max_rise', and not both.", "max_rise")
        for name in ("max_drop", "min") if self.built_in and self.built_in.is_share else ():
            if (value := getattr(self, name) or 0) > 1:
                raise problem(
                    f"this metric ends at 1. For {value:g}%, write {value / 100:g}.", name
                )
        return self


def _by_name(written: Any, info: ValidationInfo) -> Any:
    """Each name says which metric it is. One in a list has no limit."""
    folder = folder_of(info)
    if folder is None:
        return written
    metrics: dict[Any, Any] = {}
    for item in as_list(written):
        more = item if isinstance(item, dict) else {str(item): None}
        for name in metrics.keys() & more.keys():
            raise problem(f"'{name}' stands twice. Rename one, as in 'worst: {{kind: {name}}}'.")
        metrics |= more
    for name, options in metrics.items():
        plain = name.lower().replace("-", "_").replace(" ", "_")
        if not isinstance(options or {}, dict):
            raise problem("give its limit a name, as in {max_drop: 0.01} or {min: 0.99}.", name)
        if ":" in name:
            implied: dict[str, Any] = {"kind": str(function_source(name, folder, "metric"))}
        elif top := re.fullmatch(r"top_?(\d+)(_accuracy)?", plain):
            implied = {"kind": "top_k", "k": top[1]}
        elif "kind" in (options or {}):
            implied = {}
            choose(options["kind"], BUILT_IN.keys(), "metric", name, "kind")
        else:
            implied = {"kind": choose(_OTHER_NAMES.get(plain, plain), BUILT_IN, "metric", name)}
        metrics[name] = {**implied, **(options or {})}
    return metrics


Metrics = Annotated[dict[Name, Metric], BeforeValidator(_by_name)]


class Columns(Settings):
    """Of a table. `label` is also the name of an array in a file of tensors."""

    text: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=2)] = ()
    file: Name | None = None
    label: Name | None = None


@dataclass(frozen=True)
class Criteria:
    """What a cell's outputs are judged by."""

    precision: Precision
    """The lower of the model's and the target's."""
    limit_db: float
    tokens: TokenLimits
    min_agreement: float = MIN_AGREEMENT
    metrics: Mapping[str, Metric] = field(default_factory=dict)
