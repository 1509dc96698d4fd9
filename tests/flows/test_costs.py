"""Latency, and where a program's time and bytes go."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary

import opgap
from opgap.artifacts.report.costs import Costs
from opgap.artifacts.tables.rows import TimeRow
from opgap.tasks.devices.base import Execution
from opgap.tasks.engine.execute.timing import latency
from opgap.tasks.engine.execute.timing.events import read_times
from opgap.tasks.engine.execute.timing.latency import latency_of, time_calls
from opgap.tasks.graphs.samples import Call
from tests.helpers import eager_model, opgap_command, query, rerun, stock_runtime, wait_until
from tests.models import costly

NORM = "with_group_norm/xnnpack-fp32"


@pytest.fixture(scope="module")
def run(sweep):
    twin = {"name": "twin", "backend": "xnnpack", "min_sqnr_db": 61}
    return sweep(
        ["tests.models.costly:with_group_norm"],
        ["xnnpack-fp32", twin],
        name="costs",
        in_prefect=True,
    )


def show(run, store, *arguments):
    done = opgap_command("show", run.id, *arguments, "--store", store)
    assert done.returncode == 0, done.stderr
    return done.stdout


def places(times):
    return [(it["kind"], it["partition"], it["debug_handle"]) for it in times]


def test_programs_are_timed_after_all_else_with_their_spread_and_once_each(server, run, store):
    cell, twin = run.cell(NORM), run.cell("with_group_norm/twin")
    timing = cell.timing
    assert 0 < timing.fastest_ms <= cell.latency_ms <= timing.p90_ms
    assert (timing.repeats >= 3, twin.timing, twin.latency_ms) == (True, timing, cell.latency_ms)

    def jobs_once_logged():
        logs = sorted(query(server, "logs", run.report.flow_run_id), key=lambda it: it["timestamp"])
        jobs = ["(timed)" in it["message"] for it in logs if "peak memory" in it["message"]]
        return any(jobs) and jobs

    # Prefect sends its logs in batches, and the last may follow the run's end.
    jobs = wait_until(jobs_once_logged, pause=0.2)
    assert jobs == [False] * (len(jobs) - 1) + [True]
    assert rerun(store, run.id).cell(NORM).timing == timing


def test_the_next_night_keeps_the_figure_unless_the_cell_is_forced(sweep, run, store):
    def night():
        again = sweep(["tests.models.costly:with_group_norm"], ["xnnpack-fp32"], name="costs")
        return again.cell(NORM).timing, again.cell(NORM).files.times

    assert night() == (run.cell(NORM).timing, run.cell(NORM).files.times)
    forced = rerun(store, run.id, cells=[NORM]).cell(NORM)
    assert run.cell(NORM).files.times != forced.files.times
    assert night() == (forced.timing, forced.files.times)


def test_time_is_stored_by_partition_and_by_handle_also_inside_the_delegate(run):
    times = pq.read_table(run.cell(NORM).files.times).to_pylist()
    assert [it for it in places(times) if it[0] != "border"] == [
        ("partition", 0, None),
        ("inside", 0, 1),
        ("operator", None, 2),
        ("partition", 1, None),
        ("inside", 1, 3),
        ("inside", 1, 4),
    ]
    assert {it["name"].split()[0] for it in times if it["kind"] == "border"} == {"Transpose"}
    assert [it["name"] for it in times if it["kind"] == "operator"] == ["native_group_norm.out"]


def test_the_plan_gives_the_norms_share_of_the_time_and_why_it_was_left(run, store):
    costs = json.loads(show(run, store, NORM, "--plan", "--json"))["costs"]
    (norm,) = costs["fallbacks"]
    assert (norm["handles"], norm["border_bytes"]) == ([2], 2 * 32 * 30 * 30 * 4)
    share = (norm["ms"] + norm["border_ms"]) / costs["total_ms"]
    assert (min(norm["ms"], norm["border_ms"]) > 0, share < 1) == (True, True)
    text = show(run, store, NORM, "--plan")
    assert f"{share:.0%} of the time" in text
    assert "Why: XNNPACK's delegate has no operator for native_group_norm." in text
    assert "Next: A batch norm" in text


def test_the_bytes_are_given_by_module_with_the_planned_memory(run, store):
    module, inputs = eager_model(costly.with_group_norm)
    weights = {
        name: sum(it.nbytes for it in own.parameters()) for name, own in module.named_children()
    }
    costs = json.loads(show(run, store, NORM, "--plan", "--json"))["costs"]
    assert costs["module_bytes"] == {name: size for name, size in weights.items() if size}
    cell = run.cell(NORM)
    (plan,) = deserialize_pte_binary(Path(cell.files.program).read_bytes()).program.execution_plan
    assert cell.planned_bytes == sum(plan.non_const_buffer_sizes)
    assert cell.planned_bytes > inputs[0].nbytes


def test_casts_that_split_a_delegated_model_are_not_hidden(sweep, store):
    run = sweep(["tests.models.costly:with_gates"], ["xnnpack-fp16"], taps="failing")
    text = show(run, store, "--plan")
    assert "(100%), 8 other node(s) on the CPU" in text
    assert "8 × cast for hardsigmoid in modules 1, 3" in text
    assert "Why: dtype conversion from torch.float16 to torch.float32 is not supported" in text


def test_the_matrix_can_show_the_costs(run, store):
    cell, text = run.cell(NORM), show(run, store, "--costs")
    assert "delegated" not in show(run, store)
    assert all(it in text for it in (f"{cell.program_bytes / 1000:.1f} kB", "75% delegated", " ms"))


def test_an_etdump_without_tensors_is_imported_for_its_times(server, tmp_path):
    module, inputs = eager_model(costly.with_group_norm)
    program = to_edge_transform_and_lower(
        torch.export.export(module, inputs),
        partitioner=[XnnpackPartitioner()],
        generate_etrecord=True,
    ).to_executorch()
    program.get_etrecord().save(tmp_path / "model.etrecord")
    loaded = stock_runtime().load_program(program.buffer, enable_etdump=True, debug_buffer_size=0)
    for _ in range(2):
        loaded.load_method("forward").execute(inputs)
    etdump = tmp_path / "phone.etdp"
    loaded.write_etdump_result_to_file(str(etdump), str(tmp_path / "unused"))
    (block,) = [it for it in Inspector(str(etdump)).event_blocks if it.name == "Execute"]
    calls = [it for it in block.events if it.name in ("DELEGATE_CALL", "OPERATOR_CALL")]
    theirs = [it.perf_data.raw[-1] for it in calls]
    ours = read_times(etdump.read_bytes())[-1]
    assert [ms for event, ms in ours.items() if not event.is_inside] == pytest.approx(theirs)

    done = opgap_command("import", "model.etrecord", etdump, cwd=tmp_path)
    (cell,) = opgap.open_run(store=tmp_path / ".opgap").cells
    assert (done.returncode, cell.verdict, cell.ran_on) == (1, "not_run", "device"), done.stdout
    assert cell.latency_ms == pytest.approx(sum(theirs), abs=1e-3)
    assert {("operator", None, 2), ("inside", 1, 4)} <= {
        *places(pq.read_table(cell.files.times).to_pylist())
    }
    assert "1 × group_norm" in opgap_command("show", "--plan", cwd=tmp_path).stdout


@pytest.mark.parametrize(("factor", "is_given"), [(1, True), (80, False), (1 / 80, False)])
def test_stored_times_that_do_not_add_up_give_no_breakdown(factor, is_given):
    times = [TimeRow("forward", at, "partition", "", factor * 1.5, partition=at) for at in (0, 1)]
    assert bool(Costs.of([], [], times, None, latency_ms=3.1).partition_ms) == is_given


def test_profiles_take_turns_with_the_timed_calls_and_a_disturbed_one_is_not_used():
    order, seconds = [], itertools.cycle([0.4, 0.0002, 0.3])

    def timed(*_):
        order.append("timed")
        return [Execution((), 0.0002)]

    def profiled(*_):
        order.append("profiled")
        return [Execution((), took := next(seconds), etdump=str(took).encode())]

    programs = (SimpleNamespace(run=it) for it in (timed, profiled))
    found = time_calls(*programs, 0, [Call("forward", ())], 1)
    assert len([*itertools.groupby(order)]) > 10
    assert {*found.typical_dumps("forward")} == {b"0.0002"}


@pytest.mark.parametrize(
    ("ms_at", "seconds"),
    [
        pytest.param(lambda now: 2, 0.2, id="steady"),
        pytest.param(lambda now: 9 if now < 0.03 else 2, 0.2, id="slow at first"),
        pytest.param(lambda now: 4 if 0.1 < now < 0.13 else 2, 0.2, id="a short burst"),
        pytest.param(lambda now: max(4 - 4 * now, 2), 0.6, id="still warming up"),
    ],
)
def test_timing_ends_early_only_once_the_calls_agree(ms_at, seconds, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(latency, "time", clock)

    def run(*_):
        took = ms_at(clock.now) / 1000
        clock.now += took
        return [Execution((), took)]

    found = time_calls(SimpleNamespace(run=run), None, 0, [Call("forward", ())], 1)
    assert clock.now == pytest.approx(seconds, abs=0.01)
    assert latency_of(found.times["forward"]) == pytest.approx(2)
