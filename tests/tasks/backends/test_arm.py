"""Arm's real quantizers, partitioners and compilers, with TOSA on its reference model."""

import importlib.util
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from opgap.configs.backends import target_of
from opgap.configs.errors import Unavailable
from opgap.tasks.backends.base import load_backend
from tests.helpers import ROOT, opgap_command

HEALTHY = "tests.models.cases:healthy"


@pytest.fixture(scope="module")
def run(sweep):
    wider = {"modules": "0", "use": "16a8w"}
    targets = [
        {"backend": "ethosu", "accelerator": "ethos-u85-256", "overrides": wider},
        {"backend": "tosa", "precision": "int8", "rules": {"keep_on_cpu": {"ops": "relu"}}},
    ]
    return sweep([HEALTHY], targets)


def test_ethos_u_has_velas_program_and_estimates_and_tosas_numbers(run, store):
    cell = run.cell("healthy/ethosu-int8")
    assert (cell.verdict, cell.ran_on, cell.latency_ms) == ("pass", "ir", None)
    assert cell.operators.measured == cell.operators.delegated == cell.operators.total
    assert b"vela_bin_stream" in Path(cell.files.program).read_bytes()
    # Two convolutions of 55,296 and 147,456 products, on 256 multipliers.
    assert cell.estimates.cycles > (55_296 + 147_456) / 256
    assert (cell.estimates.system.startswith("Ethos_U85_256"), "SRAM") == (
        True,
        min(cell.estimates.memory_bytes),
    )
    shown = opgap_command("show", run.id, cell.name, OPGAP_STORE=store).stdout
    assert f"{cell.estimates.cycles:,}" in shown


def test_an_override_gives_only_its_layer_16_bits(run):
    dtypes = {row["module"]: row["dtype"] for row in run.gaps("healthy/ethosu-int8").to_pylist()}
    assert (dtypes["0"], dtypes["6"]) == ("int16", "int8")


def test_no_float_tensor_crosses_the_border_of_an_integer_partition(run):
    cell = run.cell("healthy/tosa-int8")
    plan = pq.read_table(cell.files.plan).to_pylist()
    on_cpu = {row["debug_handle"] for row in plan if row["rule"] and not row["inserted"]}
    # The convolution has no quantize of its own before the relu.
    assert (cell.verdict, cell.partitions, on_cpu) == ("pass", 2, {3, 5})


def test_permutes_that_cancel_are_kept_from_vela(sweep):
    (cell,) = sweep(
        ["tests.models.cases:only_inverse_permutes"], ["ethosu-int8"], taps="failing"
    ).cells
    assert (cell.verdict, cell.undelegated, cell.differs_from_stock) == ("pass", True, True)


def test_a_missing_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda it: None if it == "ethosu" else find(it)
    )
    with pytest.raises(Unavailable, match=r"pip install 'opgap\[ethosu\]'"):
        load_backend(target_of("ethosu"))


@pytest.mark.system
def test_state_carries_over_and_a_delegate_in_a_cond_is_not_run(sweep):
    leaky = {"source": "tests.models.stateful:leaky", "calls": 3}
    stateful, branching = sweep([leaky, "tests.models.shapes:two_branches"], ["tosa-fp32"]).cells
    assert [(it.call, it.verdict) for it in stateful.calls] == [(it, "pass") for it in range(3)]
    assert (stateful.ran_on, stateful.operators.measured) == ("ir", stateful.operators.total)
    assert (branching.verdict, "inside a cond" in branching.not_run_reason) == ("not_run", True)
    assert Path(branching.files.program).is_file()


@pytest.mark.system
@pytest.mark.parametrize("borders", ["--floats", "--integers"])
def test_a_users_script_is_run_as_tosa_and_keeps_its_bytes(sweep, tmp_path, borders):
    arguments = [str(tmp_path / "own.pte"), borders]
    script = {"script": str(ROOT / "tests/scripts/arm.py"), "args": arguments}
    (cell,) = sweep([script], ["portable-fp32"]).cells
    assert (cell.verdict, cell.ran_on, cell.options["backend"]) == ("pass", "ir", "ethosu")
    assert (cell.operators.measured, cell.estimates.system[:13]) == (2, "Ethos_U65_256")
    assert Path(cell.files.program).read_bytes() == (tmp_path / "own.pte").read_bytes()
