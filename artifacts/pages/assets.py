"""The pages' templates, styles and scripts."""

import functools
from pathlib import Path

import jinja2

from opgap.artifacts.history.wording import date_of

_FOLDER = Path(__file__).parent


def assets(*names: str) -> str:
    return "\n".join((_FOLDER / it).read_text(encoding="utf-8") for it in names)


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["date"] = date_of
    return environment.from_string(assets(name))
