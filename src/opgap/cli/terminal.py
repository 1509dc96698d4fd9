"""The two consoles, and text that is safe to print on them."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

_PIPE_WIDTH = 200
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _console(stream: TextIO) -> Console:
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="replace")
    # Names, paths and messages are users' text: none of it is markup.
    return Console(
        stderr=stream is sys.stderr,
        width=None if stream.isatty() else _PIPE_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


RESULTS = _console(sys.stdout)
ERRORS = _console(sys.stderr)


def plain(text: str, style: str = "") -> Text:
    return Text.assemble((_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), style))


def print_json(value: Any) -> None:
    """Strict, and in ASCII, so that no locale can damage it."""
    import pydantic_core

    print(json.dumps(json.loads(pydantic_core.to_json(value, inf_nan_mode="null")), indent=1))


def listing(*headings: str) -> Table:
    """A heading starts with '>' for numbers, and with '=' for other text that is never folded."""
    columns = (
        Column(
            it.lstrip(">="),
            justify="right" if it.startswith(">") else "left",
            overflow="fold",
            no_wrap=it.startswith((">", "=")),
        )
        for it in headings
    )
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def print_listing(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = listing(*headings)
    for row in rows:
        table.add_row(*map(plain, row))
    console.print()
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def print_indented(console: Console, text: Text, columns: int) -> None:
    for line in text.wrap(console, console.width - columns):
        line.rstrip()
        console.print(plain(" " * columns) + line, soft_wrap=True)
