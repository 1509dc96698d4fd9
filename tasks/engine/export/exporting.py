"""From a loaded model to its exported program, its samples and its eager outputs."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.facts import Interface, ModelFacts, Prompts
from opgap.artifacts.files import EAGER_OUTPUTS, INPUTS
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.errors import suggest
from opgap.configs.models import ModelConfig
from opgap.configs.precisions import FP32, lowest, precision_of
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.export import fingerprint
from opgap.tasks.engine.export.decisions import find_decisions
from opgap.tasks.engine.export.outputs import Method, store_eager_outputs
from opgap.tasks.engine.export.room import require_room
from opgap.tasks.engine.export.trace import simplify_interface, trace
from opgap.tasks.engine.inputs.sizing import MOST_RETURNED, Sizer
from opgap.tasks.engine.inputs.storing import (
    StoredSamples,
    store_samples,
    with_more_calls,
    with_other_sizes,
    with_varied_samples,
)
from opgap.tasks.engine.model import provenance
from opgap.tasks.engine.model.driving import Drives
from opgap.tasks.engine.model.eager import (
    Eager,
    EagerMethod,
    agrees,
    attributes_changed_by,
    run_eager,
    run_sample,
)
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.items import Item
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from opgap.tasks.engine.model.signature import Signature
from opgap.tasks.engine.model.writes import find_writes, name_shared_state, rename_buffers
from opgap.tasks.engine.quantize.casting import cast_module
from opgap.tasks.graphs.footprint import Footprint
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.nesting import nesting_of
from opgap.tasks.graphs.operators import (
    call_nodes,
    first_tensor,
    is_compute,
    is_quantization,
    is_random,
)
from opgap.tasks.graphs.samples import Call, ModelData, Schedule
from opgap.tasks.graphs.saving import computed_outputs
from opgap.tasks.graphs.tensors import dtype_name, read_sequence
from opgap.tasks.graphs.weights import has_integer_weights

_UNNAMED_CLASS = (
    "The model takes or returns a class that ExecuTorch cannot declare, so opgap's program has flat"
    " tuples. For your own export, register it with a serialized_type_name."
)


@dataclass(frozen=True)
class Export:
    eager: dict[str, EagerMethod]
    programs: dict[str, ExportedProgram]
    data: ModelData
    drives: Drives | None
    renamed: dict[str, dict[str, str]]
    """By method, the buffers that got the name under which the methods share them."""
    items: Sequence[Sequence[Item]]

    def cast(self, dtype: str, in_place: bool) -> dict[str, ExportedProgram] | None:
        """As a user ships `model.half()`. Unlike a cast graph, it keeps deliberate upcasts."""
        modules = {name: method.module for name, method in self.eager.items()}
        programs = {}
        for name, module in (modules if in_place else copy.deepcopy(modules)).items():
            signature = self.eager[name].signature
            try:
                traced = trace(cast_module(module, dtype), signature, dtype)
                programs[name] = simplify_interface(traced, signature, [], dtype)
                # Export alone accepts some mixed dtypes that no kernel does.
                run_eager(module, *signature.nest(signature.example, dtype))
            except Exception as error:
                print(
                    f"The model does not run in {dtype}, so the float graph will be cast: {error}"
                )
                return None
            provenance.copy_origins(self.programs[name], programs[name])
            rename_buffers(programs[name], self.renamed[name])
        return programs


def export_model(app: LoadedApp, model: ModelConfig, folder: Path) -> Export:
    """Writes the samples and the eager outputs into the folder."""
    # Export never takes this path, which zeroes padded positions, so the reference must not either.
    torch.backends.mha.set_fastpath_enabled(False)
    eager = _eager_methods(app, model)
    warnings = [it for loaded in app.methods.values() for it in loaded.warnings]
    warnings += (it for method in eager.values() for it in method.signature.warnings)
    sizer = Sizer({name: method.signature for name, method in eager.items()}, model.sizes)
    samples = store_samples(folder, model, app, eager, warnings)
    with TensorReader(folder / INPUTS) as reader:
        made = {
            name: _export_method(name, eager, loaded, reader, samples.schedule, model, warnings)
            for name, loaded in app.methods.items()
        }
    if not any(it.names for it in made.values()):
        raise ModelError("The model returns no tensor, so there is nothing to compare.")
    programs = {name: it.program for name, it in made.items()}
    renamed = name_shared_state(programs, {name: it.buffers for name, it in made.items()})
    for name, program in programs.items():
        rename_buffers(program, renamed[name])
    written = {name: tuple(renamed[name].get(it, it) for it in made[name].buffers) for name in made}
    state = dict.fromkeys(buffer for buffers in written.values() for buffer in buffers)
    footprints = {
        name: Footprint(it, eager[name].signature.arguments) for name, it in programs.items()
    }
    # A prompt's size is its own, and an import's samples are those that its dump was made from.
    samples = with_varied_samples(
        folder, samples, eager, programs, not model.is_imported, warnings, len(app.prompts)
    )
    if not (app.prompts or model.is_imported):
        warnings += sizer.keep_within_bounds(footprints)
        samples = with_other_sizes(folder, samples, sizer)
    if not (app.drives or model.is_imported) and (
        state
        or (any(it.attributes for it in made.values()) and _has_python_state(eager, model.calls))
    ):
        encoders = [it for it in made if it.endswith("encoder") and state and not written[it]]
        samples = with_more_calls(
            folder, samples, model.calls, sizer.is_large(model.calls), encoders
        )
    if samples.drives:
        samples.drives.compared.update((name, it.compared) for name, it in made.items())
    require_room(
        folder, samples, eager, footprints, model.samples_to_tap or (1 if app.prompts else None)
    )
    variety = store_eager_outputs(folder, eager, made, samples)
    warnings += variety.doubts()
    reasons = [it.why_unjudged for it in app.methods.values()]
    reasons += samples.why_unjudged, variety.why_unjudged
    calls = [node for program in programs.values() for node in call_nodes(program.graph_module)]
    is_plain = len(made) == 1 and all(len(it) == 1 for it in samples.schedule)
    facts = ModelFacts(
        arguments=next(iter(eager.values())).signature.program_arguments,
        output_names=tuple(name for it in made.values() for name in it.names),
        inputs=samples.summary,
        weight_bytes=sum(
            it.nbytes for program in programs.values() for it in fingerprint.weights(program)
        ),
        is_random=any(map(is_random, calls)),
        is_quantized=any(map(is_quantization, calls)),
        warnings=tuple(dict.fromkeys(warnings)),
        sizing=samples.sizing,
        is_symbolic=any(program.range_constraints for program in programs.values()),
        dtype=narrowest_dtype(programs.values()),
        methods={
            name: it.interface.model_copy(update={"written_buffers": written[name]})
            for name, it in made.items()
        },
        state=tuple(state),
        schedule=() if is_plain else samples.schedule,
        calibration_schedule=() if is_plain else samples.calibration_schedule,
        prompts=_prompts(app, samples),
        tap_samples=model.samples_to_tap,
        constant_outputs=variety.constant_outputs,
        why_unjudged=next(filter(None, reasons), None),
        has_integer_weights=any(map(has_integer_weights, programs.values())),
        has_large_outputs=bool(state or app.prompts)
        and (folder / EAGER_OUTPUTS).stat().st_size > MOST_RETURNED,
    )
    data = ModelData(facts, folder.joinpath)
    return Export(eager, programs, data, samples.drives, renamed, samples.items)


def _eager_methods(app: LoadedApp, model: ModelConfig) -> dict[str, EagerMethod]:
    methods, known = {}, list[str]()
    for name, loaded in app.methods.items():
        module = loaded.model if loaded.eager is None else loaded.eager
        prefix = "" if [*app.methods] == [FORWARD] else f"{name}."
        signature = Signature(loaded, model, prefix)
        methods[name] = EagerMethod(
            module.module() if isinstance(module, ExportedProgram) else module, signature
        )
        known += (start + it.name for start in {prefix, ""} for it in signature.arguments)
    for name in model.shapes:
        if name not in known:
            raise ModelError(f"shapes: the model has no argument '{name}'. {suggest(name, known)}")
    return methods


def _export_method(
    name: str,
    eager: Eager,
    loaded: LoadedModel,
    inputs: TensorReader,
    schedule: Schedule,
    model: ModelConfig,
    warnings: list[str],
) -> Method:
    module, signature = eager[name].module, eager[name].signature
    number = next(number for number, methods in enumerate(schedule) if name in methods)
    first = read_sequence(inputs, "input", number, schedule[number].index(name))
    # In eager mode first: its errors are plainer than export's, and it reveals dataclasses.
    ((returned, _),) = run_sample(eager, [Call(name, first)], number)
    if isinstance(loaded.model, ExportedProgram):
        program, source = loaded.model, loaded.eager
    else:
        program, source = trace(loaded.model, signature), loaded.model
    provenance.stamp_origins(program, source)
    nesting = nesting_of(program)
    if nesting is None:
        warnings.append(_UNNAMED_CLASS)
    program = simplify_interface(program, signature, warnings)
    compared = computed_outputs(program)
    example = lay_out(signature.program_arguments, first)
    # A dump has one call's outputs, and nothing of its state.
    buffers, written = ([], []) if model.is_imported else find_writes(program, example)
    names = [returned[at][0] for at in compared]
    names += (f"{signature.arguments[at].name} (written)" for at in written)
    names = [f"{name}.{it}" for it in names] if len(eager) > 1 else names
    attributes = attributes_changed_by(module, signature, first)
    warnings += _method_warnings([*call_nodes(program.graph_module)], signature, attributes, name)
    interface = Interface(
        arguments=signature.program_arguments,
        outputs=len(names),
        written_inputs=tuple(written),
        traced=signature.traced_size,
        decisions=tuple(find_decisions(program)),
        nesting=nesting,
    )
    return Method(program, interface, names, compared, buffers, attributes)


def _has_python_state(eager: Eager, rounds: int) -> bool:
    """Whether the same calls give other results later on. A program keeps no Python attribute."""
    calls = [Call(name, method.signature.example) for name, method in eager.items()]
    results = [
        [it for _, it in own if torch.is_tensor(it)]
        for own, _ in run_sample(eager, calls * rounds, 0)
    ]
    pairs = zip(itertools.cycle(results[: len(calls)]), results)
    return not all(agrees(*it) for pair in pairs for it in zip(*pair, strict=False))


def _prompts(app: LoadedApp, samples: StoredSamples) -> Prompts | None:
    if not (app.prompts and samples.drives):
        return None
    # A last sample may hold the methods that no loop calls.
    pairs = itertools.zip_longest(samples.schedule, samples.drives.results)
    first_calls = tuple(
        len(calls) - len(result.leaves if result else ()) for calls, result in pairs
    )
    return Prompts(
        labels=tuple(it.name for it in app.prompts),
        first_calls=first_calls,
        decoder=app.decoder,
    )


def _method_warnings(
    calls: list[Node], signature: Signature, attributes: list[str], method: str
) -> Iterator[str]:
    if any(map(is_random, calls)):
        yield "The model draws random numbers, which no backend will reproduce."
    if signature.program_arguments != signature.arguments:
        yield "Export fixed the string arguments, and the program takes None for them."
    if attributes:
        yield (
            f"{method} changes the Python attribute '{attributes[0]}', which the program cannot"
            " keep. Make it a buffer if later calls depend on it."
        )


def narrowest_dtype(programs: Iterable[ExportedProgram]) -> str:
    """Of the floats that they compute."""
    calls = (node for program in programs for node in call_nodes(program.graph_module))
    tensors = map(first_tensor, filter(is_compute, calls))
    names = {dtype_name(tensor.dtype) for tensor in tensors if tensor is not None}
    return lowest([FP32, *map(precision_of, names)]).dtype
