import contextlib
import functools
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from importlib import metadata
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

import opgap

ROOT = Path(__file__).resolve().parent.parent
OPGAP = str(Path(sys.executable).parent / "opgap")
RUNNER = str(Path(sys.executable).parent / "opgap-runner")
PREFECT = str(Path(sys.executable).parent / "prefect")
OLDER = ROOT / ".venv/older"
"""An environment with ExecuTorch 1.4.1, which `make older` installs."""
SERVERS = contextlib.ExitStack()
NEEDS_VULKAN = pytest.mark.skipif(
    not os.environ.get("OPGAP_VULKAN_RUNTIME"),
    reason="ExecuTorch's wheel has no Vulkan runtime, and OPGAP_VULKAN_RUNTIME names none",
)


def write_sweep(folder, models, targets, **fields):
    models = [{"source": model} if isinstance(model, str) else model for model in models]
    models = [{"import_path": str(ROOT), **model} for model in models]
    file = folder / "sweep.yaml"
    # A search lowers several times, which only the tests of searches need.
    file.write_text(yaml.safe_dump({"models": models, "targets": targets, "search_s": 0, **fields}))
    return file


def run_plainly(store, **options):
    """What the flow does, on this process's warm workers and with no Prefect server."""
    from opgap.artifacts.store.opening import open_store
    from opgap.flows.executor import Executor
    from opgap.flows.running import finish, run_cells
    from opgap.flows.starting import Launch

    store = open_store(store)
    store.prepare()
    start = Launch.of(**options).start(store)
    run, executor = start.create_run(store, None), Executor(start.sweep.workers or 2)
    with run.being_worked_on():
        run_cells(run, start, executor, executor)
        finish(run)
    return opgap.Run(run)


def run_in_prefect(store, observer=None, **options):
    from opgap.flows.commands.launch import launch
    from opgap.flows.observer import Observer
    from opgap.flows.starting import Launch

    shared_server()
    return opgap.Run(launch(Launch.of(store=str(store), **options), observer or Observer()))


def rerun(store, parent="latest", by=run_plainly, **options):
    return by(store, rerun=parent, **options)


def fix(store, run, *cells, by=run_plainly, **options):
    return by(store, fix=run.id, cells=cells, **options)


@functools.cache
def shared_server():
    """Started for the first test that needs one, and used by all later ones of this process."""
    from prefect.settings import get_current_settings

    from opgap.flows.prefect.server import prefect_server

    SERVERS.enter_context(prefect_server(with_ui=True))
    os.environ["PREFECT_API_URL"] = get_current_settings().api.url
    return os.environ["PREFECT_API_URL"]


def environment(**changes):
    """This process's, with some variables set. None removes one."""
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def opgap_command(*arguments, cwd=ROOT, command=OPGAP, **variables):
    if {*arguments[:1]} & {"run", "check", "rerun", "fix", "import", "hunt"}:
        shared_server()
    return subprocess.run(
        [command, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )


@contextlib.contextmanager
def running(*command, cwd=ROOT, **variables):
    """A process in the background, with its output in `.lines`. Ctrl-C ends it."""
    process = subprocess.Popen(
        [*map(str, command)],
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    process.lines = []
    reader = threading.Thread(
        target=lambda: [process.lines.append(line) for line in process.stdout], daemon=True
    )
    reader.start()
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        process.wait()
        reader.join(5)


def printed(process, pattern):
    """Waits for the process to print something, and returns the match."""

    def search():
        has_ended = process.poll() is not None
        found = re.search(pattern, "".join(process.lines))
        assert found or not has_ended, "".join(process.lines)
        return found

    return wait_until(search, seconds=300, pause=0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def essence(cell):
    """What must not depend on how or where a cell was run."""
    fields = (
        "model",
        "target",
        "verdict",
        "sqnr_db",
        "taps_faithful",
        "operators",
        "culprits",
        "outputs",
    )
    return cell.model_dump(include=set(fields))


def post(url, **options):
    """Like Prefect's own client, it asks again while the server's database is busy."""

    def answer():
        response = httpx.post(url, timeout=60, **options)
        return None if response.status_code == httpx.codes.SERVICE_UNAVAILABLE else response

    response = wait_until(answer, pause=0.5)
    assert response.is_success, response.text
    return response


def query(server, what, flow_run_id):
    """A flow run's task runs, logs or artifacts, as the server has them."""
    body = {"flow_runs": {"id": {"any_": [flow_run_id]}}}
    if what == "logs":
        body = {"logs": {"flow_run_id": {"any_": [flow_run_id]}}}
    return post(f"{server}/{what}/filter", json=body).json()


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(pause)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eager_model(function):
    """The model as a worker builds it."""
    from opgap.tasks.engine.model.state import seed_everything

    seed_everything()
    return function()


def stock_runtime():
    from executorch.runtime import Runtime

    # Second, or XNNPACK takes other kernels.
    # isort: split
    import executorch.kernels.quantized  # noqa: F401

    return Runtime.get()


def plain_recipe(module, args, kwargs, target, calibration=None):
    """The outputs of ExecuTorch's documented steps, with nothing of opgap in between."""
    if target.endswith("fp16"):
        module, args = module.half(), tuple(value.half() for value in args)
    program = stock_program(module, args, kwargs, target, calibration)
    method = stock_runtime().load_program(program).load_method("forward")
    return method.execute([*args, *kwargs.values()])


def stock_int8(module, args, kwargs, calibration=None):
    import torch
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(module, args, kwargs).module(), quantizer)
    for sample_args, sample_kwargs in calibration or [(args, kwargs)]:
        prepared(*sample_args, **sample_kwargs)
    return convert_pt2e(prepared)


def stock_program(module, args, kwargs, target, calibration=None):
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    stock_runtime()
    torch.set_num_threads(1)
    if target.endswith("int8"):
        module = stock_int8(module, args, kwargs, calibration)
    program = torch.export.export(module, args, kwargs)
    partitioner = [XnnpackPartitioner()] if target.startswith("xnnpack") else None
    return to_edge_transform_and_lower(program, partitioner=partitioner).to_executorch().buffer


def import_dump(store, files, inputs=()):
    return run_plainly(store, imported=files, inputs=inputs).cells[0]


def shipped_bytes(cell, sample=0):
    import pyarrow.parquet as pq

    wanted = [("kind", "=", "output"), ("sample", "=", sample)]
    return pq.read_table(cell.files.device, filters=wanted)["data"].to_pylist()


def stored_values(file, kind, **columns):
    """The rows of one kind as Python values, in the file's order."""
    import numpy as np
    import pyarrow.parquet as pq

    wanted = [(name, "=", value) for name, value in {"kind": kind, **columns}.items()]
    rows = pq.read_table(file, filters=wanted).to_pylist()
    return [np.frombuffer(row["data"], row["dtype"]).reshape(row["shape"]).tolist() for row in rows]


def plug_in(patch, name, target):
    """As if a package with this entry point were installed, for as long as the patch lasts."""
    from opgap.configs.backends import ENTRY_POINTS, entry_points

    value = f"{target.__module__}:{target.__name__}"
    patch.setitem(entry_points(), name, metadata.EntryPoint(name, value, ENTRY_POINTS))
