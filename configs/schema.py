"""What every part of the sweep schema shares: strict keys, paths, and errors with a location."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from opgap.configs.errors import suggest
from opgap.configs.paths import resolve_written


def problem(message: str, *at: str | int) -> PydanticCustomError:
    """A validation error in opgap's own words, `at` a place inside the value being checked."""
    # A file's name need not be valid UTF-8, and pydantic's messages have to be.
    text = message.encode(errors="replace").decode()
    return PydanticCustomError("opgap", "{message}", {"at": at, "message": text})


def choose(word: Any, choices: Collection[str], what: str, *at: str | int) -> str:
    """The choice that `word` spells, whatever its letter case."""
    for choice in choices:
        if isinstance(word, str) and word.lower() == choice.lower():
            return choice
    raise problem(f"unknown {what} '{word}'. {suggest(str(word), choices)}", *at)


def one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda word: choose(word, choices, "value"))


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def folder_of(info: ValidationInfo) -> Path | None:
    """The folder that paths are relative to. None for a stored sweep, whose files may be gone."""
    return info.context["folder"] if info.context else None


def find_path(written: str | Path, folder: Path) -> Path:
    """The absolute path of a file or folder that must exist."""
    try:
        return resolve_written(str(written), folder)
    except ValueError as error:
        raise problem(str(error)) from None
    except OSError as error:
        raise problem(f"cannot look for '{written}': {error.strerror}.") from None


def _existing_path(path: Path, info: ValidationInfo) -> Path:
    folder = folder_of(info)
    return path if folder is None else find_path(path, folder)


def _printable(name: str) -> str:
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise problem("a name cannot hold line breaks or control characters.")
    return name


def _without_exponent(value: Any) -> Any:
    """1e3 is as whole a number as 1000."""
    has_exponent = isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE]\+?\d{1,2}", value)
    return float(value) if has_exponent else value


Whole = Annotated[int, BeforeValidator(_without_exponent)]
Count = Annotated[Whole, Field(ge=1)]
ExistingPath = Annotated[Path, AfterValidator(_existing_path)]
Name = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_printable)]
Megabytes = Annotated[float, Field(gt=0, le=2**30)]
Decibels = Annotated[float, Field(allow_inf_nan=False, ge=-200, le=200)]


class Settings(BaseModel):
    """A mapping of the sweep file. Keys may have any letter case; one left empty is not set."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, defer_build=True)

    shorthand_key: ClassVar[str | None] = None
    """The key that a bare string stands for."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, str) and cls.shorthand_key:
            data = {cls.shorthand_key: data}
        if not isinstance(data, dict):
            return data
        checked = {}
        for written, value in data.items():
            key = written.lower().replace("-", "_").lstrip("_")
            key = choose(key, cls.model_fields, "field", written)
            if key in checked:
                raise problem(f"'{key}' is set twice. Keep one.", written)
            if value is not None:
                checked[key] = value
        return cls.complete(cls.read_keys(checked, info), info)

    @classmethod
    def read_keys(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Gives what is written under one key to the field that holds it."""
        return data

    @classmethod
    def complete(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Fills in the fields whose default depends on others."""
        return data
