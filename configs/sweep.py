"""The sweep: models × targets, and the limits that apply to them."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)
from typing_extensions import Self

from opgap.configs.backend_target import BackendTarget
from opgap.configs.backends import parse_target, store_target, target_names
from opgap.configs.cores import CoreName
from opgap.configs.environments import AT, Environment, EnvironmentName, crossed_name
from opgap.configs.errors import Unavailable, suggest
from opgap.configs.foreign_targets import OwnTarget
from opgap.configs.gates import Baseline, Gates, Margin, Margins
from opgap.configs.metrics import Criteria
from opgap.configs.models import EVERY_TARGET, Limits, ModelConfig
from opgap.configs.precisions import FP32, Precision, TokenLimits, lowest
from opgap.configs.schema import (
    Count,
    Megabytes,
    Name,
    Settings,
    as_list,
    choose,
    folder_of,
    one_of,
    problem,
)
from opgap.configs.targets import SCRIPT, Target

MOST_CELLS = 10_000
SEARCH_SECONDS = 900.0
_TAP_MEGABYTES = 2048.0
_TAP_SHARE_OF_MEMORY = 0.25
TapPolicy = Literal["all", "failing"]


@dataclass(frozen=True)
class Cell:
    """One model on one target."""

    model: ModelConfig
    target: Target
    own_limit_db: float | None
    expected: str
    tap_bytes: int
    """What the taps of one program may take."""
    environment: Environment = field(default_factory=Environment)
    runtime: Environment | None = None
    """The environment that runs its program, if that is another."""

    @property
    def name(self) -> str:
        return f"{self.model.name}/{self.target.name}"

    @property
    def backend(self) -> BackendTarget:
        """The target, for a stage that lowers or runs."""
        if not isinstance(self.target, BackendTarget):
            raise Unavailable(
                f"No installed backend has the target '{self.target.name}'. Install the package"
                f" that brought the backend '{self.target.backend}'."
            )
        return self.target

    def limit_db(self, of_model: Precision = FP32) -> float:
        """A model that comes in a low precision has that one's limit on any target."""
        default = min(of_model.limit_db, self.target.numerics.limit_db)
        return default if self.own_limit_db is None else self.own_limit_db

    def criteria(self, of_model: Precision = FP32) -> Criteria:
        precision, model = lowest([of_model, self.target.numerics]), self.model
        limits = {*TokenLimits._fields}
        own = model.generate.model_dump(include=limits, exclude_none=True) if model.generate else {}
        tokens = precision.token_limits._replace(**own)
        return Criteria(
            precision, self.limit_db(of_model), tokens, model.min_agreement, model.metrics
        )


class ScriptTarget(Settings):
    """One of the programs that a script makes. A run notes each as it finds it."""

    model: str
    target: OwnTarget


def script_target(number: int = 1, environment: str | None = None) -> OwnTarget:
    name = f"{SCRIPT}-{number}" if number > 1 else SCRIPT
    return OwnTarget(name=name, lowered_by="script").crossed_with(environment)


class Sweep(Settings):
    name: Name
    models: Annotated[tuple[ModelConfig, ...], BeforeValidator(as_list)] = ()
    targets: Annotated[
        tuple[Annotated[Target, BeforeValidator(parse_target), PlainSerializer(store_target)], ...],
        BeforeValidator(as_list),
    ] = ()
    min_sqnr_db: Limits = Field(default={})
    workers: Annotated[Count, Field(le=1024)] | None = None
    timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1800.0
    search_s: Margin = SEARCH_SECONDS
    memory_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    taps: Annotated[TapPolicy, one_of("all", "failing")] = "all"
    tap_memory_mb: Megabytes | None = None
    ray: Name | None = None
    environments: dict[EnvironmentName, Environment] = Field(default={})
    python: Environment | None = None
    """The only one to lower in. The others then only lend their runtimes."""
    cpu: CoreName | None = None
    """The emulated core of every script and target that can run on one, and has no device."""
    baseline: Baseline | None = None
    fail_on: Gates = ()
    margins: Margins = Margins()
    script_targets: tuple[ScriptTarget, ...] = ()
    no_scripts_in: tuple[str, ...] = ()
    """The environments that `--target script@NAME` has left out."""

    @property
    def baseline_file(self) -> Path | None:
        return Path(self.baseline) if self.baseline and Path(self.baseline).is_absolute() else None

    @classmethod
    def complete(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        # Before the models are checked, which looks for each one's files.
        models, targets = (len(as_list(data.get(key))) for key in ("models", "targets"))
        crossed = data.get("environments")
        targets *= len(crossed) if isinstance(crossed, dict) and crossed else 1
        if max(models, 1) * max(targets, 1) > MOST_CELLS:
            size = f"{models:,} models × {targets:,} targets"
            raise problem(f"{size} is more than {MOST_CELLS:,} cells. Split the sweep.", "models")
        return data

    @model_validator(mode="after")
    def _check_names(self, info: ValidationInfo) -> Self:
        _require_distinct_names("models", self.models)
        _require_distinct_names("targets", self.targets)
        if folder_of(info) is None:
            return self
        installed = target_names()
        known = [*(target.name for target in self.targets), *installed]
        known += (fields["precision"] for fields in installed.values())
        settings: list[tuple[dict[str, Any], tuple[str | int, ...]]]
        settings = [(self.min_sqnr_db, ("min_sqnr_db",))]
        for index, model in enumerate(self.models):
            settings.append((model.expect, ("models", index, "expect")))
            settings.append((model.min_sqnr_db, ("models", index, "min_sqnr_db")))
        for setting, at in settings:
            for key in setting:
                name, environment = self.split(key)
                if not (re.fullmatch(r"\*|script(-\d+)?", name) or (environment and not name)):
                    choose(name, known, "target", *at, key)
        names = [model.name for model in self.models]
        for index, target in enumerate(self.targets):
            _check_references(target, names, self.environments, "targets", index)
        return self

    @property
    def crossed(self) -> list[str | None]:
        """The environments that each target and script is lowered in."""
        return [None] if self.python or not self.environments else [*self.environments]

    def split(self, name: str) -> tuple[str, str | None]:
        """A target's name, and that of the environment which follows it."""
        target, at, environment = name.rpartition(AT)
        return (target, environment) if at and environment in self.environments else (name, None)

    def cells(self) -> list[Cell]:
        """A script's come last, so that finding another program moves no cell."""
        crossed = [
            (it, target) for it in self.models if not it.is_script for target in self.targets
        ]
        scripts = {model.name: model for model in self.models if model.is_script}
        firsts = [script_target(1, it) for it in self.crossed if it not in self.no_scripts_in]
        own = {(name, it.name): it for name in scripts for it in firsts}
        own |= {(it.model, it.target.name): it.target for it in self.script_targets}
        found = [(scripts[name], target) for (name, _), target in own.items() if name in scripts]
        return [self._cell(model, target) for model, target in (*crossed, *found)]

    def with_target(self, model: ModelConfig, target: Target) -> Self:
        """In place of the one of that name. A script's is its own, and others are shared."""
        if model.is_script and isinstance(target, OwnTarget):
            noted = (*self.script_targets, ScriptTarget(model=model.name, target=target))
            return self.model_copy(update={"script_targets": noted})
        targets = tuple(target if it.name == target.name else it for it in self.targets)
        return self.model_copy(update={"targets": targets})

    def target_of(self, cell: Cell) -> Target:
        """With what it has for other models."""
        shared = (it for it in self.targets if it.name == cell.target.name)
        return cell.target if cell.model.is_script else next(shared)

    def _cell(self, model: ModelConfig, target: Target) -> Cell:
        limits = (
            _for_target(model.min_sqnr_db, target),
            target.min_sqnr_db,
            _for_target(self.min_sqnr_db, target),
        )
        limit_db = next((limit for limit in limits if limit is not None), None)
        expected = _for_target(model.expect, target) or "pass"
        shared, target = target, target.for_model(model.name)
        if self.cpu and target.runs_on_arm and not (target.device or target.cpu or target.runs_in):
            target = target.on_core(self.cpu)
        if limit_db is None and target.precision != shared.precision:
            limit_db = shared.numerics.limit_db
        default_mb = min(_TAP_MEGABYTES, (self.memory_gb or math.inf) * 1024 * _TAP_SHARE_OF_MEMORY)
        tap_bytes = int((target.tap_memory_mb or self.tap_memory_mb or default_mb) * 2**20)
        environment = self.environments.get(target.environment or "", self.python or Environment())
        runtime = self.environments.get(target.runs_in or "")
        return Cell(model, target, limit_db, expected, tap_bytes, environment, runtime)


def _check_references(
    target: Target, models: Sequence[str], environments: Collection[str], *at: str | int
) -> None:
    for name in (name for chosen in target.rules.keep_on_cpu for name in chosen.models):
        choose(name, models, "model", *at, "rules", "keep_on_cpu")
    for name in (name for chosen in target.overrides for name in chosen.models):
        choose(name, models, "model", *at, "overrides")
    if target.runs_in and target.runs_in not in environments:
        hint = suggest(target.runs_in, environments) if environments else "List it there."
        raise problem(f"'environments' has no '{target.runs_in}'. {hint}", *at, "device")


def _for_target(setting: dict[str, Any], target: Target) -> Any:
    by_lower_case = {key.lower(): value for key, value in setting.items()}
    # The precision of the user's own lowering is not known yet.
    keys = target.plain_name, "" if target.lowered_by else target.precision
    own = (crossed_name(it, target.environment) for it in (*filter(None, keys), EVERY_TARGET, ""))
    in_order = (it.lower() for it in (*(own if target.environment else ()), *keys, EVERY_TARGET))
    return next((by_lower_case[key] for key in in_order if key in by_lower_case), None)


def _require_distinct_names(key: str, items: Sequence[ModelConfig | Target]) -> None:
    seen = set()
    for index, item in enumerate(items):
        if item.name.lower() in seen:
            message = f"two {key} are called '{item.name}'. Give one of them its own 'name:'."
            raise problem(message, key, index)
        seen.add(item.name.lower())
