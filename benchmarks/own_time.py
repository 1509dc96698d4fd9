"""Tells opgap's own CPU time from the time inside the steps that any lowering takes."""

import contextlib
import functools
import pkgutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from opgap.tasks.stages.pool import POOL

_XNNPACK = "executorch.backends.xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner"
_OWNERS = {
    "torch.export:export": "upstream",
    "torch.export:ExportedProgram.run_decompositions": "upstream",
    "torchao.quantization.pt2e.quantize_pt2e:prepare_pt2e": "upstream",
    "torchao.quantization.pt2e.quantize_pt2e:convert_pt2e": "upstream",
    "executorch.exir:to_edge_transform_and_lower": "upstream",
    "executorch.exir:EdgeProgramManager.to_executorch": "upstream",
    # A lowering calls opgap's planner, and that calls the backend's partitioner.
    "opgap.tasks.engine.partition.plan:Planner.partition": "own",
    f"{_XNNPACK}.partition": "upstream",
}


@contextlib.contextmanager
def counting_seconds(ledger: Path) -> Iterator[Counter[str]]:
    """Of the sweeps that run inside it. All of the flow's process counts as opgap's own."""
    run, start = POOL.run, time.process_time()
    seconds: Counter[str] = Counter()

    def run_counted(function: str, arguments: tuple[Any, ...], *others: Any) -> Any:
        return run(f"{__name__}:counted_job", (ledger, function, arguments), *others)

    ledger.write_text("")
    with patch.object(POOL, "run", run_counted):
        yield seconds
    seconds.update({"own": time.process_time() - start})
    for owner, spent in map(str.split, ledger.read_text().splitlines()):
        seconds.update({owner: float(spent)})


def counted_job(ledger: Path, function: str, arguments: tuple[Any, ...]) -> Any:
    """In a worker."""
    owners, marks = ["own"], [time.process_time()]

    def book() -> None:
        marks.append(time.process_time())
        with ledger.open("a") as file:
            file.write(f"{owners[-1]} {marks[-1] - marks[-2]}\n")

    def charged_to(owner: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*given: Any, **named: Any) -> Any:
            book()
            owners.append(owner)
            try:
                return original(*given, **named)
            finally:
                book()
                owners.pop()

        return call

    for path, owner in _OWNERS.items():
        holder, _, name = path.replace(":", ".").rpartition(".")
        place = pkgutil.resolve_name(holder)
        setattr(place, name, charged_to(owner, getattr(place, name)))
    return charged_to("own", pkgutil.resolve_name(function))(*arguments)
