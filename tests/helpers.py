import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import yaml

ROOT = Path(__file__).resolve().parent.parent
OPGAP = str(Path(sys.executable).parent / "opgap")


def write_sweep(folder, models, targets, **fields):
    models = [{"source": model} if isinstance(model, str) else model for model in models]
    models = [{"import_path": str(ROOT), **model} for model in models]
    file = folder / "sweep.yaml"
    file.write_text(yaml.safe_dump({"models": models, "targets": targets, **fields}))
    return file


def environment(**changes):
    """This process's, with some variables set. None removes one."""
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def opgap_command(*arguments, cwd=ROOT, command=OPGAP, **variables):
    return subprocess.run(
        [command, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )


def query(server, what, flow_run_id):
    """A flow run's task runs, logs or artifacts, as the server has them."""
    body = {"flow_runs": {"id": {"any_": [flow_run_id]}}}
    if what == "logs":
        body = {"logs": {"flow_run_id": {"any_": [flow_run_id]}}}
    return httpx.post(f"{server}/{what}/filter", json=body).raise_for_status().json()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eager_model(function):
    """The model as a worker builds it."""
    from opgap.tasks.export.sources import seed_everything

    seed_everything()
    return function()


def plain_recipe(module, args, kwargs, target, calibration=None):
    """The outputs of ExecuTorch's documented steps, with nothing of opgap in between."""
    import executorch.kernels.quantized  # noqa: F401
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.set_num_threads(1)
    if target.endswith("fp16"):
        module, args = module.half(), tuple(value.half() for value in args)
    program = torch.export.export(module, args, kwargs)
    if target.endswith("int8"):
        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
        prepared = prepare_pt2e(program.module(), quantizer)
        for sample_args, sample_kwargs in calibration or [(args, kwargs)]:
            prepared(*sample_args, **sample_kwargs)
        program = torch.export.export(convert_pt2e(prepared), args, kwargs)
    partitioner = [XnnpackPartitioner()] if target.startswith("xnnpack") else None
    lowered = to_edge_transform_and_lower(program, partitioner=partitioner).to_executorch()
    method = Runtime.get().load_program(lowered.buffer).load_method("forward")
    return method.execute([*args, *kwargs.values()])


def shipped_bytes(cell, sample=0):
    import pyarrow.parquet as pq

    wanted = [("kind", "=", "output"), ("sample", "=", sample)]
    return pq.read_table(cell.files.device, filters=wanted)["data"].to_pylist()
