import ast

import pytest

from tests.helpers import ROOT

LAYERS = ["configs", "artifacts", "tasks", "flows"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    imported = {
        node.module.split(".")[1]
        for file in (ROOT / layer).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("opgap.")
    }
    assert layer in imported
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])
