"""Writes what `opgap fix` found as files."""

import shutil
from pathlib import Path

from rich.console import Console

from opgap.artifacts.report import cure_wording
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import cell_files, report_cell
from opgap.cli.folders import file_name
from opgap.cli.terminal import plain


def write_cures(console: Console, run: RunFolder, folder: Path) -> None:
    """A program that does not pass, or whose search was stopped, says so in its name."""
    taken: set[str] = set()
    for index, given in enumerate(run.header().sweep.cells()):
        progress = run.progress(index)
        if is_stopped := not (progress.cure and (progress.gap or progress.error)):
            progress = run.best_so_far(given.name) or progress.before("export")
        cell = report_cell(run.store, given, progress)
        if not ((cure := cell.cure) and cure.changes):
            continue
        is_cured = cure_wording.is_cured(cell, cure) and not is_stopped
        name = file_name(cell.name) + ("" if is_cured else ".best-attempt")
        name += f".{index}" if name in taken else ""
        taken.add(name)
        folder.mkdir(parents=True, exist_ok=True)
        texts = {f"{name}.yaml": cure.sweep_lines, f"{name}.py": cure.script_lines}
        for file, text in (texts | cure.script_files).items():
            if text:
                (folder / file).write_text(f"{text.rstrip()}\n", encoding="utf-8")
        files = {
            "program": f"{name}.pte",
            "program_data": f"{name}.ptd",
            "weights": cure.weights_file,
        }
        for field, stored in cell_files(progress).items():
            if copy := files.get(field):
                shutil.copyfile(run.store.path(*stored), folder / copy)
    if taken:
        what = "The programs" if run.is_finished() else "The best programs so far"
        console.print(plain(f"{what}, and the lines to paste: {folder}/"), soft_wrap=True)
