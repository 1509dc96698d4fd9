"""What a view of `opgap show` gives."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from opgap.artifacts.report.blocks import Block


class View(NamedTuple):
    """Only one of the two is used, so both may be lazy."""

    data: dict[str, Any]
    blocks: Iterable[Block]
