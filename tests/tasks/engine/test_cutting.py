"""Any operators, cut out of a model, compute what they did inside it, and so does their source."""

import functools
import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opgap.tasks.engine.handles.numbering import functionalize, number_operators
from opgap.tasks.engine.model.provenance import stamp_origins
from opgap.tasks.graphs.evaluation import Evaluation
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.pieces.cutting import cut, is_unit
from opgap.tasks.searches.pieces.source import module_source, weight_names
from tests.models import cases, shapes, sized

MODELS = [cases.healthy, shapes.branching, shapes.ranking, shapes.rotary, sized.window, sized.relay]


@functools.cache
def numbered(build):
    module, inputs = build()
    dynamic = ({0: torch.export.Dim("n", min=2, max=7)},) if build is sized.relay else None
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic)
    stamp_origins(program, module)
    return number_operators(program)[0], inputs


def units(program):
    return [get_tag(node, HANDLE) for node in program.calls if is_unit(program, node)]


@pytest.mark.parametrize("build", MODELS)
@settings(max_examples=25)
@given(st.data())
def test_a_piece_returns_values_of_its_own_operators_in_the_whole(build, data):
    program, inputs = numbered(build)
    handles = data.draw(st.sets(st.sampled_from(units(program)), min_size=1))
    piece, whole = cut(program, handles, (), {}), Evaluation(program, inputs)
    values = [whole.value(node) for node in program.calls if get_tag(node, HANDLE) in handles]
    own = [value for value in values if isinstance(value, torch.Tensor)]
    outputs = piece.module(*map(whole.value, piece.inputs))
    assert outputs
    for output in outputs:
        assert any(value.shape == output.shape and torch.equal(value, output) for value in own)


@pytest.mark.parametrize(
    "build", [cases.healthy, shapes.branching, sized.window, sized.accumulating]
)
def test_the_source_of_a_piece_computes_what_the_model_does(build):
    program, inputs = numbered(build)
    state = {name: program.constants[node].clone() for node, name in program.state.items()}
    piece, whole = cut(program, units(program), (), state), Evaluation(program, inputs)
    given = tuple(map(whole.value, piece.inputs))
    traced = functionalize(torch.export.export(piece.module, given))
    names = weight_names(traced)
    scope = {"torch": torch, "operator": operator, "math": math}
    scope["weights"] = {name: traced.constants[node] for node, name in names.items()}
    exec(module_source(traced, names), scope)
    again = torch.export.export(scope["Model"](), given).module()
    torch.testing.assert_close(list(again(*given))[-len(program.outputs) :], whole.outputs())
    assert len(traced.state) == len(program.state)
