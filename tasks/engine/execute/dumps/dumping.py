"""Runs the recorded program with an ETDump, and reads the operators' tensors from it."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from opgap.artifacts.files import ATEN_PROGRAM, DEBUG_BUFFER, DEVICE, ETDUMP, NODES, PTE
from opgap.artifacts.records import Binary, TensorCapture
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import NodeRow
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.targets import Target
from opgap.tasks.devices.host import HostSession
from opgap.tasks.engine.compare.choosing import samples_to_tap
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.engine.execute.dumps.capture import DumpCapture
from opgap.tasks.engine.execute.dumps.etdump import read_etdump
from opgap.tasks.engine.execute.dumps.nodes import NodeGaps
from opgap.tasks.engine.execute.fidelity import Fidelity
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import read_program


def run_recorded(
    target: Target,
    binary: Binary,
    path_of: Callable[[str], Path],
    capture: DumpCapture,
    verdict: Judgement,
    fidelity: Fidelity,
    folder: Path,
) -> TensorCapture:
    """`path_of` finds the recorded program's files. A dump is of a sample's first call."""
    edge, numbers = path_of(ATEN_PROGRAM), samples_to_tap(verdict)
    nodes = NodeGaps(Program(read_program(path_of)), capture.plan) if edge.exists() else None
    # Twice, since a program may write into its inputs.
    samples = (capture.model.samples(numbers, target.casts_to) for _ in "ab")
    options = {"enable_etdump": True, "debug_buffer_size": capture.layout.buffer_bytes}
    with tempfile.TemporaryDirectory() as scratch, TensorWriter(folder / DEVICE) as writer:
        files = Path(scratch, ETDUMP), Path(scratch, DEBUG_BUFFER)
        fidelity.keep_outputs(sorted({*verdict.calls} - {*numbers}), writer)
        for number, (call, *_), (untouched, *_) in zip(numbers, *samples, strict=True):
            session = HostSession(path_of(PTE), **options)
            outputs = session.call(*call).outputs
            session.loaded.program.write_etdump_result_to_file(*map(str, files))
            logged = read_etdump(*files)[0]
            candidates = capture.write(writer, number, logged)
            if nodes:
                nodes.add(writer, number, untouched.inputs, logged, candidates)
            own = binary.model_outputs(capture.model.facts, call.method, call.inputs, outputs)
            fidelity.compare(number, 0, own, writer)
            for file in files:
                if target.devtools and number == numbers[0]:
                    shutil.copy(file, folder)
                file.unlink()
    if nodes:
        write_rows(folder / NODES, NodeRow, nodes.rows())
    return TensorCapture(
        method="dump",
        taps=capture.taps,
        is_faithful=fidelity.is_faithful,
        is_exact=fidelity.is_exact,
        calls=dict.fromkeys(numbers, (0,)),
        has_nodes=nodes is not None,
        has_devtools_files=target.devtools,
    )
