"""Runs a user's script as `python` would, and watches it.

Usage: watched.py FOLDER (SCRIPT | -m MODULE) [ARG]...
"""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from opgap.tasks.compat.patches import MODULE_APPLY
from opgap.tasks.engine.capture.journal import Journal
from opgap.tasks.engine.capture.watch import watch
from opgap.tasks.workers.failures import describe

if TYPE_CHECKING:
    from opgap.tasks.engine.capture.lowerings import Lowerings
    from opgap.tasks.engine.capture.originals import Originals

# Imports and tracing make objects that last, and each collection walks them again.
_OBJECTS_PER_COLLECTION = 10_000


def main(folder: str, script: str, *arguments: str) -> None:
    journal, patches = Journal(Path(folder), describe), contextlib.ExitStack()
    originals: list[Originals] = []

    def watcher() -> "Lowerings":
        from opgap.tasks.stages.own.recording import script_watcher

        # At exit Python empties each module that is still there, which closes its open files.
        # Not sooner, or the script would count as a module that it has imported.
        vars(sys)["opgap_script"] = module = sys.modules["__main__"]
        atexit.register(sys.modules.setdefault, "opgap_script", module)
        return script_watcher(journal, *originals)

    def watch_modules() -> None:
        from torch.nn.modules.module import register_module_module_registration_hook

        from opgap.tasks.engine.capture.originals import Originals
        from opgap.tasks.engine.model.provenance import noting_where_modules_are_built

        patches.enter_context(noting_where_modules_are_built())
        originals.append(Originals())
        hooks.wrap(MODULE_APPLY, originals[0].note_cast)
        register_module_module_registration_hook(originals[0].note_replacement)

    hooks = watch(watcher)
    hooks.after_import("torch", watch_modules)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    faulthandler.enable(all_threads=False)
    with noting_the_end(journal):
        if script == "-m":
            sys.argv, sys.path[:0] = [*arguments], [str(Path.cwd())]
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[:0] = [script, *arguments], [str(Path(script).resolve().parent)]
            runpy.run_path(script, run_name="__main__")


@contextlib.contextmanager
def noting_the_end(journal: Journal) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only now, since it imports torch.
        from opgap.tasks.engine.model.failing import line_of, note_line

        note_line(error, line_of(error))
        journal.ending = describe(error)
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        modules = {it.f_globals.get("__name__", "") for it in frames} - {__name__}
        journal.ends_in_a_watched_call = any(it.startswith("opgap.") for it in modules)
        journal.save()
        raise


def as_whole_process(run: Callable[[], None]) -> None:
    """Ends a fork as Python ends, with its threads joined, `atexit` run and its files closed."""
    status = 1
    # multiprocessing has taken this for the main module, where its results' classes are.
    sys.modules["__mp_main__"] = main_module = ModuleType("__mp_main__")
    vars(main_module)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)
    try:
        status = _status_of(run)
    finally:
        ctypes.pythonapi.Py_Exit(status)


def _status_of(run: Callable[[], None]) -> int:
    try:
        try:
            run()
            return 0
        except (Exception, KeyboardInterrupt) as error:
            # The script's own hook may exit.
            sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return int(end.code or 0) % 256
        print(end.code, file=sys.stderr)
    return 1


if __name__ == "__main__":
    main(*sys.argv[1:])
