"""Tables that stay quick with a thousand rows."""

from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

_GAP = "  "


class Listing:
    """A heading starts with '>' for numbers, and with '=' for other text that is never folded."""

    def __init__(self, *headings: str) -> None:
        self._headings = [heading.lstrip(">=") for heading in headings]
        self._is_whole = [heading.startswith((">", "=")) for heading in headings]
        self._is_number = [heading.startswith(">") for heading in headings]
        self._rows: list[tuple[list[Text], str]] = []

    def add_row(self, *cells: Text, style: str | None = None) -> None:
        blanks = [Text()] * (len(self._headings) - len(cells))
        self._rows.append(([*cells, *blanks], style or ""))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [([*map(Text, self._headings)], "bold"), *self._rows]
        columns = zip(*(cells for cells, _ in rows), strict=True)
        widths = [max(cell_len(cell.plain) for cell in column) for column in columns]
        total = sum(widths) + len(_GAP) * (len(widths) - 1)
        # Rich's own layout takes a millisecond a row, and is needed only to fold.
        if total > options.max_width or any("\n" in it.plain for cells, _ in rows for it in cells):
            yield self._folding()
            return
        for cells, style in rows:
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
                fill = " " * (width - cell_len(cell.plain))
                text = fill + cell.plain if self._is_number[index] else cell.plain + fill
                look = console.get_style(f"{style} {cell.spans[0].style if cell.spans else ''}")
                yield Segment(f"{_GAP * bool(index)}{text}", look)
            yield Segment.line()
            if cells is rows[0][0]:
                yield Segment(f"{('-' if options.ascii_only else '─') * total}\n")

    def _folding(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(self._headings):
            justify: Literal["left", "right"] = "right" if self._is_number[index] else "left"
            table.add_column(
                heading, justify=justify, overflow="fold", no_wrap=self._is_whole[index]
            )
        for cells, style in self._rows:
            table.add_row(*cells, style=style)
        return table
