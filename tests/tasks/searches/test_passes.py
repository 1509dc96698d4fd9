"""A backend's own pass is named only on evidence."""

import pytest

from opgap.artifacts.report.wording import problem_text
from opgap.artifacts.store.searches import PassRun
from opgap.tasks.searches.passes.naming import faulty_pass
from tests.helpers import plug_in
from tests.planted_passes import WrongVulkanTarget, WrongXnnpackTarget

MODEL = "tests.planted_passes:with_a_lone_relu"


@pytest.fixture(scope="module")
def planted(sweep):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OPGAP_VULKAN_RUNTIME", raising=False)
        plug_in(patch, "wrongxnn", WrongXnnpackTarget)
        plug_in(patch, "wrongvk", WrongVulkanTarget)
        return sweep([MODEL], ["wrongxnn-fp32", "wrongvk-fp32", "vulkan-fp32"], search_s=120).cells


def test_a_fault_in_a_pass_of_xnnpack_is_named_by_that_pass(planted):
    assert [(it.modules, it.pass_name) for it in planted[0].culprits] == [
        (("5",), "PReLUReshapePass")
    ]


def test_a_cell_that_cannot_run_is_a_gap_only_with_a_wrong_pass(planted):
    _, wrong, right = planted
    assert (wrong.verdict, wrong.ran_on, right.verdict, right.culprits) == (
        "gap",
        None,
        "not_run",
        (),
    )
    assert [(it.modules, it.pass_name) for it in wrong.culprits] == [
        (("5",), "FuseViewCopyTransform")
    ]
    assert ("passes" in problem_text(wrong), "no Vulkan runtime" in wrong.warnings[-1]) == (
        True,
        True,
    )


def test_real_faults_name_their_pass_and_a_kernels_fault_names_none(sweep):
    models = [f"tests.models.cases:{it}" for it in ("clamp_then_relu", "fractional_resize")]
    cells = sweep(models, ["xnnpack-fp32"], search_s=120).cells
    assert [it.culprits[0].pass_name for it in cells] == ["FuseActivationPass", None]


def test_nxps_sigmoid_is_right_without_one_of_its_passes(sweep):
    (cell,) = sweep(["tests.models.cases:healthy"], ["nxp-int8"], search_s=120).cells
    assert cell.culprits[0].pass_name == "MoveTrailingAuxiliaryOperatorIntoSeparateQDQClusterPass"


def test_a_cleared_pass_is_not_named_for_avoiding_a_fault():
    runs = [PassRun(name="First"), PassRun(name="Second"), PassRun(name="Cleared", is_cleared=True)]
    assert faulty_pass(runs, lambda name: True).name == "Second"
    assert faulty_pass(runs, lambda name: False) is None
    assert (
        faulty_pass([*runs, PassRun(name="Last", has_raised=True)], "First".__eq__).name == "First"
    )
