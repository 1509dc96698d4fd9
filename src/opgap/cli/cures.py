"""What `opgap fix` found: on the terminal, and as files."""

import shutil
from pathlib import Path

from rich.console import Console
from rich.padding import Padding

from opgap.artifacts.report import cure_wording
from opgap.artifacts.report.cures import Cure
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import cell_files
from opgap.cli.folders import file_name
from opgap.cli.terminal import plain, print_listing


def print_cure(console: Console, cell: CellReport, cure: Cure) -> None:
    style = "green" if cure_wording.is_cured(cell, cure) else "bold red"
    console.print(plain(f"{cell.name}: ", "bold") + plain(cure_wording.headline(cell, cure), style))
    for change in (*cure.changes, *cure.notes):
        console.print(Padding(plain(change), (0, 0, 0, 2), expand=False))
    if cure.front:
        print_listing(console, *cure_wording.front(cell, cure)[1:])
    if not cure.changes:
        return
    print_listing(console, ("", ">before", ">after"), cure_wording.figures(cell, cure))
    console.print()
    console.print(Padding(plain(cure_wording.proof(cell, cure)), (0, 0, 0, 2), expand=False))
    _print_lines(console, "  In your own export script:", cure.script_lines, 4)


def print_cures(console: Console, report: Report) -> None:
    cured = {
        cell.target: cell.cure.sweep_lines
        for cell in report.cells
        if cell.cure and cell.cure.sweep_lines
    }
    for cell in report.cells:
        if cell.cure:
            console.print()
            print_cure(console, cell, cell.cure)
    if report.is_fix and not any(cell.cure for cell in report.cells):
        console.print(plain("\nThere was no gap or error to fix."))
    for target, lines in cured.items():
        console.print()
        _print_lines(console, f"In the sweep file, in place of {target}:", lines, 2)


def _print_lines(console: Console, title: str, lines: str, indent: int) -> None:
    console.print(plain(title, "bold"))
    for line in lines.splitlines():
        console.print(plain(" " * indent + line, "cyan"), soft_wrap=True)


def write_cures(console: Console, run: RunFolder, folder: Path) -> None:
    """A program that does not pass says so in its name."""
    taken: set[str] = set()
    for index, cell in enumerate(run.report().cells):
        if not (cell.cure and cell.cure.changes):
            continue
        name = file_name(cell.name) + (
            "" if cure_wording.is_cured(cell, cell.cure) else ".best-attempt"
        )
        name += f".{index}" if name in taken else ""
        taken.add(name)
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, lines in ((".yaml", cell.cure.sweep_lines), (".py", cell.cure.script_lines)):
            if lines:
                (folder / f"{name}{suffix}").write_text(f"{lines}\n", encoding="utf-8")
        for field, suffix in (("program", ".pte"), ("program_data", ".ptd")):
            if file := cell_files(run.progress(index)).get(field):
                shutil.copyfile(run.store.path(*file), folder / f"{name}{suffix}")
    if taken:
        console.print(plain(f"The programs, and the lines to paste: {folder}/"), soft_wrap=True)
