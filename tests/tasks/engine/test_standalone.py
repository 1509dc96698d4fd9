"""The file that a cure's lines import."""

import ast
from collections import Counter

import pytest

from opgap import cures, partitioning
from opgap.configs.loading import Request
from opgap.tasks.backends.base import load_backend
from opgap.tasks.engine.partition.standalone import without_opgap


@pytest.mark.parametrize("target", ["xnnpack-int8", "vulkan-fp32", "nxp-int8", "openvino-int8"])
def test_it_defines_each_name_once_and_imports_no_opgap(target):
    names = {*cures.__all__, *partitioning.__all__} - {"Partition", "Rule", "Withdrawal"}
    backend = load_backend(Request(models=("timm:any",), targets=(target,)).load().targets[0])
    lines, files = without_opgap(f"from opgap.cures import {', '.join(names)}\n", backend, [])
    ((file, source),) = files.items()
    body = ast.parse(source).body
    imports = [ast.unparse(it) for it in body if isinstance(it, ast.Import | ast.ImportFrom)]
    defined = Counter(it.name for it in body if hasattr(it, "name"))
    # One statement that binds two names stands twice, and alike.
    assignments = {ast.unparse(it) for it in body if isinstance(it, ast.Assign)}
    defined.update(it.partition(" = ")[0] for it in assignments)
    assert (max(defined.values()), [it for it in imports if "opgap" in it]) == (1, [])
    assert names <= defined.keys()
    assert lines.startswith(f"from {file.removesuffix('.py')} import ContextPartitioner")
