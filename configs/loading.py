"""Builds a checked sweep from a file, from arguments, or from both."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer
from pydantic_core import ErrorDetails

from opgap.configs.backends import DEFAULT_TARGET
from opgap.configs.environments import Environment, crossed_name
from opgap.configs.errors import ConfigError
from opgap.configs.etrecord import recorded_precision
from opgap.configs.foreign_targets import ImportedDump, OwnTarget
from opgap.configs.gates import names_a_file, read_gates
from opgap.configs.models import EVERY_TARGET, ModelConfig
from opgap.configs.schema import Settings, find_path
from opgap.configs.secrets import decrypted, encrypted
from opgap.configs.sources import Source, find_command, find_samples
from opgap.configs.sweep import Sweep, TapPolicy
from opgap.configs.targets import IMPORTED, PROGRAM, SCRIPT, Target
from opgap.configs.yaml_file import Location, YamlFile

_SHIPPED_SWEEPS = {path.stem: path for path in Path(__file__).resolve().parent.glob("*.yaml")}
_MOST_PROBLEMS_SHOWN = 10
SectionT = TypeVar("SectionT", bound=Settings)
_FLAGS = {"models": "--model", "targets": "--target", "cpu": "--cpu"}


class Request(BaseModel):
    """A sweep as it was asked for: a file, arguments, or both."""

    model_config = ConfigDict(frozen=True)

    file: str | None = None
    models: tuple[str, ...] = ()
    """They replace the file's, as `targets` do. One that the file names keeps its settings."""
    targets: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    calibration: tuple[str, ...] = ()
    calls: int | None = None
    prompts: tuple[str, ...] = ()
    tokens: int | None = None
    tokenizer: str | None = None
    metrics: tuple[str, ...] = ()
    sizes: str | None = None
    """As in a sweep file, like each metric."""
    baseline: str | None = None
    fail_on: tuple[str, ...] = ()
    devtools: bool = False
    taps: TapPolicy | None = None
    imported: tuple[str, ...] = ()
    """An ETRecord, its ETDump and its debug buffer, in place of a file, models and targets."""
    script: tuple[str, ...] = ()
    """An export script with its arguments, as they follow `python`, in place of the same."""
    program: str | None = None
    """A finished .pte, as one more target."""
    python: str | None = None
    """An interpreter or a virtual environment, in place of the file's environments."""
    cpu: str | None = None
    folder: Path = Field(default_factory=Path.cwd)
    """What the paths above are relative to."""

    @field_serializer("script", when_used="json")
    def _without_its_secrets(self, script: tuple[str, ...]) -> list[str]:
        start = 2 if script[:1] == ("-m",) else 1
        return [*script[:start], *encrypted(script[start:])]

    def load(self) -> Sweep:
        """Reads the file as it is now, and checks everything."""
        if self.imported:
            return self._load_imported()
        if self.file is None and not (self.models or self.script):
            raise ConfigError(
                "Nothing to run. Give a sweep file or --model, or try: opgap run demo"
            )
        base = Sweep(name="adhoc") if self.file is None else _read_file(self._find_file(self.file))
        samples = {
            "inputs": self._existing(self.inputs, find_samples),
            "calibration": self._existing(self.calibration, find_samples),
        }
        overrides = {key: paths for key, paths in samples.items() if paths}
        models = [self._model(text, base, overrides) for text in self.models] or base.models
        models = [self._script_model()] if self.script else models
        asked = [base.split(text) for text in self.targets]
        chosen = [name for name, _ in asked if name.lower() != SCRIPT]
        targets = [_named(text, base.targets) or text for text in dict.fromkeys(chosen)]
        targets += [self._program_target(self.program)] if self.program else []
        if targets and len(chosen) == len(self.targets) and not self.models:
            models = [model for model in models if not model.is_script] or models
        elif self.targets and not targets:
            models = [model for model in models if model.is_script]
        needs_targets = not all(model.is_script for model in models)
        targets = (
            targets or [*base.targets] or [DEFAULT_TARGET] * (self.file is None and needs_targets)
        )
        for field, listed in (("models", models), ("targets", targets or not needs_targets)):
            if not listed:
                raise ConfigError(
                    f"{self.file}, line 1: '{field}' is missing or empty. List at least one."
                )
        changed = {
            "models": [self._with_flags(model, overrides) for model in models],
            "targets": targets,
            "baseline": self._baseline() or base.baseline,
            "fail_on": read_gates(self.fail_on) or base.fail_on,
            "taps": self.taps or base.taps,
            "python": self.environment() or base.python,
            "cpu": self.cpu or base.cpu,
        }
        try:
            sweep = Sweep.model_validate({**dict(base), **changed})
        except ValidationError as error:
            location, message = _explain(error.errors()[0])
            raise ConfigError(f"{_FLAGS[str(location[0])]}: {message}") from None
        sweep = _crossed(sweep, asked)
        _require_commands(sweep)
        if sweep.cpu and not any(cell.target.cpu for cell in sweep.cells()):
            raise ConfigError(
                "An emulated core runs XNNPACK and the CPU kernels, and no target without a device"
                " of its own has those. Leave out the 'cpu'."
            )
        return _with_devtools(sweep) if self.devtools else sweep

    def environment(self) -> Environment | None:
        try:
            return self.validated(Environment, {"python": self.python}) if self.python else None
        except ConfigError as error:
            raise ConfigError(f"--python: {error}") from None

    def _baseline(self) -> str | None:
        if self.baseline and names_a_file(self.baseline, self.folder):
            return str(*self._existing([self.baseline]))
        return self.baseline

    def _load_imported(self) -> Sweep:
        etrecord, etdump, *debug_buffer = files = self._existing(self.imported)
        for file in files:
            if not file.is_file() or not file.stat().st_size:
                raise ConfigError(f"'{file.name}' is empty or no file. Capture it again.")
        try:
            precision = recorded_precision(etrecord)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        target = ImportedDump(
            name=IMPORTED,
            backend=IMPORTED,
            precision=precision,
            etrecord=etrecord,
            etdump=etdump,
            debug_buffer=next(iter(debug_buffer), None),
        )
        base = Sweep(name="imported", baseline=self._baseline(), python=self.environment())
        model = self._model(f"etrecord:{etrecord}", base, {"inputs": self._existing(self.inputs)})
        return base.model_copy(update={"models": (model,), "targets": (target,)})

    def _with_flags(self, model: ModelConfig, samples: dict[str, tuple[Path, ...]]) -> ModelConfig:
        flags: dict[str, Any] = {**samples, "calls": self.calls or model.calls}
        flags |= self._written_flags()
        generating = {"prompts": self._existing(self.prompts), "tokens": self.tokens}
        if given := {name: value for name, value in generating.items() if value}:
            if not (self.prompts or model.generate):
                raise ConfigError("--tokens needs --prompts, or 'generate' in the sweep file.")
            flags["generate"] = {**dict(model.generate or {}), **given}
        try:
            return ModelConfig.model_validate({**dict(model), **flags})
        except ValidationError as error:
            location, message = _explain(error.errors()[0])
            raise ConfigError(f"{model.name}: {_spell(location)}: {message}") from None

    def _written_flags(self) -> dict[str, Any]:
        """Those that are read as a sweep file's fields are."""
        given: dict[str, Any] = {"tokenizer": self.tokenizer}
        given["metrics"] = [_yaml_in(it, "--metric") for it in self.metrics]
        if self.sizes:
            listed = _yaml_in(f"[{self.sizes.strip('[]')}]", "--sizes")
            given["sizes"] = listed[0] if len(listed) == 1 else listed
        given = {name: it for name, it in given.items() if it}
        read = self.validated(ModelConfig, {"module": "any", **given}) if given else None
        return {name: getattr(read, name) for name in given}

    def _script_model(self) -> ModelConfig:
        is_module = self.script[0] == "-m"
        name, *args = self.script[is_module:]
        return self.validated(
            ModelConfig, {"module" if is_module else SCRIPT: name, "args": decrypted(args)}
        )

    def _program_target(self, file: str) -> Target:
        return self.validated(OwnTarget, {PROGRAM: file})

    def validated(self, kind: type[SectionT], fields: dict[str, Any]) -> SectionT:
        try:
            return kind.model_validate(fields, context={"folder": self.folder})
        except ValidationError as error:
            raise ConfigError(_explain(error.errors()[0])[1]) from None

    def _find_file(self, file: str) -> Path:
        """The file itself, or the sweep of that name that ships with opgap."""
        if file in _SHIPPED_SWEEPS and not (self.folder / file).is_file():
            return _SHIPPED_SWEEPS[file]
        (path,) = self._existing([file])
        if path.is_dir():
            raise ConfigError(f"'{file}' is a folder. Give the sweep file inside it.")
        if path.suffix.lower() in (".py", ".pt2"):
            raise ConfigError(
                f"'{file}' is no sweep file. Give a model with --model, or an export script to"
                " 'opgap check'."
            )
        return path

    def _existing(
        self, paths: Sequence[str], find: Callable[[str, Path], Path] = find_path
    ) -> tuple[Path, ...]:
        try:
            return tuple(find(path, self.folder) for path in paths)
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def _model(self, text: str, base: Sweep, samples: dict[str, tuple[Path, ...]]) -> ModelConfig:
        named: ModelConfig | None = _named(text, base.models)
        if named is not None:
            return named
        try:
            given = ModelConfig.model_validate(
                {"source": text, **samples}, context={"folder": self.folder}
            )
        except ValidationError as error:
            names = ", ".join(listed.name for listed in base.models)
            listed = f" The sweep file has: {names}." if names else ""
            raise ConfigError(f"--model: {_explain(error.errors()[0])[1]}{listed}") from None
        return next((model for model in base.models if model.source == given.source), given)


def _crossed(sweep: Sweep, asked: Sequence[tuple[str, str | None]]) -> Sweep:
    """A target that was asked for as TARGET@NAME is only in that environment."""

    if sweep.python and (named := next((it for it in asked if it[1]), None)):
        raise ConfigError(
            f"--target: '{crossed_name(*named)}' names an environment, as 'python' does. Give one."
        )

    def environments(target: str) -> list[str | None]:
        named = {it for name, it in asked if name.lower() == target.lower()}
        return [it for it in sweep.crossed if not it or named & {it, None} or not named]

    targets = (it.crossed_with(name) for it in sweep.targets for name in environments(it.name))
    skipped = [it for it in sweep.crossed if it not in environments(SCRIPT)]
    return sweep.model_copy(update={"targets": tuple(targets), "no_scripts_in": tuple(skipped)})


def _yaml_in(text: str, flag: str) -> Any:
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise ConfigError(f"{flag}: cannot read '{text}'. Write it as in a sweep file.") from None


def _require_commands(sweep: Sweep) -> None:
    """Now, where the environment is there already."""
    for cell in sweep.cells():
        command = Source.parse(cell.model.source).command if cell.model.is_script else ""
        if command and not cell.environment.packages:
            find_command(command, cell.environment.python or sys.executable)


def _with_devtools(sweep: Sweep) -> Sweep:
    reasons = {it.name: it.target.why_no_etdump for it in sweep.cells()}
    if all(reasons.values()):
        raise ConfigError(f"--devtools: {min(reasons.values())}")
    for cell in sweep.cells():
        able = sweep.target_of(cell).model_copy(update={"devtools": not reasons[cell.name]})
        sweep = sweep.with_target(cell.model, able)
    return sweep


def _read_file(path: Path) -> Sweep:
    file = YamlFile.read(path)
    if not isinstance(file.content, dict):
        raise ConfigError(f"{path}, line 1: a sweep is a mapping with 'models' and 'targets'.")
    # Keys that start with "x-" are the customary place for YAML anchors.
    content = {key: value for key, value in file.content.items() if not key.startswith("x-")}
    name_key = next((key for key in content if key.lower() == "name"), "name")
    content[name_key] = content.get(name_key) or path.stem
    try:
        return Sweep.model_validate(content, context={"folder": path.parent})
    except ValidationError as error:
        problems = [_explain(details) for details in error.errors()[:_MOST_PROBLEMS_SHOWN]]
        lines = [
            f"{path}, line {file.line_of(location)}: {_spell(location)}: {message}"
            for location, message in problems
        ]
        raise ConfigError("\n".join(lines)) from None


def _named(name: str, items: Sequence[ModelConfig | Target]) -> Any:
    return next((item for item in items if item.name.lower() == name.lower()), None)


def _explain(details: ErrorDetails) -> tuple[Location, str]:
    location = tuple(part for part in details["loc"] if part != EVERY_TARGET)
    if details["type"] == "opgap":
        return (*location, *details["ctx"]["at"]), details["ctx"]["message"]
    if details["type"] == "missing":
        return location, "this field is required."
    if details["type"] == "model_type":
        return location, "should be a mapping of fields."
    wanted = details["msg"].removeprefix("Input ").partition(", unable")[0]
    found = details["input"]
    shown = f"'{found[:60]}'" if isinstance(found, str) else f"a {type(found).__name__}"
    return location, f"{wanted}, but is {shown.replace('a dict', 'a mapping')}."


def _spell(location: Location) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).lstrip(".") or "sweep"
