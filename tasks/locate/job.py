"""Stores a piece of a model as a model of its own, which the later stages can take as it is."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.fx import Node

from opgap.artifacts import results
from opgap.artifacts.parquet import read_rows, write_rows
from opgap.artifacts.results import Argument, Exported, Handled
from opgap.artifacts.searches import CutOut, Part
from opgap.artifacts.store import Store
from opgap.artifacts.tables import HandleRow
from opgap.artifacts.tensors import TensorWriter
from opgap.tasks.export.eager import run_eager
from opgap.tasks.export.sources import seed_everything
from opgap.tasks.graphs.operators import producer
from opgap.tasks.graphs.program import Evaluation, Program
from opgap.tasks.graphs.saving import load_program, save_program, varying_axes
from opgap.tasks.graphs.sizes import read_inputs
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import dtype_name, is_channels_last, lay_out, write_sequence
from opgap.tasks.handles.numbering import functionalize
from opgap.tasks.handles.resolution import resolve
from opgap.tasks.locate.cutting import cut, is_unit

_MOST_CALIBRATION_SAMPLES = 16


def list_units(store: Store, exported: Exported, handled: Handled) -> list[int]:
    program = Program(load_program(store, handled, exported))
    return [get_tag(node, HANDLE) for node in program.calls if is_unit(program, node)]


def cut_out(store: Store, entry: str, exported: Exported, handled: Handled, part: Part) -> CutOut:
    """Its operators keep their handles, and its inputs are the float model's own tensors."""
    whole = Program(load_program(store, handled, exported))
    piece = cut(whole, part.handles)
    arguments = tuple(
        Argument(
            name=f"x{index}",
            dtype=dtype_name(node.meta["val"].dtype),
            channels_last=part.keeps_layouts and is_channels_last(node.meta["val"]),
        )
        for index, node in enumerate(piece.inputs)
    )

    def values(name: str, samples: Iterable[int]) -> list[list[torch.Tensor]]:
        path, found = store.path(exported, name), []
        for inputs in read_inputs(path, exported.arguments, samples, size=part.fixed_size):
            seed_everything()
            evaluation = Evaluation(whole, inputs)
            found.append([evaluation.value(node) for node in piece.inputs])
        return found

    samples = values(results.INPUTS, part.samples)
    source, numbers = exported.calibration
    calibration = values(source, numbers[:_MOST_CALIBRATION_SAMPLES]) if part.is_calibrated else []
    shapes = tuple(None if part.fixed_size else _dynamic_axes(whole, node) for node in piece.inputs)
    example = lay_out(arguments, samples[0])
    traced = torch.export.export(
        piece.module, example, dynamic_shapes=shapes if any(shapes) else None
    )
    program = functionalize(traced)
    table = _table_of(read_rows(store.path(handled, results.HANDLES), HandleRow), traced)
    resolve(program, table, [None] * len(program.outputs))
    outputs = [
        [value for _, value in run_eager(piece.module, lay_out(arguments, sample), {})]
        for sample in samples
    ]
    with store.draft() as draft:
        save_program(program.exported, draft)
        write_rows(draft / results.HANDLES, HandleRow, table)
        _write(draft / results.INPUTS, "input", samples)
        _write(draft / results.CALIBRATION, "input", calibration)
        for name in (results.EAGER_OUTPUTS, results.REFERENCE):
            _write(draft / name, "output", outputs)
        if exported.user_code:
            (draft / results.USER_CODE).write_bytes(
                store.path(exported, results.USER_CODE).read_bytes()
            )
        counts = {
            "samples": len(samples),
            "resized_samples": 0,
            "calibration_samples": len(calibration),
        }
        own = {
            "entry": entry,
            "arguments": arguments,
            "output_names": tuple(map(str, range(len(program.outputs)))),
            "inputs": exported.inputs.model_copy(update=counts),
            "is_symbolic": bool(traced.range_constraints),
        }
        cleared = dict.fromkeys(("sizing", "half", "diverging_module"))
        keys = tuple((get_tag(node, HANDLE), producer(node)[1]) for node in program.outputs)
        result = CutOut(
            entry=entry,
            export=exported.model_copy(update=own | cleared),
            handles=Handled(
                entry=entry, operators=sum(it.is_compute for it in table), outputs=keys
            ),
        )
        return store.commit(draft, result)


def _dynamic_axes(whole: Program, node: Node) -> dict[int, Any] | None:
    axes = varying_axes(whole.exported, node.meta["val"])
    return {axis: Dim.AUTO(min=low, max=high) for axis, (low, high) in axes.items()} or None


def _table_of(rows: Sequence[HandleRow], traced: torch.export.ExportedProgram) -> list[HandleRow]:
    present = {get_tag(node, HANDLE) for node in Program(traced).calls}
    return [
        replace(row, origin=row.debug_handle)
        for row in rows
        if row.debug_handle in present and not row.expression
    ]


def _write(path: Path, kind: Any, samples: Sequence[Sequence[Any]]) -> None:
    with TensorWriter(path) as writer:
        for number, sample in enumerate(samples):
            write_sequence(writer, kind, number, sample)
