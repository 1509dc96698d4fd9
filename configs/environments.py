"""A Python environment that exports, lowers and runs: the user's own, or one that opgap makes."""

import os
import re
import shutil
from pathlib import Path
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from opgap.configs.schema import Settings, as_list, find_path, folder_of, problem

DEFAULT_ENVIRONMENT = "default"
AT = "@"
"""Stands between a target's name and its environment's."""


def _is_plain(name: str) -> str:
    if not name or any(it in name for it in f"{AT}/") or not name.isprintable():
        raise problem(f"an environment's name cannot be empty, or hold '{AT}' or '/'.")
    return name


EnvironmentName = Annotated[str, AfterValidator(_is_plain)]


class Environment(Settings):
    """With neither field, it is the one that opgap is installed in."""

    shorthand_key = "python"

    python: Path | None = None
    """With `packages`, only the interpreter that the new environment is made from."""
    packages: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    upgrade: bool = False
    """Each run takes the newest releases that `packages` allow."""

    @property
    def name(self) -> str:
        """For one that the sweep file does not name: that of its folder."""
        return (self.python and self.python.parent.parent.name) or DEFAULT_ENVIRONMENT

    @model_validator(mode="after")
    def _upgrades_only_its_own(self) -> Self:
        if self.upgrade and not self.packages:
            raise problem("opgap upgrades only an environment that it made from 'packages'.")
        return self

    @field_validator("python")
    @classmethod
    def _find_interpreter(cls, written: Path | None, info: ValidationInfo) -> Path | None:
        if written is None or (folder := folder_of(info)) is None:
            return written
        is_command = len(written.parts) == 1 and not os.access(folder / written, os.F_OK)
        # Not resolved, since a virtual environment's interpreter is a link to another.
        found = find_path((is_command and shutil.which(written)) or written, folder)
        found = found / "bin/python" if found.is_dir() else found
        if not (found.is_file() and os.access(found, os.X_OK)):
            raise problem(f"'{written}' is no Python interpreter, and no folder with bin/python.")
        return found

    @field_validator("packages")
    @classmethod
    def _are_requirements(cls, packages: tuple[str, ...]) -> tuple[str, ...]:
        for index, text in enumerate(packages):
            # Before any message quotes it. Git over ssh names a user, and no secret.
            if re.search(r"(?<!ssh)://[^/\s]*@|://[^/\s]*:[^/\s]*@|://\S*\?", text):
                raise problem(
                    "the store would keep this address, which may hold a secret. Leave out its user"
                    " and its query, and put a password or token in ~/.netrc.",
                    index,
                )
            try:
                Requirement(text)
            except InvalidRequirement:
                raise problem(
                    f"'{text}' is no requirement, such as executorch==1.6.0.", index
                ) from None
        return packages


def crossed_name(target: str, environment: str | None) -> str:
    return f"{target}{AT}{environment}" if environment else target
