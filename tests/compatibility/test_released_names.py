"""What the first release made public, with the arguments that it had. Later ones may only add."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
from typer.main import get_command

from opgap.cli.main import app

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_keeps_its_arguments(name):
    found, released = pkgutil.resolve_name(name), RELEASED["names"][name]
    if released is None:
        return
    now = [*inspect.signature(found).parameters.values()]
    described = [[it.name, it.kind.name, repr(it.default)] for it in now]
    positional = [it for it in released if it[1] != "KEYWORD_ONLY"]
    assert described[: len(positional)] == positional
    assert [it for it in released if it not in described] == []
    added = (it for it, text in zip(now, described, strict=True) if text not in released)
    assert all(it.default is not it.empty for it in added)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_options(command):
    options = get_command(app).commands[command].params
    assert set(RELEASED["commands"][command]) <= {word for it in options for word in it.opts}
