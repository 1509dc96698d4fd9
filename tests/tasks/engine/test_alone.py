"""The engine by itself: no Prefect, no store, no worker."""

import copy

import pytest

from opgap.artifacts.files import DEVICE, EAGER_OUTPUTS, INPUTS, PTE, REFERENCE
from opgap.artifacts.tables.placement import place_operators
from opgap.artifacts.tables.tensors import TensorReader, TensorWriter
from opgap.configs.backends import target_of
from opgap.configs.devices import RunnerDevice
from opgap.configs.errors import Unavailable
from opgap.configs.sweep import Model
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.runner import Runner
from opgap.tasks.engine.blame.explaining import Case, compare
from opgap.tasks.engine.comparing.verdict import judge
from opgap.tasks.engine.exporting import export_model
from opgap.tasks.engine.handles.numbering import functionalize, number_operators
from opgap.tasks.engine.handles.reference import record_reference
from opgap.tasks.engine.lowering.building import all_taps, build, build_tapped
from opgap.tasks.engine.partitioning.plan import plan_while_lowering
from opgap.tasks.engine.running.fidelity import Fidelity
from opgap.tasks.engine.running.on_device import OnDevice
from opgap.tasks.engine.running.replay import run_shipped, run_tapped
from opgap.tasks.engine.tracing.eager import run_sample
from opgap.tasks.engine.tracing.loaded import LoadedModel
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import Call, write_samples
from opgap.tasks.graphs.tensors import write_sequence
from tests.helpers import RUNNER
from tests.models import cases, shapes


def exported(build_model, folder):
    settings = Model(source="live:model", name="model", import_path=folder)
    return export_model(LoadedModel(*build_model()), settings, folder)


def test_a_module_is_taken_to_its_culprit(tmp_path):
    export = exported(cases.fractional_resize, tmp_path)
    reference, operators = number_operators(export.program)
    record_reference(export.data, reference, tmp_path / REFERENCE)
    target, plans = target_of("xnnpack"), []
    shipping, tapping = load_backend(target), load_backend(target, "tapped")
    for name in ("shipped", "tapped"):
        (tmp_path / name).mkdir()

    def copy_of_reference():
        return Program(copy.deepcopy(reference.exported))

    def lower(program, planner):
        return build(shipping, Program(program), planner, tmp_path / "shipped")

    copies = iter(lambda: copy_of_reference().exported, None)
    shipped = plan_while_lowering(shipping, copies, [], operators, plans.append, lower)
    placements, program = place_operators(plans[0].rows, operators), copy_of_reference()
    taps = all_taps(tapping, program, placements)
    tapped = build_tapped(tapping, program, plans[0], taps, tmp_path / "tapped", budget=2**30)

    def load(name, binary):
        return OnDevice(shipping.device(), tmp_path / name / PTE, binary, export.data, None)

    outputs, tensors = tmp_path / "outputs.parquet", tmp_path / "tensors.parquet"
    replay = run_shipped(load("shipped", shipped), [0], outputs)
    with Fidelity(target.numerics, export.data, outputs) as fidelity:
        capture = run_tapped([lambda: load("tapped", tapped)], [0], fidelity, tensors)
    case = Case(
        "model",
        target,
        60.0,
        export.data,
        operators,
        placements,
        lambda: (reference, reference),
        replay,
        outputs,
        capture,
        tensors,
    )
    found = compare(case, tmp_path)
    assert (found.verdict, round(found.sqnr_db), found.operators.measured) == ("gap", 16, 5)
    assert [(it.modules, it.cause) for it in found.culprits] == [(("3",), "backend")]


@pytest.fixture(scope="module")
def accumulating(tmp_path_factory):
    """A model with state, whose two samples each have three calls."""
    folder = tmp_path_factory.mktemp("calls")
    export = exported(shapes.accumulator_from_five, folder)
    (first,) = export.signature.example
    samples = [[Call("forward", [first * (n + k)]) for k in range(3)] for n in (1, 2)]
    write_samples(folder / INPUTS, samples)
    with TensorWriter(folder / EAGER_OUTPUTS) as writer:
        for number, sample in enumerate(samples):
            for call, outputs in enumerate(run_sample(export.module, export.signature, sample, 0)):
                write_sequence(writer, "output", number, [outputs[0][1]], call)

    def lowered(**options):
        backend = load_backend(target_of("portable", **options))
        return build(backend, functionalize(copy.deepcopy(export.program)), None, folder)

    return export.data, lowered, folder


def test_state_carries_through_a_samples_calls_and_starts_afresh_for_the_next(accumulating):
    model, lowered, folder = accumulating
    program = OnDevice(Host(), folder / PTE, lowered(initialize_buffers=True), model, None)
    replay = run_shipped(program, [0, 1], folder / DEVICE)
    assert judge(model, replay, folder / DEVICE, 100.0).failing_samples == []
    with TensorReader(folder / DEVICE) as reader:
        assert len({rows[0].data for rows in reader.calls("output", 1)}) == 3
    assert replay.repeats_differ is False


def test_a_device_that_cannot_keep_state_refuses_a_second_call(accumulating, tmp_path):
    model, lowered, folder = accumulating
    runner = Runner(RunnerDevice(runner=[RUNNER]), str(tmp_path))
    program = OnDevice(runner, folder / PTE, lowered(), model, None)
    with pytest.raises(Unavailable, match="cannot keep the state"):
        run_shipped(program, [0, 1], tmp_path / DEVICE)
