"""What workers skip must leave no trace in a program."""

import copy
import inspect
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from opgap.tasks.workers.shortcuts import take_shortcuts
from tests.helpers import ROOT


def test_a_shipped_program_has_the_bytes_that_an_unpatched_process_gives(
    cases, precisions, store, tmp_path
):
    chosen = [(precisions, "healthy/xnnpack-int8"), (cases, "wrapped_index/xnnpack-fp32")]
    shutil.copytree(store, tmp_path / "store")
    cells = [word for run, name in chosen for word in (run.id, name)]
    command = [sys.executable, "-m", "tests.tasks.unpatched", tmp_path / "store", *cells]
    files = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    for (run, name), file in zip(chosen, files, strict=True):
        assert Path(run.cell(name).files.program).read_bytes() == Path(file).read_bytes()


def test_a_graph_runs_copies_and_prints_as_it_was_last_recompiled():
    take_shortcuts()
    module = torch.fx.symbolic_trace(lambda x: torch.sin(x))
    assert module(torch.zeros(())) == 0
    module.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
    for check in (
        lambda: module(torch.zeros(())) == 1,
        lambda: "torch.cos" in module.code,
        lambda: list(inspect.signature(type(module).forward).parameters) == ["self", "x"],
        lambda: copy.deepcopy(module)(torch.zeros(())) == 1,
        lambda: pickle.loads(pickle.dumps(module))(torch.zeros(())) == 1,
    ):
        module.recompile()
        assert check()


CALLS = {
    "add": lambda x, number: (torch.ops.aten.add.Tensor, (x, number)),
    "clone": lambda x, number: (torch.ops.aten.clone.default, (x,)),
    "reshape": lambda x, number: (torch.ops.aten.reshape.default, (x, [-1])),
    "select": lambda x, number: (torch.ops.aten.select.int, (x, 0, 1)),
}


@given(
    st.sampled_from(sorted(CALLS)),
    st.sampled_from([torch.bool, torch.int32, torch.float16]),
    st.sampled_from([1, 1.0, True]),
    st.permutations(range(3)),
)
@torch.no_grad()
def test_a_recalled_result_is_what_the_real_operator_gives(name, dtype, number, order):
    def facts(result, given):
        is_view = result.untyped_storage() is given.untyped_storage()
        return result.dtype, result.shape, result.stride(), result.storage_offset(), is_view

    take_shortcuts()
    real = torch.zeros(2, 2, 2, dtype=dtype).permute(order)
    operator, arguments = CALLS[name](real, number)
    interpreter = torch.fx.Interpreter(torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph()))
    for _ in range(2):
        fake = FakeTensorMode().from_tensor(real)
        result = interpreter.call_function(*CALLS[name](fake, number), {})
        assert facts(result, fake) == facts(operator(*arguments), real)
        assert result.fake_mode is fake.fake_mode
