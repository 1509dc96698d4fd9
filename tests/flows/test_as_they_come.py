"""Models that come quantized, in bf16 or with custom operators, and options that some need."""

import pyarrow.parquet as pq
import pytest

from tests.helpers import fix

pytestmark = pytest.mark.system
MODELS = "tests.models.as_they_come"
QUANTIZED = "four_bit_linears", "trained_with_fake_quantization"
NEEDY = {"spectrum": "_check_ir_validity=False", "four_bit_embedding": "const_prop=True"}


@pytest.fixture(scope="module")
def run(sweep):
    names = *QUANTIZED, "in_bf16", "with_llm_attention", "with_nms", *NEEDY
    return sweep([f"{MODELS}:{name}" for name in names], ["xnnpack-fp32"])


@pytest.mark.parametrize("name", [*QUANTIZED, "in_bf16", "with_llm_attention"])
def test_it_passes_with_every_operator_measured(run, name):
    cell = run.cell(f"{name}/xnnpack-fp32")
    assert (cell.verdict, cell.operators.measured) == ("pass", cell.operators.total)
    assert cell.limit_db == (60 if name == "with_llm_attention" else 20)
    assert not cell.undelegated or name == "in_bf16"


def test_nothing_is_quantized_twice(run, sweep):
    for cell in sweep([f"{MODELS}:{name}" for name in QUANTIZED], ["xnnpack-int8"]).cells:
        as_it_came = run.cell(f"{cell.model}/xnnpack-fp32")
        assert (cell.sqnr_db, cell.program_bytes) == (as_it_came.sqnr_db, as_it_came.program_bytes)


def test_an_operator_that_executorch_lacks_fails_in_lowering_and_not_before(run):
    error = run.cell("with_nms/xnnpack-fp32").error
    assert (error.stage in ("partition", "lower"), "upper bound" in error.message) == (True, True)
    assert (
        "torchvision.nms.default"
        in pq.read_table(run.cell("with_nms/xnnpack-fp32").files.handles)["op"].to_pylist()
    )


@pytest.mark.parametrize("model", NEEDY)
def test_an_error_names_the_option_that_it_lacks_and_fix_applies_it(run, store, model):
    name = f"{model}/xnnpack-fp32"
    assert NEEDY[model] in run.cell(name).error.message.splitlines()[0]
    cell = fix(store, run, name).cell(name)
    assert (cell.verdict, NEEDY[model] in cell.cure.script_lines) == ("pass", True)
    assert "_config: {" in cell.cure.sweep_lines
