"""The two consoles, and text that is safe to print on them."""

import json
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text as RichText

from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text

_PIPE_WIDTH = 200
_STYLES = {"good": "green", "bad": "bold red", "quiet": "dim", "strong": "bold", "code": "cyan"}
_STYLES |= dict.fromkeys(("known", "idle", "warning"), "yellow")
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


def plain(text: str, style: str = "") -> RichText:
    return RichText.assemble((_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), style))


def print_json(value: Any) -> None:
    """Strict, and in ASCII, so that no locale can damage it."""
    import pydantic_core

    strict = pydantic_core.to_json(value, inf_nan_mode="null", fallback=lambda it: it.tolist())
    print(json.dumps(json.loads(strict), indent=1))


def print_blocks(console: Console, blocks: Iterable[Block], indent: int = 0) -> None:
    before: Block | None = None
    for block in blocks:
        is_apart = isinstance(block, Section) and not indent
        if before and (is_apart or Listing in (type(before), type(block))):
            console.print()
        _print_block(console, block, indent)
        before = block


def _print_block(console: Console, block: Block, indent: int) -> None:
    match block:
        case Text(tone="code" | "verbatim"):
            for line in _styled(block).split():
                console.print(plain(" " * indent) + line, soft_wrap=True)
        case Text():
            _print_wrapped(console, _styled(block), indent)
        case Listing(heading=title):
            print_blocks(console, [Text(title, "strong")] * bool(title), indent)
            console.print(Padding(_table(block), (0, 0, 0, indent), expand=False))
        case Bullet(title, rest, lines, rank):
            number = plain(f"{rank}. " if rank else "")
            _print_wrapped(console, number + plain(title, "bold") + _styled(rest), indent)
            print_blocks(console, lines, indent + (len(number) or 2))
        case Section(title, parts, status, reason):
            heading = plain(title + ":" * bool(parts or status), "bold")
            if status:
                # A reason has the figure too.
                word = replace(status, text=status.text.split()[0]) if reason else status
                heading += plain(" ") + _styled(word) + plain(f", {reason}" * bool(reason))
            _print_wrapped(console, heading, indent)
            print_blocks(console, parts, indent + 2)


def _styled(text: str | Text) -> RichText:
    if isinstance(text, str):
        return plain(text)
    style = _STYLES.get(text.tone, "")
    if text.label:
        return plain(f"{text.label}: ", style or "bold") + plain(text.text)
    return plain(text.text, style)


def _table(listing: Listing) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for it, name in zip(listing.headings, listing.names, strict=True):
        side: Any = "right" if it.startswith(">") else "left"
        is_whole = it.startswith((">", "="))
        table.add_column(plain(name), justify=side, overflow="fold", no_wrap=is_whole)
    for row in listing.rows:
        table.add_row(*map(_styled, row))
    return table


def _print_wrapped(console: Console, text: RichText, indent: int) -> None:
    for line in text.wrap(console, console.width - indent):
        line.rstrip()
        console.print(plain(" " * indent) + line, soft_wrap=True)
