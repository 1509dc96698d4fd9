"""Builds a checked sweep from a file, from arguments, or from both."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from opgap.configs.errors import ConfigError
from opgap.configs.schema import find_path
from opgap.configs.sweep import EVERY_TARGET, Model, Sweep
from opgap.configs.targets import Target
from opgap.configs.yaml_file import Location, YamlFile

DEFAULT_TARGET = "xnnpack-fp32"
_SHIPPED_SWEEPS = {path.stem: path for path in Path(__file__).resolve().parent.glob("*.yaml")}
_MOST_PROBLEMS_SHOWN = 10
_FLAGS = {"models": "--model", "targets": "--target"}


def load_sweep(
    file: str | Path | None = None,
    models: Sequence[str] = (),
    targets: Sequence[str] = (),
    inputs: Sequence[str | Path] = (),
    calibration: Sequence[str | Path] = (),
) -> Sweep:
    """`models` and `targets` replace the file's. One that the file names keeps its settings."""
    if file is None and not models:
        raise ConfigError("Nothing to run. Give a sweep file or --model, or try: opgap run demo")
    base = Sweep(name="adhoc") if file is None else _read_file(find_sweep_file(file))
    samples = {"inputs": _existing(inputs), "calibration": _existing(calibration)}
    overrides = {key: paths for key, paths in samples.items() if paths}
    chosen_models = [_model_from(text, base, overrides) for text in models] or [
        model.model_copy(update=overrides) for model in base.models
    ]
    chosen_targets = [_named(text, base.targets) or text for text in targets] or [*base.targets]
    if file is None and not targets:
        chosen_targets = [DEFAULT_TARGET]
    for field, chosen in (("models", chosen_models), ("targets", chosen_targets)):
        if not chosen:
            raise ConfigError(f"{file}, line 1: '{field}' is missing or empty. List at least one.")
    try:
        return Sweep.model_validate(
            {**dict(base), "models": chosen_models, "targets": chosen_targets}
        )
    except ValidationError as error:
        location, message = _explain(error.errors()[0])
        raise ConfigError(f"{_FLAGS[str(location[0])]}: {message}") from None


def find_sweep_file(file: str | Path) -> Path:
    """The file itself, or the sweep of that name that ships with opgap."""
    if str(file) in _SHIPPED_SWEEPS and not Path(file).is_file():
        return _SHIPPED_SWEEPS[str(file)]
    (path,) = _existing([file])
    if path.is_dir():
        raise ConfigError(f"'{file}' is a folder. Give the sweep file inside it.")
    if path.suffix.lower() in (".py", ".pt2"):
        raise ConfigError(f"'{file}' is a model, not a sweep file. Give it with --model.")
    return path


def _existing(paths: Sequence[str | Path]) -> tuple[Path, ...]:
    try:
        return tuple(find_path(path, Path.cwd()) for path in paths)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _read_file(path: Path) -> Sweep:
    file = YamlFile.read(path)
    if not isinstance(file.content, dict):
        raise ConfigError(f"{path}, line 1: a sweep is a mapping with 'models' and 'targets'.")
    # Keys that start with "x-" are the customary place for YAML anchors.
    content = {key: value for key, value in file.content.items() if not key.startswith("x-")}
    if not any(key.lower() == "name" for key in content):
        content["name"] = path.stem
    try:
        return Sweep.model_validate(content, context={"folder": path.parent})
    except ValidationError as error:
        problems = [_explain(details) for details in error.errors()[:_MOST_PROBLEMS_SHOWN]]
        lines = [
            f"{path}, line {file.line_of(location)}: {_spell(location)}: {message}"
            for location, message in problems
        ]
        raise ConfigError("\n".join(lines)) from None


def _named(name: str, items: Sequence[Model | Target]) -> Any:
    return next((item for item in items if item.name.lower() == name.lower()), None)


def _model_from(text: str, base: Sweep, overrides: dict[str, tuple[Path, ...]]) -> Model:
    model: Model | None = _named(text, base.models)
    if model is None:
        try:
            given = Model.model_validate(
                {"source": text, **overrides}, context={"folder": Path.cwd()}
            )
        except ValidationError as error:
            names = ", ".join(listed.name for listed in base.models)
            listed = f" The sweep file has: {names}." if names else ""
            raise ConfigError(f"--model: {_explain(error.errors()[0])[1]}{listed}") from None
        model = next((listed for listed in base.models if listed.source == given.source), given)
    return model.model_copy(update=overrides)


def _explain(details: ErrorDetails) -> tuple[Location, str]:
    location = tuple(part for part in details["loc"] if part != EVERY_TARGET)
    if details["type"] == "opgap":
        return (*location, *details["ctx"]["at"]), details["ctx"]["message"]
    if details["type"] == "missing":
        return location, "this field is required."
    if details["type"] == "model_type":
        return location, "should be a source, or a mapping with 'source'."
    wanted = details["msg"].removeprefix("Input ").partition(", unable")[0]
    found = details["input"]
    shown = f"'{found[:60]}'" if isinstance(found, str) else f"a {type(found).__name__}"
    return location, f"{wanted}, but is {shown.replace('a dict', 'a mapping')}."


def _spell(location: Location) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).lstrip(".") or "sweep"
