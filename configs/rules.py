"""A target's partitioning rules, as the sweep file gives them."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator
from typing_extensions import Self

from opgap.configs.schema import Count, ExistingPath, Name, Settings, as_list, folder_of, problem
from opgap.configs.sources import function_source

Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Selection(Settings):
    """Operators that match any of `ops`, `modules` and `handles`."""

    ops: Names = ()
    modules: Names = ()
    handles: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = ()
    models: Names = ()
    """Empty for every model."""

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if not (self.ops or self.modules or self.handles):
            raise problem("list the 'ops', 'modules' or 'handles' that it applies to.")
        return self


SelectionT = TypeVar("SelectionT", bound=Selection)


def _rule_source(text: str, info: ValidationInfo) -> str:
    folder = folder_of(info)
    return str(function_source(text, folder, "rule")) if folder else text


class Rules(Settings):
    needs_compute: bool = False
    min_operators: Count | None = None
    min_operations: Amount | None = None
    min_operations_per_byte: Amount | None = None
    keep_on_cpu: Annotated[tuple[Selection, ...], BeforeValidator(as_list)] = ()
    custom: Annotated[
        tuple[Annotated[str, AfterValidator(_rule_source)], ...], BeforeValidator(as_list)
    ] = ()
    import_path: ExistingPath | None = None

    @classmethod
    def complete(cls, data: dict[str, object], info: ValidationInfo) -> dict[str, object]:
        return {"import_path": folder_of(info), **data} if data.get("custom") else data


def for_model(selections: Sequence[SelectionT], name: str) -> tuple[SelectionT, ...]:
    return tuple(
        selection.model_copy(update={"models": ()})
        for selection in selections
        if not selection.models or name.lower() in map(str.lower, selection.models)
    )
