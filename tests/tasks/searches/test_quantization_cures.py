"""A quantization is searched for in PyTorch, and lowered only to confirm it."""

import itertools

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.report import cure_wording
from opgap.tasks.searches.cure.simulated.by_layer import best_within, upgrades
from opgap.tasks.searches.cure.simulated.layers import Option
from tests.helpers import fix, shipped_bytes
from tests.models import labelled, uneven
from tests.tasks.searches.fixing import own_script

pytestmark = pytest.mark.system


@given(
    st.lists(
        st.dictionaries(st.integers(1, 99), st.integers(0, 99), min_size=1, max_size=3),
        min_size=1,
        max_size=4,
    )
)
def test_no_other_choice_is_both_smaller_and_less_harmful_than_one_on_the_path(layers):
    options = [[Option(*it, way="") for it in layer.items()] for layer in layers]

    def totals(choice):
        return sum(it.size for it in choice), sum(it.harm for it in choice)

    every, path = [*map(totals, itertools.product(*options))], [*map(totals, upgrades(options))]
    assert (path[0][0], path[-1][1]) == tuple(map(min, zip(*every, strict=True)))
    assert not any(size < it[0] and harm < it[1] for it in path for size, harm in every)
    for most in range(path[0][0], path[-1][0], 7):
        size, harm = totals(best_within(options, most))
        assert size <= most
        assert harm <= min(it[1] for it in path if it[0] <= most)


def test_one_large_layer_neither_stops_the_others_nor_is_crowded_out():
    def ladder(more, harm):
        return [Option(0, harm, "4"), Option(more, 0, "8")]

    assert [it.way for it in best_within([ladder(1, 9), ladder(50, 99), ladder(2, 1)], 9)] == [
        *"848"
    ]
    assert [it.way for it in best_within([ladder(1, 9), ladder(50, 99)], 50)] == [*"48"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("inputs"), torch.Generator().manual_seed(0)
    made = {
        "outlier": dict(zip(("input", "labels"), labelled.data(400), strict=True)),
        "tokens": torch.randint(512, (8, 1, 12), generator=random),
        "convolutions": torch.randn(8, 1, 8, 8, 8, generator=random),
    }
    for name, content in made.items():
        torch.save(content, folder / f"{name}.pt")
    return {name: str(folder / f"{name}.pt") for name in made}


@pytest.fixture(scope="module")
def gaps(sweep, inputs):
    metrics = {"accuracy": {"max_drop": 0.01}}
    models = [
        {
            "source": "tests.models.labelled:with_outlier",
            "inputs": inputs["outlier"],
            "metrics": metrics,
        },
        {"source": "tests.models.uneven:tokens", "inputs": inputs["tokens"]},
        {"source": "tests.models.uneven:convolutions", "inputs": inputs["convolutions"]},
    ]
    return sweep(models, ["xnnpack-int8"], name="uneven")


@pytest.fixture(scope="module")
def cured(gaps, store):
    return fix(store, gaps).cells


def test_each_is_cured_by_one_lowering_whose_figure_the_simulation_foretold(cured):
    for cell in cured:
        assert (cell.cure.before.verdict, cell.verdict, cell.cure.attempts) == ("gap", "pass", 1)
        assert cell.operators.measured == cell.operators.total
        sizes = [point.program_bytes for point in cell.cure.front]
        assert (sizes, cell.program_bytes in sizes) == (sorted(sizes), True)
        assert {(it.is_lowered, it.latency_ms is None) for it in cell.cure.front} == {
            (True, False),
            (False, True),
        }


def test_the_final_figure_is_from_samples_that_nothing_else_saw(cured):
    cure = cured[0].cure
    assert cure.unseen_samples == tuple(range(1, 400, 2))
    assert [(it.samples, it.holds) for it in cure.unseen.metrics] == [(200, True)]
    assert cured[1].cure.unseen_sqnr_db >= 20


def ways_of(cell):
    return {it["use"]: it.get("modules") for it in cell.options["overrides"]}


def test_layers_keep_the_targets_bits_and_the_embedding_is_quantized(cured):
    cell = cured[1]
    assert {*ways_of(cell)} - {"smooth"} == {"float", "8da8w", "embedding_int8", "weights"}
    assert cell.program_bytes < 0.3 * sum(it.nbytes for it in uneven.tokens()[0].parameters())


def test_the_lines_give_the_same_outputs_in_a_users_script(cured, inputs):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizers = None, xnnpack.XNNPACKQuantizer().set_global(config)
    for cell, quantizer in zip(cured[1:], quantizers, strict=True):
        samples = [(it,) for it in torch.load(inputs[cell.model])]
        seen = [it for at, it in enumerate(samples) if at not in cell.cure.unseen_samples]
        build = getattr(uneven, cell.model)
        outputs = own_script(build, cell, XnnpackPartitioner(), quantizer, seen, samples[0])
        assert outputs == shipped_bytes(cell)


def test_under_a_size_it_finds_the_best_and_says_when_nothing_fits(gaps, cured, store):
    most, less = (int(cured[1].program_bytes * it) for it in (1.6, 0.95))
    better, smaller, none = (
        fix(store, gaps, "tokens/xnnpack-int8", max_bytes=it).cells[1] for it in (most, less, 1000)
    )
    assert (smaller.verdict, smaller.program_bytes <= less) == ("pass", True)
    assert "faint" in ways_of(smaller).get("8da4w_g128", ways_of(smaller).get("8da4w"))
    assert cured[1].program_bytes < better.program_bytes <= most
    assert better.sqnr_db > cured[1].sqnr_db
    assert "no cure of at most 1,000 bytes" in next(cure_wording.sections(none)).status.text


def test_where_nothing_quantized_holds_it_goes_to_fp16_for_that_model_alone(sweep, store, inputs):
    model = {"source": "tests.models.uneven:convolutions", "inputs": inputs["convolutions"]}
    models = [
        {**model, "source": "tests.models.uneven:one_convolution", "min_sqnr_db": 55},
        "tests.models.cases:healthy",
    ]
    cell, _ = fix(store, sweep(models, ["xnnpack-int8"])).cells
    assert (cell.verdict, "fp16" in cell.cure.notes[0]) == ("pass", True)
    night = sweep(models, yaml.safe_load(cell.cure.sweep_lines)).cells
    assert [(it.verdict, it.options["precision"]) for it in night] == [
        ("pass", "fp16"),
        ("pass", "int8"),
    ]


def test_a_bias_that_overflows_is_named_and_cured_inside_the_delegate(sweep, store):
    run = sweep(["tests.models.labelled:dead_channel"], ["qnn-8a8w"])
    culprit = run.cells[0].culprits[0]
    assert (culprit.cause, "bias of channel 3" in culprit.finding) == ("overflow", True)
    assert "16a8w" not in culprit.advice
    (cell,) = fix(store, run).cells
    assert (cell.verdict, cell.operators.delegated) == ("pass", cell.operators.total)
    assert [it["use"] for it in cell.options["overrides"]] == ["per_tensor"]
