"""The forms of a model's SOURCE."""

import os
import re
import shutil
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from opgap.configs.errors import ConfigError, suggest
from opgap.configs.schema import find_path, problem

_FIRST_LINES = 512
_FORMS = (
    "file.py:function, package.module:function, model.pt2, timm:NAME, torchvision:NAME or hf:REPO"
)


class SourceKind(str, Enum):
    __str__ = str.__str__

    FILE = "file"
    MODULE = "module"
    PT2 = "pt2"
    ETRECORD = "etrecord"
    TIMM = "timm"
    TORCHVISION = "torchvision"
    HF = "hf"
    SCRIPT = "script"


HUBS = (SourceKind.TIMM, SourceKind.TORCHVISION, SourceKind.HF)
_PREFIXED = (*HUBS, SourceKind.ETRECORD, SourceKind.SCRIPT)
_ON_DISK = (SourceKind.FILE, SourceKind.PT2, SourceKind.ETRECORD)


@dataclass(frozen=True)
class Source:
    kind: SourceKind
    location: str
    """A path, a module, or a name on a hub."""
    function: str = ""

    @classmethod
    def parse(cls, text: str) -> "Source":
        prefix, _, rest = text.partition(":")
        if prefix.lower() in _PREFIXED and rest.strip():
            return cls(SourceKind(prefix.lower()), rest.strip())
        if text.lower().endswith(".pt2"):
            return cls(SourceKind.PT2, text)
        location, _, function = (part.strip() for part in text.rpartition(":"))
        if function.isidentifier() and location.lower().endswith(".py"):
            return cls(SourceKind.FILE, location, function)
        if function.isidentifier() and re.fullmatch(r"[^\W\d]\w*(\.\w+)*", location):
            return cls(SourceKind.MODULE, location, function)
        if text.lower().endswith(".py"):
            raise problem(
                f"name the function that builds the model, as in '{text}:build'."
                " For an export script, use 'opgap check'."
            )
        hint = suggest(f"{prefix}:", [f"{hub}:" for hub in HUBS])
        hint = hint if rest and hint.startswith("Did") else f"Write {_FORMS}."
        raise problem(f"'{text}' is not a model source. {hint}")

    def found_in(self, folder: Path) -> "Source":
        """The same source with an absolute path, if it is one on disk."""
        is_saved_hf_model = self.kind is SourceKind.HF and (folder / self.location).is_dir()
        is_script_file = self.kind is SourceKind.SCRIPT and not self.module
        here = folder / self.location, folder / self.location / "__main__.py"
        is_script_file &= not self.command or any(map(os.path.isfile, here))
        if self.kind in _ON_DISK or is_saved_hf_model or is_script_file:
            return replace(self, location=str(find_path(self.location, folder)))
        return self

    @property
    def module(self) -> str:
        """Of a script that is run as with python -m."""
        return self.location.removeprefix("-m ") if self.location.startswith("-m ") else ""

    @property
    def command(self) -> str:
        """Of a script that is named as in a shell, and that each environment has its own of."""
        is_name = re.fullmatch(r"\w[\w-]*", self.location)
        return self.location if self.kind is SourceKind.SCRIPT and is_name else ""

    @property
    def default_name(self) -> str:
        if self.module:
            return self.module.rpartition(".")[2]
        if self.kind in (SourceKind.PT2, SourceKind.ETRECORD, SourceKind.SCRIPT):
            return Path(self.location).stem
        return self.function or self.location.rpartition(":")[2]

    def __str__(self) -> str:
        if self.kind in _PREFIXED:
            return f"{self.kind}:{self.location}"
        return f"{self.location}:{self.function}" if self.function else self.location


def function_source(text: str, folder: Path, what: str) -> Source:
    try:
        source = Source.parse(text)
    except ValueError:
        source = None
    if source is None or source.kind not in (SourceKind.FILE, SourceKind.MODULE):
        raise problem(
            f"'{text}' is not a {what}. Write file.py:function or package.module:function."
        )
    return source.found_in(folder)


def find_command(name: str, python: str | Path) -> str:
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    if found := shutil.which(name, path=path):
        with Path(found).open("rb") as file:
            start = file.read(_FIRST_LINES)
        # pip starts one with a line for the shell, if the interpreter's path is long.
        if start.startswith(b"#!") and b"python" in start:
            return found
        raise ConfigError(
            f"'{name}' is no Python script. Give what follows 'python', as in: opgap check"
            " export.py. To choose the environment, use --python."
        )
    raise ConfigError(
        f"'{name}' is no file here, and no command of {python}. If another environment has it,"
        " name that with --python."
    )


def loader_in(path: str | Path) -> Source | None:
    """Among paths of samples, `data.py:samples` stands for a function that returns them."""
    is_loader = re.fullmatch(r"(.*\.py|[^\W\d]\w*(\.\w+)*):[^\W\d]\w*", str(path), re.IGNORECASE)
    location, _, function = str(path).rpartition(":")
    kind = SourceKind.FILE if location.lower().endswith(".py") else SourceKind.MODULE
    return Source(kind, location, function) if is_loader else None


def find_samples(written: str | Path, folder: Path) -> Path:
    loader = None if os.access(folder / written, os.F_OK) else loader_in(written)
    return Path(str(loader.found_in(folder))) if loader else find_path(written, folder)
