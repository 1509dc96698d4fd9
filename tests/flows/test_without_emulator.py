"""A pass in fp16 is not x86's to give, also where no emulator is set up."""

import numpy as np
import pytest

import opgap
from opgap.configs.loading import Request
from tests.helpers import write_sweep
from tests.models import cases, half

WIDE_SUM = "tests.models.cases:wide_sum"
PHONE = {"backend": "xnnpack", "precision": "fp16", "device": {"cpu": "Cortex-A76"}}


@pytest.fixture(scope="module")
def run(sweep):
    names = "deep_convolution", "wide_softmax", "wide_but_cancelling"
    return sweep([WIDE_SUM, *(f"tests.models.half:{it}" for it in names)], ["xnnpack-fp16"])


def test_a_long_sum_is_no_pass_and_says_how_to_settle_it(run):
    cell = run.cell("wide_sum/xnnpack-fp16")
    assert (cell.verdict, cell.ran_on, cell.on_arm.by) == ("not_run", "host", "estimate")
    # What a Cortex-A76 gives.
    assert cell.on_arm.sqnr_db == pytest.approx(25.2, abs=0.5)
    assert cell.sqnr_db == cell.on_arm.on_x86_db > 60
    for part in ("linear in module 2", "16,384 products", "opgap setup arm"):
        assert part in cell.not_run_reason


def test_the_cause_is_named_and_a_sum_that_cancels_passes(run):
    _, convolution, softmax, cancelling = run.cells
    assert "conv2d in module 2 (handle 3) is a long sum in fp16, of 9,216" in (
        convolution.not_run_reason
    )
    assert "softmax in module 1 (handle 2) has values below 6.1e-05" in softmax.not_run_reason
    assert (cancelling.verdict, 35 < cancelling.on_arm.sqnr_db < 50) == ("pass", True)


def test_tiny_operands_become_zero(sweep):
    for cell in sweep(half.TINY, ["xnnpack-fp16"], taps="failing").cells:
        assert "has values below 6.1e-05" in str(cell.not_run_reason), cell.name


def test_the_flow_takes_every_option_of_a_launch():
    from opgap.flows.starting import Launch
    from opgap.flows.sweep import sweep_flow

    options = {it.alias or name for name, it in Launch.model_fields.items()}
    assert options == {*sweep_flow.parameters.properties}


def test_every_sample_is_estimated(sweep, tmp_path):
    quiet = half.gated()[1][0].numpy()
    np.save(tmp_path / "quiet.npy", [quiet] * 5)
    np.save(tmp_path / "loud.npy", [*[quiet] * 5, quiet + 4])
    models = [
        {"name": it, "source": "tests.models.half:gated", "inputs": str(tmp_path / f"{it}.npy")}
        for it in ("quiet", "loud")
    ]
    cells = sweep(models, ["xnnpack-fp16"], taps="failing").cells
    assert [cell.verdict for cell in cells] == ["pass", "not_run"]


def test_what_adds_in_float32_on_a_phone_too_passes(sweep):
    half = {"backend": "xnnpack", "precision": "fp16"}
    targets = [
        {**half, "name": "widened", "overrides": {"modules": ["2"], "use": "float"}},
        {**half, "name": "on-cpu", "rules": {"keep_on_cpu": {"modules": ["2"]}}},
        "xnnpack-bf16",
        "xnnpack-fp32",
    ]
    cells = sweep([WIDE_SUM], targets, taps="failing").cells
    assert [cell.verdict for cell in cells] == ["pass"] * 4
    assert [bool(cell.on_arm) for cell in cells] == [True, True, True, False]


def test_a_finished_program_and_a_live_module_are_estimated_too(run, sweep):
    (finished,) = sweep([WIDE_SUM], [{"program": run.cells[0].files.program}]).cells
    live = opgap.check(*cases.wide_sum(), target="xnnpack-fp16")
    for cell in (finished, live):
        assert (cell.verdict, "long sum" in cell.not_run_reason) == ("not_run", True)


def test_a_core_needs_the_set_up_and_no_lowering_of_its_own(sweep, tmp_path):
    run = sweep(["tests.models.shapes:tiny"], ["xnnpack-fp16", PHONE], store=tmp_path / "store")
    here, phone = run.cells
    assert (here.verdict, phone.verdict) == ("pass", "not_run")
    assert phone.target == "xnnpack-fp16-cortex-a76"
    assert "Run 'opgap setup arm'" in phone.not_run_reason
    for stage in ("partition", "lower"):
        assert sorted(cell.stages[stage] for cell in run.cells) == ["cached", "ran"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ({**PHONE, "device": {"cpu": "cortex-a67"}}, {}, "unknown cpu 'cortex-a67'.*cortex-a76"),
        ({**PHONE, "device": {"cpu": "sme2", "adb": "any"}}, {}, "takes nothing else"),
        ({**PHONE, "backend": "qnn"}, {}, "and not qnn"),
        ({**PHONE, "devtools": True}, {}, "gets no ETDump"),
        ({"backend": "xnnpack", "cpu": "sme2"}, {}, "device: {cpu: NAME}"),
        ("xnnpack-fp32", {"cpu": "m1"}, "--cpu: unknown value 'm1'"),
        ("qnn-fp16", {"cpu": "sme2"}, "Leave out the 'cpu'"),
    ],
)
def test_a_core_that_cannot_be_had_is_refused(tmp_path, target, options, message):
    with pytest.raises(opgap.ConfigError, match=message):
        Request(file=str(write_sweep(tmp_path, [WIDE_SUM], [target])), **options).load()


def test_a_sweeps_core_is_for_the_targets_that_can_use_it(tmp_path):
    targets = ["xnnpack-int8", "portable-fp32", "qnn-fp16", PHONE]
    sweep = Request(file=str(write_sweep(tmp_path, [WIDE_SUM], targets)), cpu="sme2").load()
    assert [cell.target.cpu for cell in sweep.cells()] == ["sme2", "sme2", None, "cortex-a76"]
