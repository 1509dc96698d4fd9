"""Writes what `opgap fix` found as files."""

import shutil
from pathlib import Path

from rich.console import Console

from opgap.artifacts.report import cure_wording
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import cell_files
from opgap.cli.folders import file_name
from opgap.cli.terminal import plain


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
        for helper, source in cell.cure.script_files.items():
            (folder / helper).write_text(source, encoding="utf-8")
        for field, suffix in (("program", ".pte"), ("program_data", ".ptd")):
            if file := cell_files(run.progress(index)).get(field):
                shutil.copyfile(run.store.path(*file), folder / f"{name}{suffix}")
    if taken:
        console.print(plain(f"The programs, and the lines to paste: {folder}/"), soft_wrap=True)
