"""From a loaded model to its exported program, its samples and its eager outputs."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from opgap.artifacts.files import CALIBRATION, EAGER_OUTPUTS, INPUTS
from opgap.artifacts.records import ModelFacts, Sizing
from opgap.artifacts.report.schema import InputSummary
from opgap.artifacts.tables.tensors import TensorReader, TensorWriter
from opgap.configs.dims import size_text
from opgap.configs.precisions import FP32, lowest, precision_of
from opgap.configs.sources import Source, SourceKind
from opgap.configs.sweep import Model
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.errors import InputError, ModelError
from opgap.tasks.engine.precision.casting import cast_module
from opgap.tasks.engine.samples.reading import read_samples
from opgap.tasks.engine.samples.sizing import Sizer
from opgap.tasks.engine.tracing import fingerprint, provenance
from opgap.tasks.engine.tracing.eager import (
    Outputs,
    agrees,
    attributes_changed_by,
    find_diverging_module,
    run_calls,
    run_eager,
    run_sample,
)
from opgap.tasks.engine.tracing.loaded import LoadedModel
from opgap.tasks.engine.tracing.signature import Signature, Tensors
from opgap.tasks.engine.tracing.trace import simplify_interface, trace
from opgap.tasks.graphs.operators import (
    call_nodes,
    first_tensor,
    is_compute,
    is_quantization,
    is_random,
)
from opgap.tasks.graphs.samples import Call, ModelData, Sample, read_sample, write_samples
from opgap.tasks.graphs.tensors import dtype_name, lay_out, read_sequence, write_sequence


@dataclass(frozen=True)
class Export:
    module: torch.nn.Module
    signature: Signature
    program: ExportedProgram
    data: ModelData

    def diverging_module(self) -> str | None:
        """The first whose exported operators disagree with eager PyTorch, on any sample."""
        exported, compared = (
            self.program.module(check_guards=False),
            _compared_outputs(self.program),
        )
        limit_db = self.data.facts.precision.limit_db
        with self.data.read(INPUTS) as inputs, self.data.read(EAGER_OUTPUTS) as eager:
            for number in self.data.facts.samples_at(None):
                sample = read_sample(inputs, number)
                for call, outputs in enumerate(self._run_exported(exported, sample, number)):
                    pairs = zip(read_sequence(eager, "output", number, call), compared, strict=True)
                    if not all(
                        agrees(expected, outputs[at][1], limit_db) for expected, at in pairs
                    ):
                        given = sample[call].inputs
                        return find_diverging_module(
                            self.module, self.program, self.signature, given
                        )
        return None

    def cast(self, module: torch.nn.Module, dtype: str) -> ExportedProgram | None:
        """As a user ships `model.half()`. Unlike a cast graph, it keeps deliberate upcasts."""
        signature = self.signature
        try:
            traced = trace(cast_module(module, dtype), signature, dtype)
            program = simplify_interface(traced, signature, [], dtype)
            # Export alone accepts some mixed dtypes that no kernel does.
            run_eager(module, *signature.nest(signature.example, dtype))
        except Exception as error:
            print(f"The model does not run in {dtype}, so the float graph will be cast: {error}")
            return None
        provenance.copy_origins(self.program, program)
        return program

    def _run_exported(
        self, exported: torch.nn.Module, sample: Sample, number: int
    ) -> list[Outputs]:
        arguments = self.signature.program_arguments
        try:
            return run_calls(exported, ((lay_out(arguments, it.inputs), {}) for it in sample))
        except RuntimeError as error:
            size = size_text(self.signature.size_of(sample[0].inputs, f"sample {number}"))
            raise ModelError(
                f"The model runs on sample {number}{f' ({size})' if size else ''}, but its exported"
                f" graph does not: {error}\nExport assumed something of the example that is not"
                " true of this sample. Narrow 'dims', write a multiple as 4*name, or list 'sizes'."
            ) from error


def export_model(loaded: LoadedModel, model: Model, folder: Path) -> Export:
    """Writes the samples and the eager outputs into the folder."""
    # Export never takes this path, which zeroes padded positions, so the reference must not either.
    torch.backends.mha.set_fastpath_enabled(False)
    signature = Signature(loaded, model)
    warnings = [*loaded.warnings, *signature.dynamism.warnings]
    module = loaded.model if loaded.eager is None else loaded.eager
    module = module.module() if isinstance(module, ExportedProgram) else module
    inputs, sizing = _store_samples(folder, model, loaded, signature, warnings)

    with TensorReader(folder / INPUTS) as reader, TensorWriter(folder / EAGER_OUTPUTS) as writer:
        first = read_sample(reader, 0)
        # In eager mode first: its errors are plainer than export's, and it reveals dataclasses.
        names = [name for name, _ in run_sample(module, signature, first, 0)[0]]
        program = _export(loaded, signature, warnings)
        compared = _compared_outputs(program)
        for number in range(inputs.samples):
            by_call = run_sample(module, signature, read_sample(reader, number), number)
            for call, outputs in enumerate(by_call):
                write_sequence(writer, "output", number, (outputs[at][1] for at in compared), call)

    calls = list(call_nodes(program.graph_module))
    warnings += _doubts(calls, signature, attributes_changed_by(module, signature, first[0].inputs))
    facts = ModelFacts(
        arguments=signature.program_arguments,
        output_names=tuple(names[position] for position in compared),
        inputs=inputs,
        weight_bytes=sum(tensor.nbytes for tensor in fingerprint.weights(program)),
        is_random=any(map(is_random, calls)),
        is_quantized=any(map(is_quantization, calls)),
        warnings=tuple(dict.fromkeys(warnings)),
        sizing=sizing,
        is_symbolic=bool(program.range_constraints),
        dtype=narrowest_dtype(program),
    )
    return Export(module, signature, program, ModelData(facts, folder.joinpath))


def _doubts(calls: list[Node], signature: Signature, attributes: list[str]) -> Iterator[str]:
    if any(map(is_random, calls)):
        yield "The model draws random numbers, which no backend will reproduce."
    if any(map(is_quantization, calls)):
        yield "The model is already quantized, so the reference is the quantized model, not float."
    if signature.program_arguments != signature.arguments:
        yield "Export fixed the string arguments, and the program takes None for them."
    if attributes:
        yield (
            f"forward changes the Python attribute '{attributes[0]}', which the program cannot"
            " keep. Only a first call is compared. Make it a buffer if later calls depend on it."
        )


def _store_samples(
    folder: Path, model: Model, loaded: LoadedModel, signature: Signature, warnings: list[str]
) -> tuple[InputSummary, Sizing | None]:
    def write(name: str, inputs: Iterable[Tensors]) -> int:
        return write_samples(folder / name, ([Call(FORWARD, tensors)] for tensors in inputs))

    tests = read_samples(model.inputs, model, loaded, signature, warnings)
    calibration = read_samples(model.calibration, model, loaded, signature, warnings)
    if not model.calibration:
        calibration = _fitting(loaded.calibration, signature)
    given = tests if model.inputs else [signature.example]
    sizer = Sizer(signature, model.sizes)
    # An import's samples are those that its dump was made from.
    is_imported = Source.parse(model.source).kind is SourceKind.ETRECORD
    summary = InputSummary(
        origin="files" if model.inputs else "random" if loaded.example_is_random else "example",
        samples=write(INPUTS, given if is_imported else sizer.extend(given)),
        resized_samples=sizer.added,
        calibration_samples=write(CALIBRATION, calibration),
    )
    return summary, None if is_imported else sizer.sizing()


def _fitting(calls: Iterable[Any], signature: Signature) -> Iterator[Tensors]:
    """A script may calibrate on batches that its program does not take."""
    for call in calls:
        tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
        with contextlib.suppress(InputError, ValueError):
            names = (slot.name for slot in signature.slots)
            yield signature.complete(dict(zip(names, tensors, strict=True)), "calibration")


def narrowest_dtype(program: ExportedProgram) -> str:
    """Of the floats that it computes."""
    tensors = (first_tensor(node) for node in call_nodes(program.graph_module) if is_compute(node))
    names = {dtype_name(tensor.dtype) for tensor in tensors if tensor is not None}
    return lowest([FP32, *map(precision_of, names)]).dtype


def _export(loaded: LoadedModel, signature: Signature, warnings: list[str]) -> ExportedProgram:
    if isinstance(loaded.model, ExportedProgram):
        program, module = loaded.model, loaded.eager
    else:
        program, module = trace(loaded.model, signature), loaded.model
    provenance.stamp_origins(program, module)
    return simplify_interface(program, signature, warnings)


def _compared_outputs(program: ExportedProgram) -> list[int]:
    """Which outputs the program computes. The rest are constants, such as None."""
    specs = program.graph_signature.output_specs
    returned = [spec for spec in specs if spec.kind is OutputKind.USER_OUTPUT]
    compared = [i for i, spec in enumerate(returned) if not isinstance(spec.arg, ConstantArgument)]
    if not compared:
        raise ModelError("The model returns no tensor, so there is nothing to compare.")
    return compared
