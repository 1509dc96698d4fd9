"""A check that the targets of several backends make of their options."""

from opgap.configs.schema import problem
from opgap.configs.targets import BackendTarget


def require_precision(target: BackendTarget, precision: str, *options: str) -> None:
    """At any other, the options have to keep their defaults."""
    for option in options:
        is_set = getattr(target, option) != type(target).model_fields[option].default
        if is_set and target.precision != precision:
            raise problem(f"'{option}' only applies to precision {precision}.", option)
