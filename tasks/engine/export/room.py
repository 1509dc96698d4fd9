"""Refuses a model whose tensors surely would not fit the disk, before any is written."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from opgap.tasks.engine.inputs.storing import StoredSamples
from opgap.tasks.engine.model.eager import Eager
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.graphs.footprint import Footprint

_GIGABYTE = 2**30


def require_room(
    folder: Path,
    samples: StoredSamples,
    eager: Eager,
    footprints: Mapping[str, Footprint],
    tapped: int | None,
) -> None:
    """It counts one side of each comparison, since compression may save as much as the other."""
    sizing, needed = samples.sizing, 0
    for number, methods in enumerate(samples.schedule):
        is_tapped = number < (tapped or number + 1) and not (sizing and number in sizing.heavy)
        for name in {*methods}:
            own = eager[name].signature.dims
            size = sizing.of_sample[number] if sizing else {dim: own[dim][0] for dim in own}
            needed += footprints[name].returned(size) * methods.count(name)
            needed += footprints[name].computed(size) * is_tapped
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"The tensors of its {len(samples.schedule):,} sample(s) take at least"
            f" {needed / _GIGABYTE:,.1f} GB, and the store's disk has {free / _GIGABYTE:,.1f} GB"
            " free. Set 'tap_samples' or 'max_samples', list smaller 'sizes', or choose another"
            " --store."
        )
