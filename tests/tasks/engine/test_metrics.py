import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.configs.precisions import FP16, FP32
from opgap.tasks.engine.compare.evidence import Deviation
from opgap.tasks.engine.compare.measuring import is_beyond_rounding
from opgap.tasks.engine.execute.fidelity import differs_by_rounding
from opgap.tasks.graphs.gaps import measure, worst

INF, NAN = math.inf, math.nan
t = torch.tensor
floats = st.lists(st.floats(width=32), max_size=20).map(
    lambda values: t(values, dtype=torch.float32)
)


def test_figures_worked_out_by_hand():
    gap = measure(t([3.0, 4.0]), t([3.0, 4.5]), step=0.25)
    assert gap.sqnr_db == pytest.approx(20)  # 25 / 0.25
    assert (gap.max_abs_error, gap.mean_abs_error, gap.mse, gap.max_steps) == (0.5, 0.25, 0.125, 2)
    assert gap.cosine == pytest.approx(27 / (5 * math.hypot(3, 4.5)))


def test_the_reference_is_the_signal():
    assert measure(t([1.0]), t([11.0])).sqnr_db == pytest.approx(-20)
    assert measure(t([0.0]), t([1.0])).sqnr_db == -200


@given(floats)
def test_a_tensor_matches_itself_whatever_it_holds(values):
    gap = measure(values, values.clone())
    assert (gap.sqnr_db, gap.is_exact, gap.problem(200)) == (200, True, None)


@given(floats, st.randoms(use_true_random=False))
def test_no_figure_is_nan_or_out_of_range(values, random):
    gap = measure(values, values[random.sample(range(len(values)), len(values))])
    assert gap.sqnr_db is None or -200 <= gap.sqnr_db <= 200
    assert -1 <= gap.cosine <= 1
    assert all(map(math.isfinite, (gap.mse, gap.max_abs_error, gap.mean_abs_error)))


def test_sums_span_chunks():
    actual = torch.ones(200_000)
    actual[-1] = 3
    assert measure(torch.ones(200_000), actual).sqnr_db == pytest.approx(10 * math.log10(50_000))


def test_a_shared_attention_mask_is_left_out_of_the_sums():
    assert measure(t([-INF, 10.0]), t([-INF, 11.0])).sqnr_db == pytest.approx(20)


@pytest.mark.parametrize(("reference", "actual"), [(1.0, NAN), (1.0, INF), (INF, -INF), (NAN, 1.0)])
def test_a_differing_nan_or_infinity_fails_at_any_limit(reference, actual):
    assert "NaN or Inf" in measure(t([reference, 1.0]), t([actual, 1.0])).problem(-200)


def test_integers_and_booleans_must_be_exact():
    assert measure(t([2**60, 5]), t([2**60 + 1, 5])).problem(0) == "1 integer(s) differ"
    assert measure(t([True, False]), t([True, True])).mismatches == 1
    assert measure(3, t(3)).problem(200) is None


def test_a_wrong_shape_is_not_broadcast():
    gap = measure(torch.ones(2, 3), torch.ones(1, 3))
    assert (gap.sqnr_db, gap.problem(0)) == (None, "shape [1, 3] should be [2, 3]")


def test_the_worst_of_several_samples():
    gaps = [measure(t([10.0]), t([value])) for value in (10.1, 11.0)]
    assert worst(gaps).sqnr_db == pytest.approx(20)
    assert worst([*gaps, measure(t([1.0]), t([NAN]))]).sqnr_db is None


def test_one_quantization_step_is_rounding_and_five_are_not():
    reference = torch.arange(100.0)
    noise = measure(reference, reference + 0.3)
    assert not is_beyond_rounding(measure(reference, reference + 1, step=1), noise, torch.int8)
    assert is_beyond_rounding(measure(reference, reference + 5, step=1), noise, torch.int8)


def test_taps_may_change_an_output_by_rounding_only():
    eager = torch.arange(100.0)
    assert differs_by_rounding(FP32, eager, eager, eager * (1 + 1e-6))
    assert not differs_by_rounding(FP32, eager, eager * 2, eager)
    assert differs_by_rounding(FP16, eager, eager * 1.004, eager * 0.999)
    assert not differs_by_rounding(FP16, eager, eager * 1.3, eager)


def test_an_error_beside_an_attention_mask_does_not_lift_the_mask():
    mask = t([torch.finfo(torch.float32).min, 0.0])
    assert Deviation(mask, t([-65504.0, 0.0])).apply(mask).tolist() == [-65504, 0]


FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
shapes = st.lists(st.integers(0, 3), max_size=3)


@given(shapes, st.sampled_from([*FLOATS, torch.int8, torch.int64, torch.bool]), st.integers(0, 3))
def test_an_empty_scalar_constant_or_zero_tensor_matches_itself(shape, dtype, value):
    tensor = torch.full(shape, value).to(dtype)
    gap = measure(tensor, tensor.clone())
    assert (gap.sqnr_db, gap.cosine, gap.mse, gap.mean_abs_error) == (200, 1, 0, 0)
    assert (gap.is_exact, gap.problem(200)) == (True, None)


@given(shapes.filter(all), st.sampled_from(FLOATS), st.integers(0, 50), st.integers(1, 50))
def test_a_constant_with_a_constant_error_has_the_figures_of_one_element(
    shape, dtype, value, error
):
    gap = measure(*(torch.full(shape, each, dtype=dtype) for each in (value, value + error)))
    assert gap.sqnr_db == pytest.approx(20 * math.log10(value / error) if value else -200)
    assert (gap.max_abs_error, gap.mean_abs_error, gap.mse) == (error, error, error**2)
    assert gap.cosine == pytest.approx(1 if value else 0)


@given(st.integers(0, 999), st.sampled_from(FLOATS))
def test_figures_agree_with_exact_fractions(seed, dtype):
    right, wrong = torch.randn(2, 300, generator=torch.Generator().manual_seed(seed)).to(dtype)
    pairs = [
        (Fraction(a), Fraction(b)) for a, b in zip(right.tolist(), wrong.tolist(), strict=True)
    ]
    noise = sum((a - b) ** 2 for a, b in pairs)
    gap = measure(right, wrong)
    assert gap.sqnr_db == pytest.approx(10 * math.log10(sum(a * a for a, _ in pairs) / noise))
    assert gap.mse == pytest.approx(noise / 300, rel=1e-12)


@given(st.integers(0, 999), st.sampled_from(FLOATS), st.booleans())
def test_an_attention_mask_changes_no_figure_of_the_scores_beside_it(seed, dtype, is_infinite):
    generator = torch.Generator().manual_seed(seed)
    right, wrong, draws = torch.randn(3, 8, 8, generator=generator).to(dtype)
    masked, value = draws > 0, -INF if is_infinite else torch.finfo(dtype).min
    gap = measure(right.masked_fill(masked, value), wrong.masked_fill(masked, value))
    assert vars(gap) == pytest.approx(vars(measure(right[~masked], wrong[~masked])))


def test_a_mask_that_the_device_lost_is_an_error():
    assert measure(t([torch.finfo().min, 1.0]), t([0.0, 1.0])).sqnr_db == pytest.approx(0)


@given(st.lists(st.tuples(st.booleans(), st.booleans())))
def test_booleans_fail_by_their_mismatches_alone(pairs):
    gap = measure(*(t([pair[side] for pair in pairs], dtype=torch.bool) for side in (0, 1)))
    assert gap.mismatches == sum(a != b for a, b in pairs)
    assert (gap.problem(-200) is None) == (gap.problem(200) is None) == (gap.mismatches == 0)


@given(st.integers(0, 999), st.sampled_from([-100.0, -1e4, -1e9]), st.booleans())
def test_a_milder_mask_is_no_signal_either(seed, mask, is_added):
    right, noise, draws = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(seed))
    masked, wrong = draws > 0, right + noise

    def hidden(scores):
        return scores + masked * mask if is_added else scores.masked_fill(masked, mask)

    alone = measure(right[~masked], wrong[~masked])
    assert measure(hidden(right), hidden(wrong)).sqnr_db == pytest.approx(alone.sqnr_db)


@pytest.mark.parametrize("mask", [-100.0, -1e4, torch.finfo().min])
def test_a_bare_mask_is_judged_on_the_scale_of_scores(mask):
    gap = measure(t([0, 0, mask, mask]), t([0.1, -0.1, mask, mask]))
    assert gap.sqnr_db == pytest.approx(20, abs=1e-3)


def test_a_low_log_probability_is_no_mask():
    assert measure(t([-1.19e-7, -120.0, -130.0]), t([0, -120.0, -130.0])).sqnr_db > 150
