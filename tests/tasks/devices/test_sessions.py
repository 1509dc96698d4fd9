"""Sessions on this machine's runtime, and through a real runner."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from opgap.configs.devices import RunnerDevice
from opgap.tasks.devices.base import Hints
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.runner import Runner
from opgap.tasks.graphs.samples import Call
from tests.helpers import RUNNER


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
