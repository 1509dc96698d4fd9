"""The checks behind a verdict, on a model's own outputs with errors put into them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.facts import Decision
from opgap.artifacts.files import EAGER_OUTPUTS, PARTS, REFERENCE
from opgap.configs.loading import Request
from opgap.configs.metrics import Criteria
from opgap.configs.models import ModelConfig
from opgap.configs.precisions import INT8
from opgap.tasks.engine.compare.agreement import Agreement, sure_choices
from opgap.tasks.engine.compare.channels import Channels
from opgap.tasks.engine.compare.judging import judge_outputs
from opgap.tasks.engine.compare.metrics.checking import check_metrics
from opgap.tasks.engine.compare.metrics.labels import store_labels
from opgap.tasks.engine.export.exporting import export_model
from opgap.tasks.engine.handles.layouts import record_layouts
from opgap.tasks.engine.handles.numbering import number_methods
from opgap.tasks.engine.handles.reference import record_reference
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import read_sequence
from tests.models import ruined
from tests.models.cases import Apply

ACCURACY = {"accuracy": {"max_drop": 0.02}}


class Judge:
    """Gives the verdict in int8 on what a function makes of the float outputs."""

    def __init__(self, folder, module, example, **fields):
        fields = {"source": "tests.models.ruined:identity", **fields}
        self.model = Request(folder=folder).validated(ModelConfig, fields)
        app = LoadedApp.of(LoadedModel(module.eval(), example))
        export = export_model(app, self.model, folder)
        methods, operators = number_methods(export.programs)
        record_reference(export.data, methods, operators, folder / REFERENCE)
        layouts = record_layouts(export.data, methods, operators, folder / PARTS)
        scoring = folder.joinpath if self.model.metrics else None
        self.data = ModelData(export.data.facts, folder.joinpath, scoring, layouts)
        if scoring:
            store_labels(folder, self.model, app, export.items)
            check_metrics(self.data, self.model.metrics)

    def __call__(self, change):
        criteria = Criteria(INT8, 20.0, INT8.token_limits, metrics=self.model.metrics)
        with self.data.read(EAGER_OUTPUTS) as eager:
            outputs = {
                it: read_sequence(eager, "output", it) for it in self.data.facts.samples_at(None)
            }
        samples = ((at, [(it, change(*it))]) for at, it in outputs.items())
        return judge_outputs(self.data, samples, criteria)


def objections(verdict):
    return [(it.kind, it.output[1]) for it in verdict.checks if it.problem]


def rounded(values, step):
    return (values / step).round() * step


@pytest.mark.parametrize("join", ruined.JOINS)
def test_each_part_of_a_joined_output_has_to_meet_the_limit(tmp_path, join):
    torch.manual_seed(0)
    judge = Judge(tmp_path, ruined.Detector(ruined.JOINS[join]), (torch.randn(1, 24, 8),))
    assert judge(lambda it: [rounded(it, 0.01)]).passes
    verdict = judge(lambda it: [it + 0.3 * torch.randn_like(it)])
    assert (verdict.overall.sqnr_db > 50, objections(verdict)) == (True, [("part", 0)])
    assert "the part from sigmoid" in verdict.problems[0, 0]


def test_a_constant_that_scales_only_some_elements_makes_parts_and_a_joined_one_is_none(tmp_path):
    torch.manual_seed(0)
    scaled = Apply(lambda x: (x.sigmoid() * torch.tensor([96.0] * 4 + [1])).flatten())
    judge = Judge(tmp_path, scaled, (torch.randn(30, 5),))
    assert judge(lambda it: [rounded(it, 0.01)]).passes
    assert "scales least" in judge(lambda it: [rounded(it, 96 / 255)]).problems[0, 0]
    (tmp_path / "token").mkdir()
    token = Apply(lambda x: torch.cat([torch.linspace(-0.01, 0.01, 64)[None], x]))
    assert Judge(tmp_path / "token", token, (torch.randn(8, 64),))(
        lambda it: [rounded(it, 0.03)]
    ).passes


def test_channels_are_found_on_any_axis_and_behind_a_flatten(tmp_path):
    torch.manual_seed(0)
    x = torch.rand(1, 4, 3, 20) * torch.tensor([600, 600, 1])[:, None]
    verdict = Judge(tmp_path, Apply(lambda x: x.abs().flatten(1)), (x,))(
        lambda it: [in_eight_bits(it)]
    )
    assert verdict.problems[0, 0].startswith(
        "channel 2 of axis 2 of its earlier shape [1, 4, 3, 20]"
    )


def test_parts_follow_a_dynamic_size(tmp_path):
    module = Apply(lambda x: torch.cat([x * 1000, x[:, :2].tanh()], 1))
    fields = {"dims": {"n": [3, 9]}, "shapes": {"x": [4, "n"]}}
    judge = Judge(tmp_path, module, (torch.randn(4, 5),), **fields)
    verdict = judge(lambda it: [torch.cat([it[:, :-2], -it[:, -2:]], 1)])
    assert {*verdict.failing_samples} == {*judge.data.facts.samples_at(None)}
    assert judge(lambda it: [torch.cat([it[:, :-2] + 0.1, it[:, -2:]], 1)]).passes


def test_the_steps_of_a_loop_are_one_part_and_one_small_value_is_no_alarm(tmp_path):
    torch.manual_seed(0)
    steps = Apply(lambda x: torch.stack([x[at] * 2 for at in range(12)]))
    x = torch.cat([torch.randn(11), torch.tensor([0.02])])
    assert Judge(tmp_path, steps, (x,))(lambda it: [it + 0.01]).passes
    (tmp_path / "tail").mkdir()
    tail = Judge(tmp_path / "tail", Apply(lambda x: torch.cat([x * 2, x[-1:].tanh()])), (x,))
    assert tail(lambda it: [it + 0.005]).passes
    assert not tail(lambda it: [rounded(it, 0.05)]).passes


def collapsed(right, wrong):
    channels = Channels()
    for at, pair in enumerate(zip(right, wrong, strict=True)):
        channels.add(("forward", 0), (at, 0), *(it[None] for it in pair))
    return [it.name for it in channels.collapsed(20.0)]


def in_eight_bits(values):
    return rounded(values, float(values.max() - values.min().clamp(max=0)) / 255)


@pytest.mark.parametrize(
    "scales", [[600, 600, 600, 600, 1], [1, 1, 1, 1, -1e-3], [250, 250, 250, 250, 1]]
)
def test_a_channel_that_shares_a_coarse_scale_has_collapsed(scales):
    right = torch.rand(40, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor(scales)
    assert collapsed(right, in_eight_bits(right)) == ["channel 4 of axis 1"]


def test_one_dead_channel_among_many_is_found_on_either_axis():
    right = torch.randn(1, 300, 6, 6, generator=torch.Generator().manual_seed(0))
    wrong = in_eight_bits(right).index_fill(1, torch.tensor(7), 0)
    assert collapsed(right, wrong) == ["channel 7 of axis 1"]
    assert collapsed(right.movedim(1, -1), wrong.movedim(1, -1)) == ["channel 7 of axis 3"]


SOUND = {
    "logits": lambda x: x * 3,
    "probabilities": lambda x: (x + 4 * x[:1]).softmax(1),
    "scores of absent classes": lambda x: (x + 4 * x[:1] - 4).sigmoid(),
    "a ReLU that seldom fires": lambda x: (x + 2 * x[:1] - 2).relu() * 20,
    "a window": lambda x: x * torch.hann_window(x.shape[1] + 1)[1:],
    "a bias that outweighs the input": lambda x: x * 0.003 + x[:1],
}


@given(
    st.sampled_from([*SOUND]),
    st.integers(0, 999),
    st.integers(1, 40),
    st.sampled_from([3, 10, 1000]),
)
def test_rounding_a_sound_output_collapses_no_channel(kind, seed, samples, width):
    right = SOUND[kind](torch.randn(samples, width, generator=torch.Generator().manual_seed(seed)))
    assert not (right.any() and collapsed(right, in_eight_bits(right)))


def lost_class(scores, chosen, has_scores=True):
    agreement, right = Agreement(Decision(output=0)), scores.argmax(-1)
    agreement.add((0, 0), right, chosen, sure_choices(scores, right, 20.0) if has_scores else None)
    assert agreement.share > 0.95
    return (agreement.lost_class(0.95) or [None])[0]


@pytest.mark.parametrize("has_scores", [True, False])
def test_a_rare_class_may_not_vanish_among_others_that_stay(has_scores):
    classes = torch.tensor([0] * 140 + [1] * 54 + [2] * 6)
    problem = lost_class(torch.eye(3)[classes], classes % 2, has_scores)
    assert problem == "class 2 has 6 element(s) in float. The device keeps 0 of them"


def test_near_ties_may_flip_but_not_the_whole_foreground():
    classes = torch.tensor([0] * 140 + [1] * 54 + [2] * 6)
    scores = torch.eye(3)[classes]
    scores[-6:, 0] = 0.99
    assert lost_class(scores, classes % 2) is None
    alone = torch.cat([scores[:140], scores[-6:]])
    assert "class 2" in lost_class(alone, torch.zeros(146, dtype=torch.long))


def test_a_class_that_the_device_makes_up_is_found():
    classes = torch.tensor([0] * 140 + [1] * 60)
    assert "adds 6" in lost_class(torch.eye(3)[classes], torch.cat([classes[:6] + 2, classes[6:]]))


@pytest.mark.parametrize(
    ("mask", "said"),
    [
        (lambda x: x > 0, "channel 1 of the mask has 6"),
        (lambda x: (x > 0).permute(0, 2, 3, 1).to(torch.uint8), "channel 1 of the mask has 6"),
        (lambda x: x[:, 1] < 0, "what the mask leaves unset has 6"),
    ],
)
def test_a_mask_may_lose_neither_a_channel_nor_what_it_leaves_unset(tmp_path, mask, said):
    x = -torch.rand(1, 2, 32, 32) - 1
    x[0, 0, :16], x[0, 1, :2, :3] = 1, 1
    judge, lost = Judge(tmp_path, Apply(lambda x: mask(x * 2)), (x,)), x.clone()
    lost[0, 1] = -1
    assert judge(lambda it: [mask(lost)]).problems[0, 0].startswith(said)


def test_the_copies_of_one_flipped_pixel_count_once(tmp_path):
    def mask(x):
        return (x * 2).argmax(1).repeat_interleave(4, 1).repeat_interleave(4, 2)

    x = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    x[0, 2] = -1
    x[0, 2, 0, 0] = 2
    assert Judge(tmp_path, Apply(mask), (x,))(lambda it: [it % 2]).passes


def test_accuracy_over_pixels_does_not_excuse_a_class_that_is_gone(tmp_path):
    labels = (torch.arange(400) < torch.arange(40, 280, 10)[:, None]).long().reshape(24, 20, 20)
    labels[:, -1, :4] = 2
    x = torch.eye(3)[labels].movedim(-1, 1) * torch.tensor([1, 1, 9])[:, None, None]
    np.savez(tmp_path / "masks.npz", x=x, label=labels)
    judge = Judge(tmp_path, Apply(torch.relu), (x[:1],), inputs="masks.npz", metrics=ACCURACY)
    assert judge(lambda it: [it * 2]).passes
    verdict = judge(lambda it: [it * (it < 2)])
    assert (verdict.missed, objections(verdict)[0]) == ([], ("tensor", 0))


def classifier(folder, count=60, labels=lambda it: it, metrics=ACCURACY, x=None, **fields):
    scores, truth = ruined.labelled(count) if x is None else (x, x.argmax(1))
    np.savez(folder / "data.npz", x=scores, y=scores.flip(0), label=labels(truth))
    fields |= {"inputs": "data.npz", "metrics": metrics}
    return Judge(folder, *ruined.two_heads(), **fields)


def test_a_metric_judges_only_the_output_that_it_reads(tmp_path):
    judge = classifier(tmp_path)
    verdict = judge(lambda logits, boxes: [logits * 2, boxes])
    assert (verdict.passes, [it.kind for it in verdict.checks]) == (True, ["metric", "tensor"])
    assert objections(judge(lambda logits, boxes: [logits, boxes * 2])) == [("tensor", 1)]


@pytest.mark.parametrize(
    ("function", "limit", "read"),
    [("logits_agree", {"min": 0.9}, 0), ("mean_box_error", {"max": 0.3}, 1)],
)
def test_your_own_function_judges_the_outputs_that_it_turns_out_to_read(
    tmp_path, function, limit, read
):
    scores, _ = ruined.labelled(60)
    np.savez(tmp_path / "data.npz", x=scores, y=scores)
    metrics = {f"tests.models.ruined:{function}": limit}
    judge = Judge(tmp_path, *ruined.two_heads(), inputs="data.npz", metrics=metrics)
    assert objections(judge(lambda *both: [it * 1.3 for it in both])) == [("tensor", 1 - read)]


@pytest.mark.parametrize(
    "case",
    [
        {"count": 9},
        {"x": ruined.labelled(3)[0].repeat(20, 1)},
        {"x": ruined.labelled(300)[0][[*range(0, 300, 3), 1]]},
        {"metrics": {"accuracy": {"max_drop": 0.8}}},
        {"metrics": {"top3": {"max_drop": 0.01}}},
    ],
    ids=["few", "copies", "one class", "a wide limit", "every class is among the best"],
)
def test_a_metric_that_a_ruined_program_could_hold_judges_nothing(tmp_path, case):
    verdict = classifier(tmp_path, **case)(lambda logits, boxes: [logits * 2, boxes])
    assert (verdict.missed, objections(verdict)) == ([], [("tensor", 0)])


def test_a_metric_does_not_judge_a_part_that_it_hardly_notices(tmp_path):
    np.save(tmp_path / "x.npy", torch.randn(40, 16, generator=torch.Generator().manual_seed(0)))
    module = Apply(lambda x: torch.cat([x * 600, x.sigmoid()], 1))
    fields = {"inputs": "x.npy", "metrics": {"cosine": {"min": 0.99}}}
    verdict = Judge(tmp_path, module, (torch.randn(1, 16),), **fields)(lambda it: [rounded(it, 5)])
    assert (verdict.checks[0].kind, objections(verdict)) == ("metric", [("part", 0)])


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (lambda it: np.array(["dog", "cat", "bird"])[it], r"classes: \[dog, cat, bird\]"),
        (lambda it: (it + 1) % 3, r"another order, which would give 100%"),
        (lambda it: it.roll(1) * 0 + torch.arange(len(it)) // 20, "check the model's weights"),
    ],
)
def test_labels_that_leave_the_float_model_at_chance_are_refused(tmp_path, labels, said):
    with pytest.raises(InputError, match=said):
        classifier(tmp_path, labels=labels)


def test_labels_that_count_from_one_and_two_swapped_classes_are_named(tmp_path):
    with pytest.raises(InputError, match="count from 1"):
        classifier(
            tmp_path, x=ruined.labelled(60)[0][torch.arange(60) % 3 < 2], labels=lambda it: it + 1
        )
    scores, labels = ruined.labelled(240, 12)
    np.savez(tmp_path / "swapped.npz", x=scores, label=torch.where(labels < 2, 1 - labels, labels))
    with pytest.raises(InputError, match=r"gets 83% .* \[1, 0, 2, 3"):
        Judge(tmp_path, *ruined.twelve_classes(), inputs="swapped.npz", metrics=ACCURACY)


def test_a_weak_model_that_beats_chance_keeps_its_labels(tmp_path):
    judge = classifier(
        tmp_path, 120, lambda it: torch.where(torch.arange(120) % 5 < 2, it.roll(1), it)
    )
    assert judge(lambda *both: [*both]).scores[0].reference == pytest.approx(0.6)


def test_so_does_one_whose_first_samples_are_all_of_one_class(tmp_path):
    x = ruined.labelled(300)[0][[*range(0, 210, 3), *range(1, 46, 3), *range(2, 47, 3)]]
    judge = classifier(tmp_path, x=x, labels=torch.zeros_like)
    assert judge(lambda *both: [*both]).scores[0].reference == pytest.approx(0.7)


def test_a_call_that_was_not_made_is_plain_to_see(tmp_path):
    judge = Judge(tmp_path, *ruined.counts_in_python(), calls=3)
    assert [*judge(lambda it: [it]).unjudged()] == [((0, it), ("forward", 0)) for it in (1, 2)]
