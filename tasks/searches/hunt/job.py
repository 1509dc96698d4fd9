"""The work of a hunt."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgap.artifacts.hunts.folder import GRAPH, finding_file
from opgap.tasks.backends.base import load_backend
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tensors import dtype_name
from opgap.tasks.searches.hunt import catalog
from opgap.tasks.searches.hunt.answers import limit_of
from opgap.tasks.searches.hunt.graphs import Graph, layout_name
from opgap.tasks.searches.hunt.plan import Catch, Checked, Lead, Round, Script
from opgap.tasks.searches.hunt.rounds import Hunter
from opgap.tasks.searches.hunt.trials import Trials, export, with_scheme
from opgap.tasks.searches.repro.job import environment_for, run_script, write_repro
from opgap.tasks.stages.stored_cell import StoredCell


def collect_samples(stored: StoredCell, file: str) -> None:
    stored.store.write(file, catalog.collect().encode())


def check_again(stored: StoredCell, findings: Sequence[str]) -> Checked:
    """It raises if the target cannot run here."""
    target, fails = stored.cell.backend, dict[str, bool]()
    device = load_backend(target).device()
    with Trials(target) as trials:
        for finding in findings:
            if content := stored.store.read(finding_file(finding, GRAPH)):
                kind = trials.run(Graph.decode(content)).kind
                fails |= {finding: kind != "right"} if kind != "invalid" else {}
    return Checked(f"{device.ran_on} ({device.describe()})", fails)


def hunt(stored: StoredCell, plan: Round) -> Catch:
    warnings.simplefilter("ignore")
    samples = catalog.by_operator(Graph.decode(stored.store.read(plan.catalog) or b""))
    with Trials(stored.cell.backend) as trials:
        return Hunter(trials, samples, plan).hunt()


def write_and_run(stored: StoredCell, lead: Lead) -> Script:
    graph, target = Graph.decode(lead.graph), stored.cell.backend
    environment = environment_for(target)
    backend = load_backend(with_scheme(target, graph), is_dynamic=graph.is_dynamic)
    program, samples = export(graph)
    with tempfile.TemporaryDirectory() as scratch:
        folder, calibration = Path(scratch), samples if target.is_quantized else []
        limit_db = limit_of(target.numerics)
        write_repro(
            backend, Program(program), samples, calibration, folder, limit_db, target.is_quantized
        )
        ran = run_script(folder, environment, backend.script_needs)
        files = {it.name: it.read_bytes() for it in folder.iterdir() if it.suffix in (".py", ".pt")}
    return Script(files, ran, limit_db, [*_operator_lines(graph)])


def _operator_lines(graph: Graph) -> Iterator[str]:
    values = graph.run()[0]
    for step in graph.steps.values():
        given = values[step.sources[0]]
        kind = f"{layout_name(given)} {dtype_name(given.dtype)} {[*given.shape]}"
        yield f"`aten.{step.op}`, on {kind}"
