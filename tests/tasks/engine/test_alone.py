"""The engine by itself: no Prefect, no store, no worker."""

import copy

from opgap.artifacts.files import PTE, REFERENCE
from opgap.artifacts.tables.placement import place_operators
from opgap.configs.backends import target_of
from opgap.configs.metrics import Criteria
from opgap.configs.models import ModelConfig
from opgap.tasks.backends.base import load_backend
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.blame.explaining import Case, compare
from opgap.tasks.engine.compare.judging import judge
from opgap.tasks.engine.execute.fidelity import Fidelity
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.engine.execute.replay import run_shipped
from opgap.tasks.engine.execute.tapped import run_tapped
from opgap.tasks.engine.export.exporting import export_model
from opgap.tasks.engine.handles.numbering import number_methods
from opgap.tasks.engine.handles.reference import record_reference
from opgap.tasks.engine.lower.building import all_taps, build_tapped, finish, lower_method
from opgap.tasks.engine.model.eager import named_leaves
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from opgap.tasks.engine.partition.plan import plan_while_lowering
from opgap.tasks.graphs.program import Program
from tests.models import cases


def test_a_module_is_taken_to_its_culprit(tmp_path):
    settings = ModelConfig(source="live:model", name="model", import_path=tmp_path)
    export = export_model(LoadedApp.of(LoadedModel(*cases.fractional_resize())), settings, tmp_path)
    data, facts = export.data, export.data.facts
    reference, operators = number_methods(export.programs)
    record_reference(data, reference, operators, tmp_path / REFERENCE)

    target, plans = target_of("xnnpack"), []
    shipping, tapping = load_backend(target), load_backend(target, "tapped")
    for name in ("shipped", "tapped"):
        (tmp_path / name).mkdir()

    def lower(program, planner):
        return lower_method(shipping, Program(program), planner, facts.interfaces["forward"])

    copies = iter(lambda: copy.deepcopy(reference["forward"].exported), None)
    edge = plan_while_lowering(shipping, copies, [], operators, plans.append, lower)
    shipped = finish(shipping, {"forward": edge}, tmp_path / "shipped")
    placements, methods = (
        place_operators(plans[0].rows, operators),
        {"forward": Program(next(copies))},
    )
    taps = all_taps(tapping, methods, placements)
    tapped = build_tapped(
        tapping, methods, facts, operators, plans[0], taps, tmp_path / "tapped", budget=2**30
    )

    def load(name, binary):
        return OnDevice(shipping.device(), tmp_path / name / PTE, binary, data, None)

    outputs, tensors = tmp_path / "outputs.parquet", tmp_path / "tensors.parquet"
    replay = run_shipped(load("shipped", shipped), [0], outputs)
    verdict = judge(
        data, replay, outputs, Criteria(target.numerics, 60.0, target.numerics.token_limits)
    )
    with Fidelity(target.numerics, data, outputs) as fidelity:
        capture = run_tapped([lambda: load("tapped", tapped)], verdict, fidelity, tensors)

    known = "model", target, verdict, data, operators, placements, lambda: (reference, reference)
    found = compare(Case(*known, replay, outputs, capture, tensors), tmp_path)
    assert (found.verdict, round(found.sqnr_db), found.operators.measured) == ("gap", 16, 5)
    assert [(it.modules, it.cause) for it in found.culprits] == [(("3",), "backend")]


def test_outputs_are_named_in_a_class_that_was_registered_without_keys():
    class Output(dict):
        pass

    pytree.register_pytree_node(
        Output, lambda it: ([*it.values()], [*it]), lambda *it: Output(zip(*it[::-1], strict=True))
    )
    assert named_leaves([Output(logits=1, hidden=(2, 3))]) == named_leaves(
        [{"logits": 1, "hidden": (2, 3)}]
    )
