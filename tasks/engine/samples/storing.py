"""Writes a model's samples: from files, from its example, or from its own loops."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from opgap.artifacts.files import CALIBRATION, INPUTS
from opgap.artifacts.records import Sizing
from opgap.artifacts.report.schema import InputSummary
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.methods import Drive
from opgap.configs.sweep import Model
from opgap.tasks.engine.errors import InputError, ModelError
from opgap.tasks.engine.samples.reading import read_samples
from opgap.tasks.engine.samples.sizing import Sizer
from opgap.tasks.engine.tracing.driving import Drives, freeze_drives, record_drive
from opgap.tasks.engine.tracing.eager import Eager
from opgap.tasks.engine.tracing.loaded import LoadedApp
from opgap.tasks.engine.tracing.signature import Signature
from opgap.tasks.graphs.samples import Call, Sample, Schedule, read_sample, write_samples


@dataclass(frozen=True)
class StoredSamples:
    summary: InputSummary
    sizing: Sizing | None
    schedule: Schedule
    calibration_schedule: Schedule
    drives: Drives | None


def store_samples(
    folder: Path, model: Model, app: LoadedApp, methods: Eager, warnings: list[str]
) -> StoredSamples:
    signatures = {name: method.signature for name, method in methods.items()}
    examples = [Call(name, signature.example) for name, signature in signatures.items()]
    first, drives = examples[0].method, None

    def from_files(paths: Sequence[Path]) -> Iterator[Sample]:
        """They are the first method's."""
        read = read_samples(paths, model, app.methods[first], signatures[first], warnings)
        return ([Call(first, tensors), *examples[1:]] for tensors in read)

    given: Iterable[Sample] = from_files(model.inputs) if model.inputs else [examples]
    calibration: Iterable[Sample] = from_files(model.calibration)
    if app.drives:
        if not app.prompts and (model.inputs or model.calibration):
            raise ModelError(
                "A model with a drive brings its own inputs. Read the files in the drive."
            )
        drives = Drives(_frozen(app.drives, warnings), signatures)
        given = _driven(app.drives, methods, drives, examples, warnings)
        calibration = (record_drive(it, methods, Drives(b"", {})) for it in app.calibration_drives)
    elif not model.calibration:
        calibration = _of_a_script(app, signatures)
    # An import's samples are those that its dump was made from, and a prompt's size is its own.
    is_sized = not (model.is_imported or app.prompts)
    sizer = Sizer(signatures, model.sizes)
    schedule = write_samples(folder / INPUTS, sizer.extend(given) if is_sized else given)
    calibrating = write_samples(folder / CALIBRATION, calibration)
    is_random = app.methods[first].example_is_random
    summary = InputSummary(
        origin="files" if model.inputs or app.prompts else "random" if is_random else "example",
        samples=len(schedule),
        resized_samples=sizer.added,
        calibration_samples=len(calibrating),
    )
    return StoredSamples(
        summary, sizer.sizing() if is_sized else None, schedule, calibrating, drives
    )


def with_more_calls(folder: Path, stored: StoredSamples, rounds: int) -> StoredSamples:
    """Each sample goes on with the inputs of those that follow it and have its shapes."""
    given = stored.summary.samples - stored.summary.resized_samples
    calibrating = stored.calibration_schedule
    return replace(
        stored,
        schedule=_lengthen(folder / INPUTS, stored.schedule, given, rounds),
        calibration_schedule=_lengthen(folder / CALIBRATION, calibrating, len(calibrating), rounds),
    )


def _lengthen(file: Path, schedule: Schedule, given: int, rounds: int) -> Schedule:
    short = file.rename(file.with_suffix(".short"))
    with TensorReader(short) as reader:

        def read(number: int) -> Sample:
            return read_sample(reader, number, schedule[number])

        alike: dict[str, list[int]] = defaultdict(list)
        for number in range(given):
            shapes = [(call.method, [it.shape for it in call.inputs]) for call in read(number)]
            alike[str(shapes)].append(number)
        following = {
            it: after for own in alike.values() for it, after in itertools.pairwise([*own, own[0]])
        }

        def longer(number: int) -> Iterator[Call]:
            for _ in range(rounds):
                yield from read(number)
                number = following.get(number, number)

        written = write_samples(file, ([*longer(number)] for number in range(len(schedule))))
    short.unlink()
    return written


def _frozen(drives: Sequence[Drive], warnings: list[str]) -> bytes:
    try:
        return freeze_drives([*drives])
    except Exception as error:
        warnings.append(
            f"The drive cannot be copied to another process ({error}), so it did not run free."
        )
        return freeze_drives([])


def _driven(
    drives: Sequence[Drive], methods: Eager, notes: Drives, examples: Sample, warnings: list[str]
) -> Iterator[Sample]:
    called: set[str] = set()
    for drive in drives:
        sample = record_drive(drive, methods, notes)
        called.update(call.method for call in sample)
        yield sample
    if idle := [call for call in examples if call.method not in called]:
        names = ", ".join(call.method for call in idle)
        warnings.append(f"The drive never calls {names}, which was checked on its example alone.")
        yield idle


def _of_a_script(app: LoadedApp, signatures: Mapping[str, Signature]) -> Iterator[Sample]:
    """It may calibrate on batches that its program does not take."""
    for name, signature in signatures.items():
        for call in app.methods[name].calibration:
            tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
            with contextlib.suppress(InputError, ValueError):
                named = dict(zip((slot.name for slot in signature.slots), tensors, strict=True))
                yield [Call(name, signature.complete(named, "calibration"))]
