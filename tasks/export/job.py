"""The export stage's work."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.fx import Node

from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.report import Fingerprint, InputSummary
from opgap.artifacts.results import (
    CALIBRATION,
    EAGER_OUTPUTS,
    INPUTS,
    USER_CODE,
    Exported,
    Sizing,
)
from opgap.artifacts.store import Store, Stored
from opgap.artifacts.tensors import TensorReader, TensorWriter
from opgap.configs.dims import size_text
from opgap.configs.sources import Source, SourceKind
from opgap.configs.sweep import Model
from opgap.tasks.export import fingerprint, provenance
from opgap.tasks.export.eager import (
    Outputs,
    agrees,
    attributes_changed_by,
    find_diverging_module,
    run_eager,
    run_sample,
)
from opgap.tasks.export.errors import ModelError
from opgap.tasks.export.loaded import LoadedModel
from opgap.tasks.export.samples import read_samples
from opgap.tasks.export.signature import Sample, Signature
from opgap.tasks.export.sizing import Sizer
from opgap.tasks.export.sources import load_model
from opgap.tasks.export.tracing import simplify_interface, trace
from opgap.tasks.export.user_code import save_user_code
from opgap.tasks.graphs.operators import call_nodes, is_quantization, is_random
from opgap.tasks.graphs.saving import save_program
from opgap.tasks.graphs.tensors import lay_out, read_sequence, write_sequence
from opgap.tasks.toolchain import library_versions, toolchain_digest
from opgap.tasks.workers.shortcuts.lazy_code import generating_code_at_once

_BUILT_IN_NAMESPACES = ("aten", "prims", "higher_order", "quantized_decomposed", "torchao")


@generating_code_at_once()
def export_model(store: Store, model: Model, needs_half: bool) -> Exported:
    with provenance.noting_where_modules_are_built():
        loaded = load_model(model)
    # Export never takes this path, which zeroes padded positions, so the reference must not either.
    torch.backends.mha.set_fastpath_enabled(False)
    signature = Signature(loaded, model)
    warnings = [*loaded.warnings, *signature.dynamism.warnings]
    module = loaded.model.module() if isinstance(loaded.model, ExportedProgram) else loaded.model
    with store.draft() as draft:
        inputs, sizing = _store_samples(draft, model, loaded, signature, warnings)
        with TensorReader(draft / INPUTS) as reader:
            first = read_sequence(reader, "input", 0)
        # In eager mode first: its errors are plainer than export's, and it reveals dataclasses.
        names = [name for name, _ in run_sample(module, signature, first, 0)]
        program = _export(loaded, signature, warnings)
        compared = _compared_outputs(program)
        _store_eager_outputs(draft, module, signature, inputs.samples, compared)
        marks = Fingerprint(
            graph=fingerprint.graph_digest(program),
            weights=fingerprint.weights_digest(program),
            inputs=content_key([file_digest(draft / name) for name in (INPUTS, CALIBRATION)]),
            versions=library_versions(),
        )
        surroundings = fingerprint.sources_digest(program), toolchain_digest()
        user_code = None
        if _has_own_operators(model, program):
            user_code = save_user_code(model.source, str(model.import_path), draft)
        eager = [
            file_digest(file)
            for file in (draft / EAGER_OUTPUTS, draft / USER_CODE)
            if file.exists()
        ]
        entry = f"export/{content_key(marks.model_dump(), surroundings, eager)}"
        if known := store.find(entry, Exported):
            divergence = known.diverging_module
        else:
            divergence = _check_against_eager(draft, module, program, signature, inputs.samples)
            save_program(program, draft)
        calls = list(call_nodes(program.graph_module))
        warnings += _doubts(calls, signature, attributes_changed_by(module, signature, first))
        exported = Exported(
            entry=entry,
            arguments=signature.program_arguments,
            output_names=tuple(names[position] for position in compared),
            inputs=inputs,
            fingerprint=marks,
            weight_bytes=sum(tensor.nbytes for tensor in fingerprint.weights(program)),
            diverging_module=divergence,
            is_random=any(map(is_random, calls)),
            is_quantized=any(map(is_quantization, calls)),
            warnings=tuple(dict.fromkeys(warnings)),
            user_code=user_code,
            sizing=sizing,
            is_symbolic=bool(program.range_constraints),
        )
        store.commit(draft, exported)
    if needs_half and not isinstance(loaded.model, ExportedProgram):
        half = _export_half(store, exported, module, program, signature)
        return exported.model_copy(update={"half": half})
    return exported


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
    draft: Path, model: Model, loaded: LoadedModel, signature: Signature, warnings: list[str]
) -> tuple[InputSummary, Sizing | None]:
    def write(name: str, samples: Iterable[Sample]) -> int:
        count = 0
        with TensorWriter(draft / name) as writer:
            for count, sample in enumerate(samples, 1):
                write_sequence(writer, "input", count - 1, sample)
        return count

    tests = read_samples(model.inputs, model, loaded, signature, warnings)
    calibration = read_samples(model.calibration, model, loaded, signature, warnings)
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


def _export(loaded: LoadedModel, signature: Signature, warnings: list[str]) -> ExportedProgram:
    if isinstance(loaded.model, ExportedProgram):
        program, module = loaded.model, None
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


def _store_eager_outputs(
    draft: Path, module: torch.nn.Module, signature: Signature, count: int, compared: list[int]
) -> None:
    with TensorReader(draft / INPUTS) as inputs, TensorWriter(draft / EAGER_OUTPUTS) as writer:
        for sample in range(count):
            outputs = run_sample(module, signature, read_sequence(inputs, "input", sample), sample)
            write_sequence(
                writer, "output", sample, (outputs[position][1] for position in compared)
            )


def _check_against_eager(
    draft: Path, module: torch.nn.Module, program: ExportedProgram, signature: Signature, count: int
) -> str | None:
    exported, compared = program.module(check_guards=False), _compared_outputs(program)
    with TensorReader(draft / INPUTS) as inputs, TensorReader(draft / EAGER_OUTPUTS) as eager:
        for number in range(count):
            sample = read_sequence(inputs, "input", number)
            outputs = _run_exported(exported, signature, sample, number)
            pairs = zip(read_sequence(eager, "output", number), compared, strict=True)
            if not all(agrees(expected, outputs[position][1]) for expected, position in pairs):
                return find_diverging_module(module, program, signature, sample)
    return None


def _run_exported(
    exported: torch.nn.Module, signature: Signature, sample: Sample, number: int
) -> Outputs:
    try:
        return run_eager(exported, lay_out(signature.program_arguments, sample), {})
    except RuntimeError as error:
        size = size_text(signature.size_of(sample, f"sample {number}"))
        raise ModelError(
            f"The model runs on sample {number}{f' ({size})' if size else ''}, but its exported"
            f" graph does not: {error}\nExport assumed something of the example that is not true"
            " of this sample. Narrow 'dims', write a multiple as 4*name, or list 'sizes'."
        ) from error


def _has_own_operators(model: Model, program: ExportedProgram) -> bool:
    calls = call_nodes(program.graph_module)
    namespaces = {getattr(node.target, "namespace", "aten") for node in calls}
    is_code = Source.parse(model.source).kind in (SourceKind.FILE, SourceKind.MODULE)
    return is_code and not namespaces.issubset(_BUILT_IN_NAMESPACES)


def _export_half(
    store: Store,
    exported: Exported,
    module: torch.nn.Module,
    program: ExportedProgram,
    signature: Signature,
) -> Stored | None:
    """`model.half()`, as a user ships it. Unlike a cast graph, it keeps deliberate upcasts."""
    try:
        half = simplify_interface(trace(module.half(), signature, True), signature, [], half=True)
        digests = fingerprint.graph_digest(half), fingerprint.weights_digest(half)
        entry = f"half/{content_key(exported.entry, *digests)}"
        if known := store.find(entry, Stored):
            return known
        # Export alone accepts some mixed dtypes that no kernel does.
        run_eager(module, *signature.nest(signature.example, half=True))
    except Exception as error:
        print(f"model.half() does not run, so the float graph will be cast: {error}")
        return None
    provenance.copy_origins(program, half)
    with store.draft() as draft:
        save_program(half, draft)
        return store.commit(draft, Stored(entry=entry))
