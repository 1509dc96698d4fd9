"""Writes a piece of a model as a script with its tensors, and runs that script."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.files import CALIBRATION, INPUTS, SCRIPT
from opgap.artifacts.store.searches import ScriptRun
from opgap.configs.backend_target import BackendTarget
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import Step
from opgap.tasks.devices.emulator.device import Emulator
from opgap.tasks.engine.model.custom_operators import custom_operators
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import varying_axes
from opgap.tasks.searches.pieces.script import TENSORS, script_needs, write_script
from opgap.tasks.searches.pieces.source import module_source, weight_names
from opgap.tasks.stages.loading import backend_of, model_of, reference_of
from opgap.tasks.stages.stored_cell import StoredCell


def write_and_run(stored: StoredCell, folder: Path, limit_db: float, seed: int | None) -> ScriptRun:
    """With a seed, random tensors take the place of the model's own."""
    environment = environment_for(stored.cell.backend)
    backend, model, counts = backend_of(stored), model_of(stored), stored.exported.inputs
    samples, calibration = (
        [call.inputs for sample in model.samples(range(count), table=table) for call in sample]
        for table, count in ((INPUTS, counts.samples), (CALIBRATION, counts.calibration_samples))
    )
    code = stored.exported.user_code
    imports = [*(code.defining_modules if code else ())]
    imports += ["executorch.exir"] if stored.exported.is_quantized else []
    given = reference_of(stored)[FORWARD], samples, calibration
    write_repro(backend, *given, folder, limit_db, stored.lowering.quantizes, imports, seed)
    return run_script(folder, environment, script_needs(backend))


def write_repro(
    backend: Backend,
    program: Program,
    samples: Sequence[Sequence[Any]],
    calibration: Sequence[Sequence[Any]],
    folder: Path,
    limit_db: float,
    quantizes: bool,
    imports: Sequence[str] = (),
    seed: int | None = None,
) -> None:
    weights = weight_names(program)
    held = {name: program.constants[node].clone() for node, name in weights.items()}
    if seed is not None:
        torch.manual_seed(seed)
        held = {name: _disguised(tensor) for name, tensor in held.items()}
        samples = [tuple(map(_disguised, sample)) for sample in samples]
        calibration = samples if calibration else []
    torch.save({"weights": held, "samples": samples, "calibration": calibration}, folder / TENSORS)
    shapes = [_dynamic_axes(program, node.meta["val"]) for node in program.inputs]
    written = module_source(program, weights), shapes, limit_db, quantizes, imports
    source, files = write_script(backend, _loader(backend, program), *written)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / SCRIPT).write_text(source, encoding="utf-8")


def _loader(backend: Backend, program: Program) -> Step:
    if cpu := backend.target.cpu:
        return Emulator(cpu).script_loader(custom_operators(program.exported))
    return backend.script_loader()


def run_again(stored: StoredCell, folder: Path, ran: ScriptRun) -> ScriptRun:
    """In a worker of another environment."""
    return run_script(folder, environment_for(stored.cell.backend), ran.needs)


def environment_for(target: BackendTarget) -> dict[str, str]:
    """To be taken before a backend is loaded. That changes it, and a script has to do without."""
    files = target.runtime_files()
    return {**os.environ, **{name: str(it) for name, it in files.items()}}


def run_script(folder: Path, environment: dict[str, str], needs: str) -> ScriptRun:
    done = subprocess.run(
        [sys.executable, "-B", "-W", "ignore", SCRIPT],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return ScriptRun(status=done.returncode, output=done.stdout, needs=needs)


def _dynamic_axes(program: Program, value: torch.Tensor) -> str:
    axes = [
        f"{i}: torch.export.Dim.AUTO(min={low}, max={high})"
        for i, (low, high) in varying_axes(program.exported, value).items()
    ]
    return f"{{{', '.join(axes)}}}" if axes else "None"


def _disguised(tensor: torch.Tensor) -> Any:
    """Keeps only the layout, whether it has negative values, and its range to one digit."""
    made = torch.empty_like(tensor)
    if tensor.dtype == torch.bool or not tensor.numel():
        return made.bernoulli_()
    if not tensor.is_floating_point():
        return made.random_(int(tensor.min()), int(tensor.max()) + 1)
    finite = tensor.double().nan_to_num(0, 0, 0)
    scale = min(float(f"{finite.square().mean().sqrt():.0e}") or 1.0, 1e4)
    made.normal_(0, scale)
    return made.abs_() if finite.min() >= 0 else made
