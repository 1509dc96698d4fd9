"""Jobs that misbehave in each way that backend code does."""

import ctypes
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

from opgap.tasks.workers.worker import pause


def state(store):
    seen = getattr(sys, "left_by_a_job", False)
    sys.left_by_a_job = True
    threads = len(list(Path("/proc/self/task").iterdir()))
    return seen, threads, os.environ["QNN_SDK_ROOT"], "executorch.exir" in sys.modules


def die(store, how):
    os.write(2, b"last words from C++\n")
    with store.draft():
        if how == "segfault":
            ctypes.string_at(0)
        elif how == "abort":
            os.abort()
        elif how == "exit":
            os._exit(3)
        elif how == "raise":
            raise ValueError("bad padding")
        hoard = []
        while True:
            hoard.append(b"x" * (50 << 20 if how == "hoard" else 1))
            time.sleep(0.02)


def read_mapped(store, file, times):
    with Path(file).open("rb") as opened:
        maps = [mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY) for _ in range(times)]
    pages = sum(len(it[:: mmap.PAGESIZE]) for it in maps)
    time.sleep(0.3)
    return pages * mmap.PAGESIZE


def hang_with_child(store, pid_file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with store.draft():
        Path(pid_file).write_text(f"{os.getpid()} {child.pid}")
        child.wait()


def two_entries(store, dies):
    resumed_with = pause("first").args[0]
    if dies:
        os.abort()
    return f"then {resumed_with}"


def staying(store):
    return pause(state(store))()


def is_patched():
    import torch

    return torch.fx.GraphModule.recompile.__module__.startswith("opgap")


def read_beside_a_fork(store, names):
    """For each, what it has read, and the ports of its connections."""
    import psutil

    from opgap.tasks.graphs.forks import map_in_forks

    def read(name):
        contents = {store.read(name) for _ in range(50)}
        return contents, {it.laddr.port for it in psutil.Process().net_connections()}

    store.read(names[0])
    return [*map_in_forks(read, names, 2)]


def die_holding_tqdms_lock(store):
    from tqdm import tqdm

    with tqdm.get_lock():
        os.abort()


def run_a_graph(store):
    """With any memory that this process can write to and shares with others."""
    import torch

    module = torch.fx.symbolic_trace(lambda x: x + 1)
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return torch.fx.Interpreter(module).run(1), [it for it in mappings if " rw-s " in it]
