"""Targets that no installed backend describes: a script, an import, or one that is only stored."""

import contextlib
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo, field_validator

from opgap.configs.backend_target import BackendTarget
from opgap.configs.precisions import FP16, FP32, INT8, STANDARD, Precision
from opgap.configs.schema import ExistingPath, folder_of, problem
from opgap.configs.sources import function_source
from opgap.configs.targets import CHANGES, PROGRAM, Capture, Target


class OwnTarget(Target):
    """The user's own lowering or program. Its backend is only known once it has been made."""

    runs_on_arm = True

    backend: str = "own"
    precision: str = FP32.name
    recipe: str | None = None
    import_path: ExistingPath | None = None
    program: ExistingPath | None = None
    data: ExistingPath | None = None
    """The program's external weights."""

    @classmethod
    def complete(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if (folder := folder_of(info)) is None:
            return data
        if (
            data.keys() & {"backend", "precision", "lowered_by"}
            or {"recipe", PROGRAM} <= data.keys()
        ):
            raise problem("give one of 'backend', 'recipe' and 'program', and no 'precision'.")
        if PROGRAM in data:
            if changed := data.keys() & {*CHANGES, "devtools"}:
                raise problem(f"a finished program cannot take '{min(changed)}'.", min(changed))
            return {"name": PROGRAM, **data, "lowered_by": PROGRAM}
        source = function_source(str(data.get("recipe")), folder, "recipe")
        defaults = {"name": source.function, "import_path": folder}
        return {**defaults, **data, "recipe": str(source), "lowered_by": "recipe"}

    @field_validator(PROGRAM)
    @classmethod
    def _is_a_program(cls, file: Path | None, info: ValidationInfo) -> Path | None:
        if file and folder_of(info):
            with contextlib.suppress(OSError), file.open("rb") as opened:
                if opened.read(6)[4:] == b"ET":
                    return file
            raise problem(f"'{file.name}' is no ExecuTorch program. Give a .pte.")
        return file


class OtherBackend(BackendTarget):
    """What a user's own lowering delegates to, where no installed backend has that delegate."""

    partitioner_class = "Partitioner"


class ImportedDump(Target):
    """What a user lowered, ran and captured elsewhere. Only `opgap import` makes one."""

    precisions = (FP32, FP16)
    narrows_to_fp16 = True

    etrecord: Path
    etdump: Path
    debug_buffer: Path | None = None

    @property
    def captures(self) -> tuple[Capture, ...]:
        return ("dump",)


class UninstalledTarget(Target):
    """A stored run's target that no installed backend describes. It can be shown, and not run."""

    stored: dict[str, Any]
    """All that the run has of it."""

    @property
    def numerics(self) -> Precision:
        guess = next((it for it in STANDARD if it.name == self.precision), INT8)
        return Precision(**self.stored["numerics"]) if "numerics" in self.stored else guess

    def lowering_options(self) -> dict[str, Any]:
        own = {name: self.stored[name] for name in self.stored.get("own_options", ())}
        shared = super().lowering_options()
        return {name: value for name, value in shared.items() if name != "stored"} | own
