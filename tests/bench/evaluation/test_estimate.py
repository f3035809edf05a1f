from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score

import made_up
from bench.evaluation.estimate import Effects, Estimate, Variance
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from simulated import CASES, simulate


def effects(said, metric="balanced_accuracy"):
    return jackknife(said, "test", Grouping([("test", said)]), metric)


def of_slides(right):
    """From (slides, tiles), all of one class."""
    slides = np.repeat(np.arange(len(right)), right.shape[1])
    return effects(made_up.predictions(np.zeros(right.size, int), right.ravel(), slides))


@pytest.mark.parametrize(
    "case",
    [
        "3 groups",
        "10 groups, a class in only two",
        "100 groups, seeds three times as far apart",
        "Two targets on the same slides, two frozen encoders",
        pytest.param("10 groups", marks=pytest.mark.slow),
        pytest.param("Five targets", marks=pytest.mark.slow),
    ],
)
def test_intervals_cover_the_true_score_and_equal_methods_tie(case):
    found = simulate(trials=300, **CASES[case])
    assert 0.92 <= found["covered"] <= 0.985
    assert 0.01 <= found["different"] <= 0.08


@pytest.mark.parametrize("case", ["The same, if shared slides were ignored", "100 groups, one seed each (¹)"])
def test_an_interval_that_leaves_something_out_covers_too_little(case):
    found = simulate(trials=200, **CASES[case])
    assert found["covered"] < 0.9
    assert found["different"] > 0.1


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize(
    ("metric", "oracle"),
    [
        ("balanced_accuracy", balanced_accuracy_score),
        ("accuracy", accuracy_score),
        ("macro_f1", partial(f1_score, labels=[0, 2, 3], average="macro")),
    ],
)
def test_score_and_std_are_those_of_scikit_learn_and_of_scipy_s_bootstrap(metric, oracle):
    random = np.random.default_rng(0)
    labels = random.choice([0, 2, 3], 400, p=[0.7, 0.2, 0.1])
    predicted = np.where(
        random.random(400) < 0.6, labels, random.choice([0, 2, 3, 1], 400, p=[0.3, 0.3, 0.3, 0.1])
    )
    ours = effects(replace(made_up.predictions(labels, labels >= 0), predicted=predicted), metric).estimate()
    assert ours.score == pytest.approx(oracle(labels, predicted))
    options = {"paired": True, "n_resamples": 500, "method": "percentile", "random_state": 0}
    theirs = stats.bootstrap((labels, predicted), oracle, vectorized=False, **options)
    assert ours.std == pytest.approx(theirs.standard_error, rel=0.08)


@pytest.mark.parametrize("slides", [2, 3, 12])
def test_the_paired_test_is_the_t_test_of_the_slides_scores_however_few(slides):
    random = np.random.default_rng(0)
    right = random.random((2, slides, 50)) < random.uniform(0.3, 0.9, (slides, 1))
    a, b = map(of_slides, right)
    ours, theirs = (a - b).estimate(), stats.ttest_rel(*right.mean(axis=2))
    assert (ours.margin, ours.p) == pytest.approx((np.ptp(theirs.confidence_interval()) / 2, theirs.pvalue))
    assert not ours.optimistic
    assert ((a - a).estimate().p, (a - a).estimate().sign) == (1, 0)


def test_the_variance_is_that_of_a_two_way_analysis_of_variance():
    random = np.random.default_rng(0)
    right = (
        random.random((3, 8, 40)) < random.uniform(0.3, 0.6, (8, 1)) + np.array([0, 0.1, 0.2])[:, None, None]
    )
    table = right.mean(axis=2)
    seeds, slides = 8 * table.mean(axis=1).var(ddof=1), 3 * table.mean(axis=0).var(ddof=1)
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    found = Effects.over_seeds("x", dict(enumerate(map(of_slides, right)))).estimate()
    assert found.std**2 == pytest.approx((seeds + slides - np.square(residuals).sum() / (2 * 7)) / 24)
    assert 2 < found.freedom < 9


@given(st.floats(-1, 1), st.lists(st.tuples(st.floats(0, 0.1), st.floats(1, 200)), max_size=4))
def test_interval_p_value_and_verdict_agree(gap, variances):
    found = Estimate.of(gap, map(Variance._make, variances), optimistic=False, seeded=True)
    low, high = found.bounds(-1)
    assert found.sign == (low > 0) - (high < 0)
    assert bool(found.sign) == (found.p < 0.05)


@pytest.mark.parametrize(
    "groups", [np.zeros(40, int), np.arange(40) % 2], ids=["one group", "one for each class"]
)
def test_without_a_class_in_two_groups_nothing_is_known(groups):
    a, b = (effects(made_up.predictions(np.arange(40) % 2, np.arange(40) < n, groups)) for n in (38, 4))
    gap = (a - b).estimate()
    assert (a.estimate().bounds(), gap.bounds(-1), gap.p, gap.sign) == ((0, 1), (-1, 1), 1, 0)


def test_two_small_slides_that_agree_by_chance_prove_nothing():
    a, b = (of_slides(np.tile(np.arange(12) < right, (2, 1))) for right in (10, 8))
    assert (a - b).estimate().sign == 0


def test_repeats_on_one_test_set_are_no_new_evidence():
    labels, right = np.arange(200) % 2, np.arange(200) < 150
    once, often = (effects(made_up.predictions(labels, [right] * n)).estimate() for n in (1, 10))
    assert often.margin == pytest.approx(once.margin)


def test_there_is_no_interval_without_every_prediction():
    said = made_up.scoring(0.7)
    said.predicted[0] = -1
    assert effects(said) is None
