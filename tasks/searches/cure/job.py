"""Writes a cure as lines for a user's own script."""

from opgap.configs.targets import BackendTarget
from opgap.tasks.backends.base import load_backend
from opgap.tasks.engine.script_lines import script_lines
from opgap.tasks.stages.stored_cell import StoredCell


def lines_for_script(stored: StoredCell, target: BackendTarget) -> str:
    return script_lines(load_backend(target, is_dynamic=stored.exported.is_symbolic))
