"""Sweeps the random graphs, and checks each cell against what was planted and what really ran."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch
import yaml
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import opgap
from benchmarks.faults import graphs, planting
from benchmarks.measuring import HERE, measure, print_table
from opgap.artifacts.report.parts import Verdict
from opgap.artifacts.report.schema import CellReport
from opgap.configs.backends import ENTRY_POINTS, entry_points
from opgap.configs.precisions import FP32, INT8, Precision
from opgap.tasks.devices.host import Runtime

TARGETS = [(backend, it) for backend in ("portable", "xnnpack") for it in (FP32, INT8)]
_CLASSES = {"portable": "PlantedOnCpuTarget", "xnnpack": "PlantedTarget"}
_GRAPHS = 300
_HEALTHY_ONE_IN = 3
_BELOW_THE_LIMIT_DB = 6
_LABELLED_SAMPLES, _MAX_DROP = 32, 0.2


@dataclass(frozen=True)
class Trial:
    cell: CellReport
    setting: str
    plant: planting.Plant | None
    outside: Verdict
    """Of the shipped program, when it is run and compared outside opgap."""
    has_own_fault: bool
    """The backend gets the graph wrong with nothing planted, so other culprits are in order."""

    @property
    def shows_its_plant(self) -> bool:
        return bool(self.plant) and self.outside == "gap"

    @property
    def is_false_pass(self) -> bool:
        return self.outside != "pass" and self.cell.verdict == "pass"

    @property
    def is_false_alarm(self) -> bool:
        """A failure that the program does not have, or a sound kernel under suspicion."""
        if self.cell.verdict not in ("pass", self.outside):
            return True
        if self.outside == "error" or self.has_own_fault:
            return False
        accused = [it for it in self.cell.culprits if it.blames_a_kernel]
        if self.plant:
            accused = [it for it in accused if self.plant[0] not in it.modules]
        doubts = [it for it in self.cell.warnings if "beyond rounding" in it and not self.plant]
        return bool(accused or doubts)

    @property
    def place_of_the_plant(self) -> int | None:
        """Among the culprits, from 1."""
        layer, culprits = self.plant and self.plant[0], enumerate(self.cell.culprits, 1)
        return next(
            (at for at, it in culprits if layer in it.modules and it.cause == "backend"), None
        )

    @property
    def is_right(self) -> bool:
        places = (1, 2) if self.has_own_fault else (1,)
        is_missed = self.shows_its_plant and self.place_of_the_plant not in places
        return not (is_missed or self.is_false_pass or self.is_false_alarm)

    def __str__(self) -> str:
        named = [(it.modules, it.cause) for it in self.cell.culprits]
        return (
            f"{self.cell.name}, {self.setting}, with {self.plant}: {self.cell.verdict} where it is"
            f" {self.outside}. {named} {self.cell.warnings}"
        )


def run_trials(folder: Path, seeds: Sequence[int]) -> Iterator[Trial]:
    """A seed decides the graph, its target, and its fault."""
    with mock.patch.dict(os.environ, {graphs.FOLDER: str(folder)}):
        # In a process of its own, since torch's samples change its global settings.
        measure([[sys.executable, "-m", graphs.__name__, *map(str, seeds)]])
        yield from _each_trial(folder, seeds)


def _each_trial(folder: Path, seeds: Sequence[int]) -> Iterator[Trial]:
    for at, (backend, precision) in enumerate(TARGETS):
        level_db = precision.limit_db - _BELOW_THE_LIMIT_DB
        plants = {
            seed: planting.choose_plant(seed, level_db) if seed % _HEALTHY_ONE_IN else None
            for seed in seeds
            if seed % len(TARGETS) == at
        }
        target = {"name": f"{backend}-{precision.name}", "precision": precision.name}
        models = [_model(seed, folder) for seed in plants]
        planted = {**target, "backend": "planted", "plants": dict(filter(None, plants.values()))}
        file = folder / f"{target['name']}.yaml"
        file.write_text(yaml.safe_dump({"models": models, "targets": [planted]}))
        entry = EntryPoint("planted", f"{planting.__name__}:{_CLASSES[backend]}", ENTRY_POINTS)
        with mock.patch.dict(entry_points(), planted=entry):
            run = opgap.run_sweep(file, store=folder / "store")
        for (seed, plant), cell in zip(plants.items(), run.cells, strict=True):
            program = cell.files.program and Path(cell.files.program).read_bytes()
            samples = _samples(cell, seed, bool(plant)) if program else []
            outside = _verdict_of(program, seed, precision, samples) if program else "not_run"
            is_own = backend == "xnnpack" and _has_own_fault(seed)
            yield Trial(cell, graphs.setting_of(seed), plant, outside, is_own)


def _model(seed: int, folder: Path) -> dict[str, object]:
    model: dict[str, object] = {
        "source": f"{graphs.__name__}:graph_{seed}",
        "import_path": str(HERE.parent),
    }
    if graphs.setting_of(seed) != graphs.METRIC:
        return model
    graph, (first,) = graphs.build(seed)
    x = torch.cat([first, *(torch.randn_like(first) for _ in range(_LABELLED_SAMPLES - 1))])
    labels = torch.cat([graph(it)[0].argmax(1) for it in x.split(len(first))])
    torch.save({"x": x, "label": labels}, file := folder / f"{seed}.pt")
    return {**model, "inputs": str(file), "metrics": {"accuracy": {"max_drop": _MAX_DROP}}}


def _samples(cell: CellReport, seed: int, is_planted: bool) -> list[torch.Tensor]:
    """The cell's own but for zeros, and the input on which its fault was chosen."""
    rows = pq.read_table(cell.files.inputs).to_pylist()
    stored = (np.frombuffer(it["data"], it["dtype"]).reshape(it["shape"]) for it in rows)
    return [*(torch.tensor(it) for it in stored if it.any()), *graphs.build(seed)[1] * is_planted]


def _has_own_fault(seed: int) -> bool:
    """By ExecuTorch's documented steps, in fp32."""
    graph, inputs = graphs.build(seed)
    edge = to_edge_transform_and_lower(
        torch.export.export(graph, inputs), partitioner=[XnnpackPartitioner()]
    )
    return _verdict_of(edge.to_executorch().buffer, seed, FP32, inputs) != "pass"


def _verdict_of(
    program: bytes, seed: int, precision: Precision, samples: Sequence[torch.Tensor]
) -> Verdict:
    graph, _ = graphs.build(seed)
    method = Runtime.get().load_program(program).load_method("forward")
    try:
        pairs = [(graph(it), method.execute([it])) for it in samples]
    except RuntimeError:
        return "error"
    levels = (planting.least_sqnr_db(*(graphs.in_parts(seed, it) for it in pair)) for pair in pairs)
    flips = torch.cat(
        [(right[0].argmax(-1) != wrong[0].argmax(-1)).flatten() for right, wrong in pairs]
    )
    has_dropped = graphs.setting_of(seed) == graphs.METRIC and flips.float().mean() > _MAX_DROP
    return "gap" if has_dropped or min(levels) < precision.limit_db else "pass"


def rate_random_graphs(folder: Path) -> None:
    from opgap.flows.prefect.server import prefect_server

    with prefect_server():
        trials = [*run_trials(folder, range(_GRAPHS))]
    names = dict.fromkeys(it.cell.target for it in trials)
    groups = {name: [it for it in trials if it.cell.target == name] for name in names}
    groups |= {name: [it for it in trials if it.setting == name] for name in graphs.SETTINGS}
    counts = "graphs", "gaps", "errors", "false passes", "false alarms"
    print_table(
        [
            "target or setting",
            *counts,
            "one fault: named first",
            "two faults: named first, or second",
        ],
        (_row(name, own) for name, own in {**groups, "all": trials}.items()),
    )
    masked = [it for it in trials if it.plant and it.outside == "pass"]
    print(f"Planted, with outputs that still pass: {len(masked)}")
    print("Wrong:", *(it for it in trials if not it.is_right), sep="\n  ")
    own = (it for it in trials if it.has_own_fault or it.outside == "error")
    print("With a fault of the backend's own:", *own, sep="\n  ")


def _row(name: str, trials: Sequence[Trial]) -> list[object]:
    shown = [it for it in trials if it.shows_its_plant]
    one, two = (
        [it.place_of_the_plant for it in shown if it.has_own_fault == has_two]
        for has_two in (False, True)
    )
    return [
        name,
        len(trials),
        sum(it.cell.verdict == "gap" for it in trials),
        sum(it.cell.verdict == "error" for it in trials),
        sum(it.is_false_pass for it in trials),
        sum(it.is_false_alarm for it in trials),
        f"{one.count(1)} of {len(one)}",
        f"{two.count(1)}, or {two.count(2)}, of {len(two)}",
    ]
