"""Ethos-U: Vela compiles each TOSA graph for the accelerator, and estimates its cost."""

import copy
import csv
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from executorch.backends.arm.arm_vela import VelaCompileResult
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from opgap.artifacts.report.schema import Estimates
from opgap.tasks.backends.arm.adapter import Tosa
from opgap.tasks.backends.base import Written
from opgap.tasks.compat import patches
from opgap.tasks.graphs.delegation.rules import NeedsCompute
from opgap.tasks.graphs.delegation.traits import Traits

_MEMORIES = {"sram": "SRAM", "dram": "DRAM", "on_chip_flash": "flash", "off_chip_flash": "flash"}


@dataclass(frozen=True)
class _Compiled:
    tosa: bytes
    summary: dict[str, str]


_COMPILED: dict[bytes, _Compiled] = {}
"""By a delegate's bytes, since each method is lowered by an adapter of its own."""


class EthosU(Tosa):
    script_needs = "tosa-tools and ethos-u-vela"
    compile_spec_class = "ethosu:EthosUCompileSpec"

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        """Vela refuses a graph whose operators have cancelled each other."""
        shared = Tosa.traits(partitioner)
        return replace(shared, rules=(*shared.rules, NeedsCompute()))

    def to_edge(self, program: ExportedProgram, partitioner: Any) -> EdgeProgramManager:
        def compile_graph(run_vela: Any, tosa: bytes, spec: EthosUCompileSpec) -> VelaCompileResult:
            if not self.makes_program:
                return VelaCompileResult(bytes(tosa))
            with tempfile.TemporaryDirectory() as folder:
                result = run_vela(tosa, copy.deepcopy(spec).dump_intermediate_artifacts_to(folder))
                lines = next(Path(folder).rglob("*_summary_*.csv")).read_text().splitlines()
            _COMPILED[result.processed_bytes] = _Compiled(bytes(tosa), next(csv.DictReader(lines)))
            return result

        with patches.ETHOSU_COMPILE.around(compile_graph):
            return super().to_edge(program, partitioner)

    def ir_of(self, delegate: LoweredBackendModule) -> tuple[bytes, Collection[str]]:
        content = delegate.processed_bytes
        return _COMPILED[content].tosa if self.makes_program else content, ()

    def obstacles(self, program: ExportedProgram) -> Iterator[str]:
        yield from super().obstacles(program)
        if any(
            it.original_module.graph_signature.buffers_to_mutate
            for _, it in self.delegates_in(program)
        ):
            yield "one of them keeps a buffer of its own"

    def write(self, edge: EdgeProgramManager, folder: Path, **config: Any) -> Written:
        programs = map(edge.exported_program, edge.methods if self.makes_program else ())
        delegates = [it for program in programs for _, it in self.delegates_in(program)]
        summaries = [_COMPILED[it.processed_bytes].summary for it in delegates]
        written = super().write(edge, folder, **config)
        return replace(written, estimates=_estimates(summaries)) if summaries else written


def _estimates(summaries: list[dict[str, str]]) -> Estimates:
    """Partitions run in turn and share their working memory. Their weights are all kept."""
    first, memory = summaries[0], dict[str, int]()
    of_weights = first["weights_storage_area"].lower().replace("-", "_").replace(" ", "_")
    for column, name in _MEMORIES.items():
        sizes = [round(float(it[f"{column}_memory_used"]) * 1024) for it in summaries]
        memory[name] = memory.get(name, 0) + (sum if column == of_weights else max)(sizes)
    return Estimates(
        by="Vela",
        system=", ".join(
            first[it] for it in ("accelerator_configuration", "system_config", "memory_mode")
        ),
        cycles=sum(round(float(it["cycles_total"])) for it in summaries),
        milliseconds=sum(float(it["inference_time"]) * 1000 for it in summaries),
        memory_bytes={name: size for name, size in memory.items() if size},
    )
