"""Writes a model's samples: from files, from its example, or from its own loops."""

import contextlib
import itertools
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.export import ExportedProgram

from opgap.artifacts.facts import Sizing
from opgap.artifacts.files import CALIBRATION, INPUTS
from opgap.artifacts.report.schema import InputSummary
from opgap.artifacts.report.wording import listed
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.methods import Drive
from opgap.configs.models import ModelConfig
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.inputs.reading import read_samples
from opgap.tasks.engine.inputs.sizing import Sizer
from opgap.tasks.engine.inputs.varying import Variation, validator
from opgap.tasks.engine.model.driving import Drives, record_drive
from opgap.tasks.engine.model.eager import Eager
from opgap.tasks.engine.model.errors import InputError, ModelError
from opgap.tasks.engine.model.items import Item
from opgap.tasks.engine.model.loaded import LoadedApp
from opgap.tasks.engine.model.signature import Signature
from opgap.tasks.engine.model.user_code import pickle_with_code
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.samples import (
    Call,
    Sample,
    Schedule,
    open_samples,
    write_samples,
)
from opgap.tasks.graphs.tensors import write_sequence

DRIVEN_OUTPUTS = "driven.parquet"
"""What the calls for prompts returned, until it has become part of the eager outputs."""
_DISK_SHARES = 10


@dataclass(frozen=True)
class StoredSamples:
    summary: InputSummary
    sizing: Sizing | None
    schedule: Schedule
    calibration_schedule: Schedule
    drives: Drives | None
    items: Sequence[Sequence[Item]]
    """Of each sample that was read from a file."""
    why_unjudged: str | None = None


def store_samples(
    folder: Path, model: ModelConfig, app: LoadedApp, methods: Eager, warnings: list[str]
) -> StoredSamples:
    signatures = {name: method.signature for name, method in methods.items()}
    examples = [Call(name, signature.example) for name, signature in signatures.items()]
    first, drives = examples[0].method, None
    items: list[Sequence[Item]] = [[it] for it in app.prompts]

    def from_files(paths: Sequence[Path], is_test: bool) -> Iterator[Sample]:
        """They are the first method's."""
        loaded, signature = app.methods[first], signatures[first]
        has_labels = is_test and model.uses_labels
        for tensors, own in read_samples(paths, model, loaded, signature, warnings, has_labels):
            items.extend([own] * is_test)
            yield [Call(first, tensors), *examples[1:]]

    given: Iterable[Sample] = from_files(model.inputs, True) if model.inputs else [examples]
    calibration: Iterable[Sample] = from_files(model.calibration, False)
    if app.drives:
        if not app.prompts and (model.inputs or model.calibration):
            raise ModelError(
                "A model with a drive brings its own inputs. Read the files in the drive."
            )
        drives = Drives(_pickled(app.drives, warnings), signatures)
        # A user's own loop may change the modules between calls, as no program would.
        kept = folder / DRIVEN_OUTPUTS if app.prompts else None
        given = _recorded_drives(app.drives, methods, drives, examples, warnings, kept)
        calibration = (
            record_drive(it, methods, Drives(b"", {}), []) for it in app.calibration_drives
        )
    if not (model.calibration or (app.drives and not model.is_script)):
        calibration = _calibration_of_script(app, signatures)
    schedule = write_samples(folder / INPUTS, given)
    calibrating = write_samples(folder / CALIBRATION, calibration)
    is_random = app.methods[first].example_is_random
    summary = InputSummary(
        origin="files" if model.inputs or app.prompts else "random" if is_random else "example",
        samples=len(schedule),
        calibration_samples=len(calibrating),
    )
    return StoredSamples(summary, None, schedule, calibrating, drives, items)


def with_varied_samples(
    folder: Path,
    stored: StoredSamples,
    methods: Eager,
    programs: Mapping[str, ExportedProgram],
    can_add: bool,
    warnings: list[str],
    prompts: int = 0,
) -> StoredSamples:
    """Where the given ones are constant, and so could not show most faults.

    After `prompts`, that is asked only of the methods that those do not reach.
    """
    called = {name for it in stored.schedule[prompts:] for name in it}
    signatures = {name: method.signature for name, method in methods.items() if name in called}
    with (
        open_samples(folder / INPUTS, stored.schedule) as given,
        open_samples(folder / CALIBRATION, stored.calibration_schedule) as calibration,
    ):
        given = given[prompts:]
        variation = Variation(signatures, programs, given)
        if not variation.constant_inputs:
            return stored
        added = variation.from_calibration(given[0], () if prompts else calibration)
        kind = "of the calibration samples"
        if not added and can_add:
            is_valid = validator(methods, programs, given[0])
            added, kind = [*variation.drawn(given[0], is_valid)], "seeded random sample(s)"
    names = listed([f"'{it}'" for it in variation.constant_inputs], ", ")
    said = f"The samples hardly vary in {names}, which would hide most faults"
    if not added:
        why = f"{said}, and opgap could make no others. Give real ones with 'inputs' or --inputs."
        return replace(stored, why_unjudged=why)
    remedy = "" if prompts else " Give real ones with 'inputs' or --inputs."
    warnings.append(f"{said}. So opgap added {len(added)} {kind}.{remedy}")
    schedule = _rewritten(folder / INPUTS, stored.schedule, lambda own: itertools.chain(own, added))
    counts = {"samples": len(schedule), "added_samples": 0 if prompts else len(added)}
    return replace(stored, schedule=schedule, summary=stored.summary.model_copy(update=counts))


def with_other_sizes(folder: Path, stored: StoredSamples, sizer: Sizer) -> StoredSamples:
    if not sizer.is_dynamic:
        return stored
    added = stored.summary.added_samples
    first = len(stored.schedule) - added if added else 0
    schedule = _rewritten(folder / INPUTS, stored.schedule, lambda own: sizer.extend(own, first))
    counts = {"samples": len(schedule), "resized_samples": sizer.added}
    summary = stored.summary.model_copy(update=counts)
    return replace(stored, schedule=schedule, summary=summary, sizing=sizer.sizing())


def with_more_calls(
    folder: Path, stored: StoredSamples, rounds: int, is_large: bool, encoders: Collection[str]
) -> StoredSamples:
    """Each sample goes on with the inputs of those that follow it and have its shapes."""
    summary, sizing, count = stored.summary, stored.sizing, len(stored.schedule)
    given, extra = summary.samples - summary.resized_samples, []
    if sizing and sizing.revisit and rounds > 1:
        # A reset loads the program anew, so only within a sample can one size follow another.
        largest = sizing.revisit[0]
        extra.append([largest, largest + 1])
        more = {"of_sample": (*sizing.of_sample, sizing.of_sample[largest]), "mixed": (count,)}
        more["heavy"] = (*sizing.heavy, *[count] * (largest in sizing.heavy))
        counts = {"samples": count + 1, "resized_samples": summary.resized_samples + 1}
        stored = replace(
            stored, sizing=sizing.model_copy(update=more), summary=summary.model_copy(update=counts)
        )
    # The given samples show how the state carries on, and the last how it does between sizes.
    few = dict.fromkeys(range(given, count), 1) | {count: min(rounds, 2)} if is_large else {}
    # A decoder's calls all belong to one encoding, which it may keep from the first.
    turning = 0 if encoders else given
    schedule = _rewritten(
        folder / INPUTS,
        stored.schedule,
        lambda own: _lengthened(own, turning, rounds, encoders, extra, few),
    )
    calibrating = _rewritten(
        folder / CALIBRATION,
        stored.calibration_schedule,
        lambda own: _lengthened(own, len(own), rounds, encoders),
    )
    return replace(stored, schedule=schedule, calibration_schedule=calibrating)


def _lengthened(
    samples: Sequence[Sample],
    given: int,
    rounds: int,
    once: Collection[str],
    extra: Sequence[list[int]] = (),
    fewer: Mapping[int, int] = {},
) -> Iterator[Iterator[Call]]:
    """The first `given` take turns. Each of `extra` lists the samples that a new one goes round."""
    alike: dict[str, list[int]] = defaultdict(list)
    for number, sample in enumerate(samples[:given]):
        shapes = [(call.method, [it.shape for it in call.inputs]) for call in sample]
        alike[str(shapes)].append(number)
    turns = {
        it: (own[at : at + rounds] + own[: min(at, rounds)])
        for own in alike.values()
        for at, it in enumerate(own)
    }
    for at, own in enumerate((*(turns.get(it, [it]) for it in range(len(samples))), *extra)):
        numbers = itertools.islice(itertools.cycle(own), fewer.get(at, rounds))
        calls = ((turn, call) for turn, it in enumerate(numbers) for call in samples[it])
        yield (call for turn, call in calls if not (turn and call.method in once))


def _rewritten(
    file: Path, schedule: Schedule, change: Callable[[Sequence[Sample]], Iterable[Iterable[Call]]]
) -> Schedule:
    before = file.rename(file.with_suffix(".before"))
    with open_samples(before, schedule) as samples:
        written = write_samples(file, change(samples))
    before.unlink()
    return written


def _pickled(drives: Sequence[Drive], warnings: list[str]) -> bytes:
    try:
        return pickle_with_code([*drives])
    except Exception as error:
        warnings.append(
            f"The drive cannot be copied to another process ({error}). So each call was checked on"
            " the float model's inputs, but the loop was not run on the device's own outputs. To"
            " check that too, keep what cannot be pickled out of the drive."
        )
        return pickle_with_code([])


def _recorded_drives(
    drives: Sequence[Drive],
    methods: Eager,
    notes: Drives,
    examples: Sample,
    warnings: list[str],
    kept: Path | None,
) -> Iterator[Sample]:
    """Writes each result that is one tensor to `kept`."""
    called: set[str] = set()

    def keep(number: int, call: int, result: object) -> None:
        # Whether all of them fit the disk is only known later.
        has_room = kept and kept.stat().st_size * _DISK_SHARES < shutil.disk_usage(kept).free
        if writer and has_room and isinstance(result, torch.Tensor):
            write_sequence(writer, "output", number, [result], call)

    with TensorWriter(kept) if kept else contextlib.nullcontext() as writer:
        for number, drive in enumerate(counted(drives, "the float model, loop")):
            sample = record_drive(drive, methods, notes, warnings, partial(keep, number))
            called.update(call.method for call in sample)
            yield sample
    if idle := [call for call in examples if call.method not in called]:
        names = ", ".join(call.method for call in idle)
        warnings.append(f"The drive never calls {names}, which was checked on its example alone.")
        yield idle


def _calibration_of_script(app: LoadedApp, signatures: Mapping[str, Signature]) -> Iterator[Sample]:
    """It may calibrate on larger batches than its program takes, which are cut."""
    for name, signature in signatures.items():
        for call in app.methods[name].calibration:
            tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
            with contextlib.suppress(InputError, ValueError):
                named = {
                    slot.name: it[: slot.lengths[0][-1]] if slot.lengths and it.dim() else it
                    for slot, it in zip(signature.slots, tensors, strict=True)
                }
                yield [Call(name, signature.complete(named, "calibration"))]
