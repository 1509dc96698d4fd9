"""A tapped program is the same, whether or not it starts from the shipped one's edge program."""

import contextlib
from unittest.mock import Mock

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from executorch.exir.program import _program
from torch import nn

from opgap.artifacts.facts import Interface
from opgap.artifacts.records import Tap
from opgap.configs.backends import target_of
from opgap.tasks.backends.base import load_backend
from opgap.tasks.compat.shortcuts.switch import shortcuts
from opgap.tasks.engine.handles.numbering import number_operators
from opgap.tasks.engine.lower import sharing
from opgap.tasks.engine.lower.building import lower_method
from opgap.tasks.engine.lower.sharing import keeping_edge
from opgap.tasks.graphs.operators import is_compute, is_getitem, yields_tensor
from tests.models.cases import Apply, clamp_then_relu, healthy


def after_a_linear_layer(function):
    return nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Tanh()).eval(), (torch.ones(2, 4, 4),)


def lowered(model, purpose, keeps=False):
    torch.manual_seed(0)
    module, inputs, *sizes = model()
    program = number_operators(torch.export.export(module, inputs, dynamic_shapes=sizes or None))[0]
    backend = load_backend(target_of("xnnpack"), purpose)
    tap = Tap(node_id="", debug_handle=0, output_index=0, pattern="", is_model_output=False)
    values = (it for it in program.calls if it.users and yields_tensor(it))
    taps = [
        (it, tap) for it in values if purpose == "tapped" and (is_compute(it) or is_getitem(it))
    ]
    partitioner = backend.run_step("partitioner", program.exported)
    with keeping_edge("forward", program.exported) if keeps else contextlib.nullcontext():
        edge = lower_method(backend, program, partitioner, Interface(arguments=(), outputs=1), taps)
    return backend.to_executorch(edge.manager).buffer


def attending(x):
    return nn.functional.scaled_dot_product_attention(x, x, x) * 0.5


def both_of_a_sort(x):
    values, places = x.topk(2)
    return values * places


def with_positions():
    module, inputs = after_a_linear_layer(lambda x: x + torch.arange(x.shape[0])[:, None, None])
    return module, inputs, {0: torch.export.Dim("length", max=9)}


@pytest.mark.parametrize(
    ("model", "is_shared"),
    [
        *[(it, True) for it in (healthy, clamp_then_relu, with_positions)],
        (lambda: after_a_linear_layer(attending), True),
        (lambda: after_a_linear_layer(both_of_a_sort), True),
        # Its two results come from two edge nodes, and nothing says which is which.
        (lambda: after_a_linear_layer(lambda x: torch.sub(*x.unbind())), False),
    ],
)
@shortcuts()
def test_it_has_the_same_bytes(model, is_shared, monkeypatch):
    afresh = lowered(model, "tapped")
    lowered(model, "shipped", keeps=True)
    to_edge = Mock(wraps=_program._generate_edge_program)
    monkeypatch.setattr(_program, "_generate_edge_program", to_edge)
    assert lowered(model, "tapped") == afresh
    assert to_edge.called != is_shared


def test_an_edge_program_that_a_pass_has_seen_is_not_kept():
    def is_kept(**options):
        program = torch.export.export(*healthy())
        with keeping_edge("forward", program):
            to_edge_transform_and_lower(program, **options)
        return sharing._KEPT.pop("forward", None) is not None

    assert (is_kept(), is_kept(transform_passes=[ExportPass()])) == (True, False)
