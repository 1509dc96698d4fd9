"""The tutorials' commands, and the output that their pages show."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import OLDER, OPGAP, ROOT, environment
from tests.models import language

pytestmark = pytest.mark.system
BLOCK = re.compile(r"```(sh|text|yaml)\n(.*?)```", re.DOTALL)


def shape_of(text):
    """Without its figures, which differ a little from one processor to the next, and digests."""
    return " ".join(re.sub(r"-?\d+[.,]\d+|\d+(?= trial)|(?<=cure_)\w+", "#", text).split())


def follow(page, folder, replacing=("", "")):
    """Each command's exit status and output, and the lines that the page shows after it."""
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    (folder / "app").mkdir()
    (folder / "app/.venv").symlink_to(OLDER)
    variables, steps = environment(PATH=f"{Path(OPGAP).parent}:{os.environ['PATH']}"), []
    for kind, text in BLOCK.findall((ROOT / "docs/tutorials" / page).read_text()):
        if kind == "sh":
            options = {"cwd": folder, "env": variables, "capture_output": True, "text": True}
            done = subprocess.run(["bash", "-e", "-c", text.replace(*replacing)], **options)
            assert "Traceback" not in done.stderr, done.stderr
            steps.append((done.returncode, done.stdout, []))
        elif kind == "text":
            steps[-1][2].extend(text.splitlines())
        else:
            assert text in [file.read_text() for file in folder.glob("*.yaml")]
    return steps


@pytest.mark.parametrize(
    ("page", "statuses"),
    [("upgrade.md", [1, 0, 1]), ("wrong-operator.md", [1, 0, 0]), ("lost-accuracy.md", [0, 1, 0])],
)
def test_a_tutorial_prints_what_its_page_shows(server, tmp_path, page, statuses):
    steps = follow(page, tmp_path)
    for _, printed, shown in steps:
        assert not [line for line in shown if shape_of(line) not in shape_of(printed)], printed
    assert [status for status, _, _ in steps] == statuses


def test_the_language_models_tutorial_works_on_a_tiny_one(server, tmp_path):
    tiny = f"{language.save_llama(tmp_path)} --tokens 4"
    run, show, fix = follow("gibberish.md", tmp_path, ("HuggingFaceTB/SmolLM2-135M-Instruct", tiny))
    assert (run[0], show[0], fix[0]) == (1, 0, 0), run[1] + fix[1]
    assert shape_of(run[2][-1]) in shape_of(run[1])
    assert shape_of(show[2][0]) in shape_of(show[1])
    assert "In your own export script" in fix[1]
