"""Sessions on this machine's runtime, and through a real runner."""

import sys
from pathlib import Path

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from opgap.configs.devices import RunnerDevice
from opgap.tasks.devices.base import Hints, Refused
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.runner import Runner
from opgap.tasks.devices.runner_logs import RunnerFailed
from opgap.tasks.graphs.samples import Call
from tests.helpers import RUNNER
from tests.models import language


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 1


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    modules = {"count": Counter(), "squash": torch.nn.Tanh()}
    edge = to_edge(
        {name: torch.export.export(it, (torch.ones(2),)) for name, it in modules.items()}
    )
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    file = tmp_path_factory.mktemp("sessions") / "two.pte"
    file.write_bytes(edge.to_executorch(config).buffer)
    return file


def first(session, method):
    return session.call(method, [torch.ones(2)]).outputs[-1][0].item()


def test_state_lasts_until_a_reset(program):
    session = Host().open(program)
    assert [first(session, "count") for _ in range(3)] == [1, 2, 3]
    assert first(session, "squash") == pytest.approx(0.7616, abs=1e-4)
    assert first(session, "count") == 4
    session.reset()
    assert first(session, "count") == 1


def test_a_runner_starts_afresh_unless_it_is_told_of_the_earlier_calls(program, tmp_path):
    runner = Runner(RunnerDevice(runner=[RUNNER]), str(tmp_path))
    session, count = runner.open(program), Call("count", [torch.ones(2)])
    assert first(session, "squash") == pytest.approx(0.7616, abs=1e-4)
    assert ([first(session, "count") for _ in "ab"], runner.keeps_state) == ([1, 1], True)
    assert session.call(*count, Hints(earlier=[count] * 2)).outputs[0][0] == 3


def test_a_runner_that_is_wrong_in_only_one_repeat_does_not_pass(sweep):
    # The real runner, with the first value of its output overwritten after three executions.
    spoil = "f=$(ls out/output*); printf AAAA | dd of=$f conv=notrunc 2>/dev/null"
    script = f'{RUNNER} "$@" && case "$*" in *executions=3*) {spoil};; esac'
    target = {"backend": "portable", "device": {"runner": ["sh", "-c", script, "runner"]}}
    (cell,) = sweep(["tests.models.shapes:tiny"], [target], taps="failing").cells
    assert (cell.verdict, cell.repeats_differ) == ("gap", True)


@pytest.fixture
def stock_runner(tmp_path):
    file, flags = tmp_path / "executor_runner", Path(__file__).with_name("server_flags.py")
    file.write_text(f'#!/bin/sh\necho >>{tmp_path}/starts\nexec {sys.executable} {flags} "$@"\n')
    file.chmod(0o755)
    return str(file)


def test_server_mode_keeps_the_state_of_one_method(program, stock_runner, tmp_path):
    session = Runner(RunnerDevice(runner=[stock_runner]), str(tmp_path)).open(program)
    calls = [Call("count", [torch.full([2], it)]) for it in (1.0, 10.0, 100.0, 1000.0)]

    def total(call, **hints):
        return session.call(*call, Hints(**hints)).outputs[0][0]

    assert total(calls[1], earlier=calls[:1], later=calls[2:]) == 11
    starts = (tmp_path / "starts").read_text()
    assert (total(calls[2], earlier=calls[:2]), (tmp_path / "starts").read_text()) == (111, starts)
    # Another call than the one that was made ahead.
    assert total(calls[0], earlier=calls[:3]) == 112
    with pytest.raises(Refused, match="one method"):
        total(Call("squash", calls[0].inputs), earlier=calls)


def test_a_server_that_dies_is_not_waited_for(program, tmp_path):
    script = 'case "$*" in *--help*) echo " -server_mode (Run";; *) read it; kill -SEGV $$;; esac'
    session = Runner(RunnerDevice(runner=["sh", "-c", script, "sh"]), str(tmp_path)).open(program)
    count = Call("count", [torch.ones(2)])
    with pytest.raises(RunnerFailed, match="SIGSEGV"):
        session.call(*count, Hints(later=[count]))


def test_a_language_model_generates_through_server_mode(sweep, stock_runner, tmp_path):
    generate = {"prompts": str(tmp_path / "prompts.txt"), "tokens": 12}
    model = {"source": f"hf:{language.save_llama(tmp_path)}", "generate": generate}
    target = {"backend": "xnnpack", "device": stock_runner}
    (cell,) = sweep([model], [target]).cells
    assert cell.verdict == "pass", (cell.error, cell.not_run_reason)
    assert cell.generation.device_text == cell.generation.reference_text
    assert len((tmp_path / "starts").read_text()) < len(cell.calls)
