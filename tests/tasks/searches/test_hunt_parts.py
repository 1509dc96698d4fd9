"""A hunt's graphs, its answers, and how it tells causes apart."""

import random

import pytest
import torch
from executorch.exir.dialects._ops import ops as exir_ops
from hypothesis import given, settings
from hypothesis import strategies as st

from opgap.artifacts.hunts.experience import Experience
from opgap.artifacts.hunts.findings import Cause, Finding
from opgap.artifacts.hunts.folder import HuntFolder
from opgap.artifacts.hunts.ledger import Ledger
from opgap.artifacts.store.local import Store
from opgap.configs.backends import target_of
from opgap.configs.precisions import FP16, FP32
from opgap.tasks.backends.base import load_backend
from opgap.tasks.backends.lowering import interpret_delegates
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.execute.plainly import to_edge_plainly
from opgap.tasks.searches.hunt.answers import answers_of
from opgap.tasks.searches.hunt.crashes import Crash, raised_by
from opgap.tasks.searches.hunt.drawing import Drawing
from opgap.tasks.searches.hunt.explaining import explained
from opgap.tasks.searches.hunt.graphs import WRITE, Graph, Leaf, Model, Step, Value
from opgap.tasks.searches.hunt.reducing import Reduction
from opgap.tasks.searches.hunt.steering import Steering
from opgap.tasks.searches.hunt.trials import Trial, Trials

X = Value("x")


def chain(x, *steps, **weights):
    leaves = {"x": Leaf("input", x), **{name: Leaf("weight", it) for name, it in weights.items()}}
    named = {f"s{at}" if at < len(steps) - 1 else "step": Step(*it) for at, it in enumerate(steps)}
    return Graph(leaves, named, ("step",))


PICTURE = torch.randn(1, 2, 5, 5, generator=torch.Generator().manual_seed(0))
CATALOG = {
    graph.steps["step"].op: [graph]
    for graph in (
        chain(PICTURE, ("relu.default", {"self": X})),
        chain(PICTURE, ("softmax.int", {"self": X, "dim": 1, "dtype": torch.float64})),
        chain(PICTURE, ("max.dim", {"self": X, "dim": 0})),
        chain(PICTURE, ("cat.default", {"tensors": [X, Value("y")]}), y=PICTURE),
        chain(
            PICTURE,
            ("conv2d.default", {"input": X, "weight": Value("w")}),
            w=torch.randn(3, 2, 2, 2),
        ),
    )
}


def drawn(seed, kind):
    draw = random.Random(seed)
    return Drawing(CATALOG, lambda: draw.choice([*CATALOG]), draw, "g").graph(4, kind)


def outputs(graph):
    return [[call[it].tolist() for it in graph.outputs] for call in graph.run()]


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sampled_from(["static", "dynamic", "state"]))
def test_a_graph_comes_again_from_its_seed_its_file_and_its_module(seed, kind):
    graph = drawn(seed, kind)
    right, model = outputs(graph), Model(graph)
    assert outputs(drawn(seed, kind)) == outputs(Graph.decode(graph.encode())) == right
    assert [[it.tolist() for it in model(*sample)] for sample in graph.samples()] == right


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 3))
def test_a_part_gets_the_values_that_it_had_in_the_whole(seed, start):
    whole = drawn(seed, "static")
    part = whole.only([*whole.steps][start:])
    for name in part.steps:
        torch.testing.assert_close(part.run()[0][name], whole.run()[0][name])


@pytest.mark.parametrize(
    ("steps", "precision"),
    [
        ([("log.default", {"self": X})], FP32),
        (
            [
                ("add.Tensor", {"self": X, "other": 1e4}),
                ("sub.Tensor", {"self": Value("s0"), "other": 1e4}),
            ],
            FP32,
        ),
        ([("mul.Tensor", {"self": X, "other": 1e3}), ("sin.default", {"self": Value("s0")})], FP16),
        ([("relu.default", {"self": X}), ("argsort.default", {"self": Value("s0")})], FP32),
        ([("complex.default", {"real": X, "imag": X})], FP32),
    ],
    ids=["outside its domain", "cancellation", "too steep", "ties", "complex"],
)
def test_what_rounding_could_change_has_no_answer(steps, precision):
    assert answers_of(chain(PICTURE, *steps), precision) is None
    assert answers_of(chain(PICTURE, ("sin.default", {"self": X})), precision)


def test_what_has_failed_is_avoided_and_its_operator_is_not():
    steering = Steering(CATALOG, Experience(), has_delegate=True)
    first, last = (chain(PICTURE, ("softmax.int", {"self": X, "dim": it})) for it in (1, -1))
    for graph, outcome in [(first, "right")] * 10 + [(last, "wrong")]:
        steering.note(graph, outcome, {"step"})
    assert steering.risk(first) < 0.1 < 0.6 < steering.risk(last)
    (row,) = steering.new.support()
    assert (row.op, row.dtype, row.delegated, row.right, row.wrong) == (
        "softmax",
        "float32",
        11,
        10,
        1,
    )


@pytest.mark.parametrize(
    ("op", "arguments", "power", "counts"),
    [
        ("pow.Tensor_Tensor", {"exponent": Value("power")}, 2, True),
        ("pow.Tensor_Tensor", {"exponent": Value("power")}, -2, False),
        ("pow.Tensor_Tensor", {"exponent": Value("power")}, -2.0, True),
        ("bitwise_left_shift.Tensor", {"other": Value("power")}, 2, True),
        ("bitwise_right_shift.Tensor", {"other": Value("power")}, -2, False),
        ("__lshift__.Scalar", {"other": -3}, 0, False),
        ("fft_fftshift.default", {}, 0, True),
    ],
)
def test_an_integer_has_no_negative_power_or_shift(op, arguments, power, counts):
    step = op, {"self": X, **arguments}
    graph = chain(torch.tensor([2, 3]), step, power=torch.tensor(power))
    assert bool(answers_of(graph, FP32)) == counts


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("index_put.default", {"indices": [Value("at")], "values": Value("new")}),
        ("put.default", {"index": Value("at"), "source": Value("new")}),
        ("index_copy.default", {"dim": 0, "index": Value("at"), "source": Value("new")}),
        ("scatter.src", {"dim": 0, "index": Value("at"), "src": Value("new")}),
    ],
)
def test_only_a_sum_may_write_a_place_twice(op, arguments):
    def counts(places, **more):
        step, new = (op, {"self": X, **arguments, **more}), torch.tensor([5.0, 7.0])
        return bool(answers_of(chain(torch.ones(3), step, at=torch.tensor(places), new=new), FP32))

    assert (counts([2, 0]), counts([2, 2])) == (True, False)
    if "put" in op:
        assert [counts([2, 2], accumulate=it) for it in (True, False)] == [True, False]


@pytest.mark.parametrize(("mode", "counts"), [({}, True), ({"rounding_mode": "trunc"}, False)])
def test_a_quotient_of_exactly_one_is_not_rounded(mode, counts):
    step = f"div.Tensor{'_mode' * len(mode)}", {"self": X, "other": X, **mode}
    assert bool(answers_of(chain(torch.tensor([0.3, 1.7]), step), FP32)) == counts


@pytest.mark.parametrize("given", [-6.0, 0.0])
def test_a_result_that_vanishes_may_be_off_by_the_rounding_of_its_input(given):
    graph = chain(torch.tensor([given]), ("gelu.default", {"self": X}))
    (answer,) = answers_of(graph, FP16).values()
    assert [answer.is_missed_by([it + off for it in answer.calls]) for off in (1e-7, 0.1)] == [
        False,
        True,
    ]


def test_an_operator_may_return_a_list_beside_the_result_that_is_read():
    step = "histogramdd.default", {"self": X, "bins": [2], "range": [0.0, 4.0]}, 0
    graph = chain(torch.tensor([[1.0], [1.2], [3.0]]), step)
    assert answers_of(graph, FP32)["step"].calls[0].tolist() == [2, 1]


def test_a_window_with_nothing_but_padding_has_no_index():
    def indices(width):
        window = {"self": X, "kernel_size": [1, 2], "padding": [0, 1], "dilation": [1, 2]}
        step = "max_pool2d_with_indices.default", window, 1
        return answers_of(chain(torch.arange(float(width)).reshape(1, 1, -1), step), FP32)

    assert (indices(1), bool(indices(4))) == (None, True)


def test_state_carries_over_on_a_backend_that_runs_as_ir():
    total = Leaf("state", torch.zeros_like(PICTURE))
    steps = {
        "step": Step("add.Tensor", {"self": X, "other": Value("total")}),
        "write": Step(WRITE, {"self": Value("total"), "src": Value("step")}),
    }
    graph = Graph({"x": Leaf("input", PICTURE), "total": total}, steps, ("step",))
    with Trials(target_of("tosa")) as trials:
        trial = trials.run(graph)
    assert (trial.kind, trial.delegated) == ("right", {"step"})


def test_an_interpreted_program_returns_state_as_it_was_after_each_call():
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x.relu())

    def in_torch(delegate, inputs):
        return delegate.original_module.module()(*inputs)

    program = torch.export.export(Total(), (torch.ones(2),))
    call = interpret_delegates(
        to_edge_plainly(load_backend(target_of("xnnpack")), program), None, in_torch
    )
    calls = [call([torch.ones(2)]) for _ in range(2)]
    assert [pytree.tree_leaves(it)[-1].tolist() for it in calls] == [[1, 1], [2, 2]]


def test_a_fault_is_the_backends_even_if_its_first_form_also_failed_without_it():
    resize = {"input": X, "output_size": None, "align_corners": False, "scale_factors": [1.7, 1.7]}
    steps = (
        ("upsample_bilinear2d.vec", resize),
        ("unsqueeze.default", {"self": Value("s0"), "dim": 0}),
    )
    graph = chain(PICTURE.contiguous(memory_format=torch.channels_last), *steps)
    with Trials(target_of("xnnpack")) as trials:
        failure = trials.run(graph)
        assert trials.without_backend(graph).fails_like(failure)
        found = explained(trials, Reduction(trials, graph, failure), [cause("upsample_bilinear2d")])
    assert (found.backend, found.conditions) == ("xnnpack", ())


def test_a_crash_gives_way_to_one_of_an_earlier_operator():
    steps = (
        ("hardtanh.default", {"self": X, "min_val": 0.2}),
        ("relu.default", {"self": Value("s0")}),
    )
    with Trials(target_of("xnnpack")) as trials:
        later = Trial("crash", crash=Crash("elsewhere", "Another error"))
        (reduction := Reduction(trials, chain(PICTURE, *steps), later)).to_first_mistake()
    assert [it.name for it in reduction.graph.steps.values()] == ["hardtanh"]
    assert "op_hardtanh" in reduction.failure.crash.signature


def cause(at, **fields):
    return Cause(**{"backend": "xnnpack", "kind": "wrong", "ops": (at,), "at": at, **fields})


def in_pass(op, *conditions, said=""):
    place = {"signature": f"ValueError in {op}.py:check", "pass_name": "Convert"}
    return cause(op, kind="crash", conditions=conditions, said=said, **place)


def refused(op, said, **fields):
    return cause(op, kind="crash", signature="ValueError in checks.py:require", said=said, **fields)


def raised_in(file, op, *conditions, said="IndexError: tuple index out of range"):
    place = f"IndexError in {file}:visit"
    return cause(op, kind="crash", signature=place, conditions=conditions, said=said)


def in_the_runtime(said):
    place = {"kind": "crash", "signature": "Backend.cpp:163"}
    return [cause(op, said=said.format(at), **place) for at, op in enumerate(("gt", "diagonal"))]


def on_two_backends(*conditions):
    return [refused("add", "no", backend=it, conditions=conditions) for it in ("qnn", "tosa")]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (
            cause("softmax", ops=("conv2d", "softmax")),
            cause("softmax", ops=("mean", "softmax")),
            True,
        ),
        (cause("pool", conditions=("ceil_mode",)), cause("pool", conditions=("divisor",)), False),
        (cause("fmod", conditions=("bool",)), cause("fmod", conditions=("integers",)), True),
        (cause("div", conditions=("integers",)), cause("fmod", conditions=("integers",)), False),
        (cause("any", conditions=("state",)), cause("relu", conditions=("state",)), True),
        (cause("prelu", signature="a.py:f"), cause("pool", signature="a.py:f"), False),
        (cause("add"), cause("add", backend="qnn"), False),
        (cause("add", conditions=("state",)), cause("clamp", conditions=("state",)), True),
        (
            cause("exp", ops=("clamp", "exp"), conditions=("integers",)),
            cause("min", ops=("clamp", "min"), conditions=("integers",)),
            True,
        ),
        (in_pass("min", "bool"), in_pass("sum", "integers"), True),
        (in_pass("min", "bool"), in_pass("sub", "alpha"), False),
        (in_pass("not", said="NOT requires bool"), in_pass("xor", said="got torch.float32"), True),
        (cause("elu", conditions=("float64",)), cause("sum", conditions=("float64",)), True),
        (raised_in("a.py", "hardtanh"), raised_in("b.py", "hardtanh", "min_val"), True),
        (raised_in("a.py", "max", "no axes"), raised_in("b.py", "sum", "no axes"), True),
        (raised_in("a.py", "hardtanh"), raised_in("b.py", "pad"), False),
        (raised_in("a.py", "max", "no axes", "dim"), raised_in("b.py", "sum", "no axes"), True),
        (cause("min"), cause("max"), True),
        (cause("eq+isnan+where"), cause("eq+isnan+log1p+mul+where"), True),
        (cause("add+mean+rsqrt"), cause("add+arange+index"), False),
        (
            cause("any", conditions=("transposed",)),
            cause("any", conditions=("channels_last",)),
            True,
        ),
        (cause("any", conditions=("channels_last",)), in_pass("any", "channels_last"), False),
        (cause("ge", conditions=("bool",), pass_name="Convert"), in_pass("pow", "bool"), True),
        (raised_in("a.py", "pad"), raised_in("b.py", "pad", said="KeyError: 'val'"), False),
        (*in_the_runtime("Propagating input shapes failed with code: {}"), False),
        (*in_the_runtime(f"The binary binds {{}} tensors, but{' it was passed more' * 3}"), True),
        (*on_two_backends("state"), True),
        (*on_two_backends("min_val"), False),
        (refused("full", "two inputs"), cause("fill", kind="crash", signature="a.cpp:1"), True),
        (refused("add", "add takes no bool here"), refused("mul", "mul takes no bool here"), True),
        (
            refused("add", "add takes no bool here"),
            refused("mul", "a weight must be static"),
            False,
        ),
    ],
)
def test_causes_are_told_apart(one, other, is_same):
    assert one.is_same_as(other) == other.is_same_as(one) == is_same


def test_a_crash_is_quoted_without_the_operators_schema():
    op = exir_ops.edge.aten.max_pool2d_with_indices.default
    try:
        raise ValueError(f"{op} was not delegated.\n\nWhile executing %pool : [num_users=1]\nmore")
    except ValueError as error:
        said = raised_by(error).said
    assert said == "ValueError: aten.max_pool2d_with_indices.default was not delegated."


def test_a_fault_is_fixed_in_the_first_release_after_its_last():
    finding = Finding(**dict(cause("add")), id="a", target="t", first_run="r")
    for release, fails in {"1.2.0": False, "1.4.1": True, "1.10.0": False, "1.6.0": False}.items():
        finding = finding.seen(release, fails)
    assert (finding.fixed_in, finding.seen("1.10.0", True).fixed_in) == ("1.6.0", None)


def test_a_stopped_hunts_finding_is_new_once_and_hides_none_where_it_is_fixed(tmp_path):
    def night():
        return Ledger(HuntFolder.start(Store(tmp_path)))

    (stopped := night()).await_script(cause("add"))
    finding = stopped.add(cause("add"), "xnnpack-fp32", "1.4.1", {}).id
    news = []
    for _ in range(2):
        ledger = night()
        for release, fails in ("1.4.1", True), ("1.4.1", False), ("1.6.0", False):
            ledger.note(finding, release, fails)
        assert [ledger.meet(cause("add"), it) for it in ("1.4.1", "1.6.0")] == [True, False]
        report = ledger.report()
        news.append((report["new"], [it.fixed_in for it in report["fixed"]]))
    assert news == [([finding], ["1.6.0"]), ([], [])]
