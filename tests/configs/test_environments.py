"""How a sweep file names environments, and which cells follow from them."""

import sys
from pathlib import Path

import pytest

from opgap.configs.environments import Environment
from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from opgap.configs.sweep import Sweep
from opgap.tasks.searches.cure.changes import sweep_lines

VENV = Path(sys.executable).parents[1]
SWEEP = f"""
environments:
  old: {VENV}
  new: {{packages: executorch==1.6.0}}
models:
  - {{source: 'a:b', expect: {{'@old': error, app@old: gap}}, min_sqnr_db: {{xnnpack-fp32: 7}}}}
  - {{module: exporter}}
targets: [xnnpack-fp32, {{name: app, backend: xnnpack, device: {{environment: old}}}}]
"""


def load(folder, text=SWEEP, **options):
    (folder / "sweep.yaml").write_text(text)
    return Request(file="sweep.yaml", folder=folder, **options).load()


def test_every_target_and_script_is_crossed_with_each_environment(tmp_path):
    sweep = load(tmp_path)
    assert [(it.name, it.expected, it.own_limit_db) for it in sweep.cells()] == [
        ("b/xnnpack-fp32@old", "error", 7),
        ("b/xnnpack-fp32@new", "pass", 7),
        ("b/app@old", "gap", None),
        ("b/app@new", "pass", None),
        ("exporter/script@old", "pass", None),
        ("exporter/script@new", "pass", None),
    ]
    across = sweep.cells()[3]
    assert (across.environment.packages, across.target.device) == (("executorch==1.6.0",), None)
    assert across.runtime == Environment(python=VENV / "bin/python")
    assert Sweep.model_validate_json(sweep.model_dump_json()).cells() == sweep.cells()


def test_the_lines_of_a_cure_can_be_pasted_in_place_of_a_crossed_target(tmp_path):
    target = load(tmp_path).cells()[3].target
    pasted = (
        SWEEP.partition("targets:")[0].replace("app@old", "app")
        + "targets:\n"
        + sweep_lines(target)
    )
    assert load(tmp_path, pasted).cells()[1].target == target


def test_a_target_can_be_chosen_in_one_environment_or_in_all(tmp_path):
    cells = load(tmp_path, targets=("app@new", "xnnpack-int8")).cells()
    assert [it.target.name for it in cells] == ["app@new", "xnnpack-int8@old", "xnnpack-int8@new"]
    assert [it.name for it in load(tmp_path, targets=("script@old",)).cells()] == [
        "exporter/script@old"
    ]
    with pytest.raises(ConfigError, match="Give one"):
        load(tmp_path, targets=("app@new",), python=sys.executable)


@pytest.mark.parametrize("python", [VENV, sys.executable])
def test_with_python_the_names_stay(tmp_path, python):
    cells = load(tmp_path, python=str(python)).cells()
    assert [it.target.name for it in cells] == ["xnnpack-fp32", "app", "script"]
    assert {it.environment.python.parent for it in cells} == {VENV / "bin"}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (str(VENV), "nowhere/.venv", "line 3: environments.old.python: 'nowhere/.venv' does not"),
        (str(VENV), "sweep.yaml", "is no Python interpreter"),
        (str(VENV), "{upgrade: yes}", "only an environment that it made"),
        ("executorch==1.6.0", "'--index-url x'", "is no requirement"),
        ("executorch==1.6.0", "'a @ https://me:secret@host/a.whl'", "may hold a secret"),
        ("executorch==1.6.0", "'a @ git+https://token@host/a.git'", "may hold a secret"),
        ("executorch==1.6.0", "'https://host/a.whl?token=x'", "may hold a secret"),
        ("environment: old", "environment: ''", "names one of the sweep's"),
        ("name: app,", "name: app, devtools: yes,", "gets no ETDump"),
        (str(VENV), "x" * 300, "line 3"),
        ("  new:", "  a@b:", "cannot be empty, or hold"),
        ("environment: old", "environment: olde", "has no 'olde'. Did you mean 'old'"),
        ("environment: old", "environment: old, runner: x", "takes nothing else"),
        ("name: app,", "name: app, environment: old,", "every target is crossed"),
    ],
)
def test_a_bad_one_is_refused_with_its_line(tmp_path, old, new, said):
    with pytest.raises(ConfigError, match=said):
        load(tmp_path, SWEEP.replace(old, new))
