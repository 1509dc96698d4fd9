"""python -m benchmarks [PART]..."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import (
    browsing,
    checking,
    comparison,
    cores,
    crashing,
    curing,
    features,
    generating,
    growth,
    history,
    hunting,
    large,
    latency,
    reading,
    releases,
    scaling,
    soak,
)
from benchmarks.faults import trials
from benchmarks.measuring import HERE, measure_sweep
from opgap.configs.errors import suggest
from opgap.tasks.stages.versions import library_versions
from opgap.tasks.workers.resources import GIGABYTE, default_worker_count, free_memory

PARTS: dict[str, Callable[[Path], None]] = {
    "comparison": comparison.compare_with_inspector,
    "crash": crashing.locate_crash,
    "check": checking.check_scripts,
    "live": checking.check_live,
    "features": features.time_features,
    "generation": generating.generate_in_four_bits,
    "generation-fp32": generating.generate_in_float,
    "llama-1b": partial(large.check_llama, 1.2, beside="7fa9a1b"),
    "llama-3b": partial(large.check_llama, 3.2),
    "layers": generating.rank_layers,
    "cure": curing.cure_classifier,
    "cure-language": curing.cure_language_model,
    "cure-pictures": curing.cure_convolutions,
    "cores": cores.add_a_core,
    "cores-llama": cores.generate_on_cores,
    "faults": trials.rate_random_graphs,
    "hunt": hunting.hunt_on_five_backends,
    "hunt-xnnpack": hunting.hunt_on_xnnpack,
    "releases": releases.compare_releases,
    "commands": reading.time_commands,
    "tensor": reading.time_one_tensor,
    "samples": scaling.scale_samples,
    "calls": scaling.scale_calls,
    "tokens": scaling.scale_tokens,
    "labels": scaling.scale_labelled_samples,
    "operators": scaling.scale_operators,
    "cells": scaling.scale_cells,
    "passes": scaling.shrink_tap_budget,
    "latency": latency.compare_latencies,
    "report": browsing.browse_report,
    "history": history.open_history,
    "store": growth.grow_store,
    "soak": soak.soak,
}


def main(chosen: list[str]) -> None:
    for name in set(chosen) - set(PARTS):
        sys.exit(f"There is no benchmark '{name}'. {suggest(name, PARTS)}")
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    print(f"{default_worker_count()} workers, {free_memory() / GIGABYTE:.0f} GB free; {versions}")
    for name in [
        name
        for name in os.environ
        if name.startswith(("PREFECT_", "OPGAP_STORE", "OPGAP_SHORTCUTS"))
    ]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="opgap-bench-") as scratch:
        os.environ.update(PREFECT_HOME=f"{scratch}/prefect", DO_NOT_TRACK="1", QNN_SDK_ROOT="")
        # So that no timed run creates Prefect's database.
        measure_sweep("--model", f"{HERE / 'models.py'}:tiny", "--store", f"{scratch}/first")
        for name in chosen or PARTS:
            print(f"\n## {name}\n", flush=True)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                PARTS[name](Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
