"""Runs the recorded program with an ETDump, and reads the operators' tensors from it."""

import shutil
import tempfile
from pathlib import Path

from opgap.artifacts import results
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.parquet import write_rows
from opgap.artifacts.progress import Progress
from opgap.artifacts.results import Built, Captured, Ran
from opgap.artifacts.store import Store
from opgap.artifacts.tables import NodeRow
from opgap.artifacts.tensors import TensorWriter
from opgap.configs.targets import Target
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.host import Host
from opgap.tasks.dumps.capture import DumpCapture
from opgap.tasks.dumps.etdump import read_etdump
from opgap.tasks.dumps.layout import DumpLayout
from opgap.tasks.dumps.nodes import NodeGaps
from opgap.tasks.execute.fidelity import Fidelity
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import read_program
from opgap.tasks.graphs.sizes import read_inputs


def run_recorded(
    store: Store, target: Target, progress: Progress, built: Built, shipped: Ran
) -> Captured:
    exported = progress.export
    assert exported is not None
    if built.is_delegated:
        # This loads the delegate's libraries.
        load_backend(target).device()
    layout = DumpLayout.model_validate_json(store.path(built, results.DUMP_LAYOUT).read_bytes())
    capture, edge = DumpCapture(store, progress, layout), store.path(built, results.ATEN_PROGRAM)
    nodes = NodeGaps(Program(read_program(edge)), capture.plan) if edge.exists() else None
    path, numbers = store.path(exported, results.INPUTS), shipped.samples_of(exported)
    samples = (read_inputs(path, exported.arguments, numbers, target.casts_to_half) for _ in "ab")
    with store.draft() as draft, tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, results.ETDUMP), Path(scratch, results.DEBUG_BUFFER)
        with (
            TensorWriter(draft / results.DEVICE) as writer,
            Fidelity(store, target, exported, shipped) as fidelity,
        ):
            # Twice, since a program may write into its inputs.
            for sample, inputs, untouched in zip(numbers, *samples, strict=True):
                program = store.path(built, results.PTE)
                outputs = Host().dump(program, inputs, layout.buffer_bytes, *files)
                logged = read_etdump(*files)[0]
                sightings = capture.write(writer, sample, logged)
                if nodes:
                    nodes.add(writer, sample, untouched, logged, sightings)
                fidelity.write(writer, sample, [outputs[at] for at in built.output_positions])
                for file in files:
                    if target.devtools and sample == numbers[0]:
                        shutil.copy(file, draft)
                    file.unlink()
        if nodes:
            write_rows(draft / results.NODES, NodeRow, nodes.rows())
        captured = Captured(
            entry=f"tensors/{content_key(built.entry, file_digest(draft / results.DEVICE))}",
            method="dump",
            taps=capture.taps,
            is_faithful=fidelity.is_faithful,
            is_exact=fidelity.is_exact,
            has_nodes=nodes is not None,
            has_devtools_files=target.devtools,
        )
        return store.commit(draft, captured)
