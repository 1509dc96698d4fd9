"""What workers skip must leave no trace in a program."""

import contextlib
import copy
import inspect
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes.replace_view_copy_with_view_pass import ReplaceViewCopyWithViewPass
from executorch.exir.tensor import TensorSpec
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.export import exported_program
from torch.fx.experimental.proxy_tensor import make_fx
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

from opgap.configs.backends import target_of
from opgap.tasks.backends.base import load_backend
from opgap.tasks.compat.shortcuts.switch import shortcuts
from opgap.tasks.stages.pool import POOL
from opgap.tasks.workers.messages import Limits
from tests.helpers import opgap_command
from tests.tasks.workers.jobs import is_patched


def test_they_last_for_a_block_and_what_was_made_in_it_still_works():
    before = [dict(vars(kind)) for kind in (torch.fx.GraphModule, torch.fx.Interpreter)]
    with shortcuts():
        module = torch.fx.symbolic_trace(lambda x: torch.cos(x))
        assert is_patched()
    assert [dict(vars(kind)) for kind in (torch.fx.GraphModule, torch.fx.Interpreter)] == before
    assert ("torch.cos" in module.code, module(torch.zeros(()))) == (True, 1)


@pytest.mark.parametrize("library", ["torch", "executorch"])
def test_they_are_off_on_a_release_that_they_were_not_checked_against(library, tmp_path):
    (tmp_path / f"{library}-9.9.dist-info").mkdir()
    (tmp_path / f"{library}-9.9.dist-info/METADATA").write_text(f"Name: {library}\nVersion: 9.9\n")
    script = (
        "import sys; from opgap.tasks.compat.shortcuts import switch\n"
        "with switch.shortcuts(): print(switch.why_no_shortcuts(), 'torch' in sys.modules)"
    )
    said = opgap_command("-c", script, command=sys.executable, PYTHONPATH=tmp_path).stdout
    assert re.fullmatch(rf"they were not checked against.* {library} 9\.9.* False\n", said)


def test_the_switch_reaches_the_workers_and_changes_no_byte(sweep, precisions, monkeypatch):
    monkeypatch.setenv("OPGAP_SHORTCUTS", "off")
    job = "tests.tasks.workers.jobs:is_patched"
    assert pickle.loads(POOL.run(job, (), Limits(120, None))[0].result) is False
    (cell,) = sweep(["tests.models.cases:healthy"], ["xnnpack-int8"]).cells
    assert set(cell.stages.values()) == {"ran"}
    quick = precisions.cell(cell.name).files.program
    assert Path(cell.files.program).read_bytes() == Path(quick).read_bytes()
    monkeypatch.delenv("OPGAP_SHORTCUTS")
    assert pickle.loads(POOL.run(job, (), Limits(120, None))[0].result) is True


def test_composite_operators_get_the_kernels_that_torch_gives_them():
    def described(kernel):
        function = getattr(kernel, "func", kernel)
        return getattr(function, "__code__", function), getattr(kernel, "keywords", None)

    def kernels():
        operators = exported_program._collect_all_valid_cia_ops()
        with exported_program._override_composite_implicit_decomp(dict.fromkeys(operators, abs)):
            inside = {op: {k: described(it) for k, it in op.py_kernels.items()} for op in operators}
        return inside, {op: {**op.py_kernels} for op in operators}

    with shortcuts():
        kernels()
    # One that comes after the tables were first made.
    torch.library.define("late::twice", "(Tensor x) -> Tensor")
    torch.library.impl("late::twice", "CompositeImplicitAutograd", lambda x: 2 * x)
    with shortcuts():
        quick = kernels()
    assert (quick == kernels(), torch.ops.late.twice.default in quick[0]) == (True, True)


@shortcuts()
def test_a_graph_runs_copies_and_prints_as_it_was_last_recompiled():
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
    "max": lambda x, number: (torch.ops.aten.max.dim, (x, 1)),
    "unbind": lambda x, number: (torch.ops.aten.unbind.int, (x,)),
}


@given(
    st.sampled_from(sorted(CALLS)),
    st.sampled_from([torch.bool, torch.int32, torch.float16]),
    st.sampled_from([1, 1.0, True]),
    st.permutations(range(3)),
)
@torch.no_grad()
@shortcuts()
def test_a_recalled_result_is_what_the_real_operator_gives(name, dtype, number, order):
    def facts(result, given):
        if not torch.is_tensor(result):
            return [facts(it, given) for it in result]
        is_view = result.untyped_storage() is given.untyped_storage()
        return result.dtype, result.shape, result.stride(), result.storage_offset(), is_view

    real = torch.zeros(2, 2, 2, dtype=dtype).permute(order)
    operator, arguments = CALLS[name](real, number)
    interpreter = torch.fx.Interpreter(torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph()))
    for _ in range(2):
        fake = FakeTensorMode().from_tensor(real)
        result = interpreter.call_function(*CALLS[name](fake, number), {})
        assert facts(result, fake) == facts(operator(*arguments), real)
        assert (result if torch.is_tensor(result) else result[-1]).fake_mode is fake.fake_mode


class Attention(torch.nn.Module):
    def __init__(self, picks):
        super().__init__()
        self.qkv, self.norm, self.picks = torch.nn.Linear(32, 96), torch.nn.LayerNorm(32), picks

    def forward(self, x):
        for _ in range(2):
            heads = (it.unflatten(-1, (2, 16)).transpose(1, 2) for it in self.qkv(x).chunk(3, -1))
            seen = torch.nn.functional.scaled_dot_product_attention(*heads)
            x = self.norm(x + seen.transpose(1, 2).flatten(2) * 0.5)
        return x[x > 0].tanh() if self.picks else x.view(x.shape[1] * 2, 16).relu()


def exported(sizes, in_four_bits=False):
    torch.manual_seed(0)
    shapes = None if sizes == "fixed" else [{1: torch.export.Dim("length", min=2, max=9)}]
    model = Attention(sizes == "from data").eval()
    if in_four_bits:
        quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return torch.export.export(model, (torch.randn(1, 5, 32),), dynamic_shapes=shapes)


@pytest.mark.parametrize("sizes", ["fixed", "dynamic", "from data"])
@torch.no_grad()
def test_a_pass_gives_the_graph_that_executorch_would(sizes):
    def retraced(speed):
        module = exported(sizes).run_decompositions().graph_module
        with speed():
            for _ in range(3):
                module = ExportPass()(module).graph_module
        values = (it.meta["val"] for it in module.graph.nodes)
        return (
            [(it.format_node(), sorted(it.meta)) for it in module.graph.nodes],
            [f"{it!r} {it.stride() if isinstance(it, torch.Tensor) else ''}" for it in values],
        )

    assert retraced(shortcuts) == retraced(contextlib.nullcontext)


@pytest.mark.parametrize("in_four_bits", [False, True])
def test_a_program_with_dynamic_shapes_has_the_same_bytes_without_them(monkeypatch, in_four_bits):
    def lowered():
        backend = load_backend(target_of("xnnpack"), is_dynamic=True)
        program = exported("dynamic", in_four_bits).run_decompositions({})
        with shortcuts():
            edge = backend.to_edge(program, backend.run_step("partitioner", program))
            return backend.to_executorch(edge).buffer

    quick = lowered()
    monkeypatch.setenv("OPGAP_SHORTCUTS", "off")
    assert quick == lowered()


def test_a_copy_stays_one_where_a_view_would_show_a_write():
    def writes(x, y):
        stale, early, apart = (torch.view_copy(it, [-1]) for it in (x, x, y))
        first = early * 2
        x.add_(1)
        changed = torch.view_copy(y * 2, [-1]).mul_(3)
        return stale + first + apart + changed

    def kinds(speed):
        module = make_fx(writes)(torch.ones(2, 2), torch.ones(2, 2))
        copies = module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.view_copy.default
        )
        for node in [*module.graph.nodes][:-1]:
            node.meta["spec"] = TensorSpec.from_tensor(torch.empty(node.meta["val"].shape))
        module.graph.output_node().meta["spec"] = (None, [copies[2].meta["spec"]])
        with speed():
            ReplaceViewCopyWithViewPass()(module)
        assert module.graph.output_node().meta["spec"][1][0] is copies[2].meta["spec"]
        return [it.target is torch.ops.aten.view_copy.default for it in copies]

    assert kinds(shortcuts) == kinds(contextlib.nullcontext) == [True, False, False, False]
