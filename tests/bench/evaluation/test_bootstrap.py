from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score

import made_up
from bench.evaluation import bootstrap
from bench.evaluation.bootstrap import resample
from bench.evaluation.predictions import COLUMNS, Predictions

RECALLS = np.array([0.85, 0.6, 0.75])
TRIALS = 1000
DESIGNS = {  # groups, the tiles of each, whether a group has one label, and whether repeats redraw the test
    "tiles": (0, 300, False, False),
    "ten slides": (10, 40, False, False),
    "thirty slides": (30, 20, False, False),
    "twelve patients with one label each": (12, 30, True, False),
    "forty patients, a third in each repeat": (40, 20, True, True),
}


def trial(random, groups, each, one_label, redrawn, methods=1):
    """Methods whose true recalls are `RECALLS`. Slides differ, and in part alike for all methods."""
    count = max(groups, 1)
    group = np.repeat(np.arange(count), random.integers(each // 2, 3 * each // 2, count) if groups else each)
    labels = group % 3 if one_label else random.choice(3, len(group), p=[0.5, 0.3, 0.2])
    ease, luck = random.uniform(-0.1, 0.1, count), random.random(len(group))
    tested = [random.permutation(count)[: count // 3] for _ in range(3)]
    for _ in range(methods):
        chance = RECALLS[labels] + bool(groups) * (ease + random.uniform(-0.05, 0.05, count))[group]
        own = np.where(random.random(len(group)) < 0.5, luck, random.random(len(group)))
        right = [np.where(random.random(len(group)) < 0.9, own, luck) < chance for _ in range(3)]
        said = made_up.predictions(labels, right, group if groups else None)
        if redrawn:
            kept = np.concatenate([np.isin(group, chosen) for chosen in tested])
            said = Predictions(*(getattr(said, column)[kept] for column in COLUMNS))
        yield resample(said, "test")


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_intervals_cover_the_true_score_and_equal_methods_tie(design, monkeypatch):
    monkeypatch.setattr(bootstrap, "_weights", cache(bootstrap._weights))
    random = np.random.default_rng(0)
    pairs = [list(trial(random, *DESIGNS[design], methods=2)) for _ in range(TRIALS)]
    covered = np.mean([abs(one.score - RECALLS.mean()) <= one.margin for pair in pairs for one in pair])
    different = np.mean([(a - b).p < 0.05 for a, b in pairs])
    print(f"{design}: {covered:.1%} covered, {different:.1%} called different")
    assert 0.93 <= covered <= (0.99 if "patients" in design else 0.97)
    assert 0.005 < different <= 0.065


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize(
    ("metric", "oracle"),
    [
        ("balanced_accuracy", balanced_accuracy_score),
        ("accuracy", accuracy_score),
        ("macro_f1", partial(f1_score, labels=[0, 2, 3], average="macro")),
    ],
)
def test_score_and_std_are_those_of_scikit_learn_and_scipy(metric, oracle):
    random = np.random.default_rng(0)
    labels = random.choice([0, 2, 3], 400, p=[0.7, 0.2, 0.1])
    predicted = np.where(
        random.random(400) < 0.6, labels, random.choice([0, 2, 3, 1], 400, p=[0.3, 0.3, 0.3, 0.1])
    )
    ours = resample(replace(made_up.predictions(labels, labels >= 0), predicted=predicted), "test", metric)
    assert ours.score == pytest.approx(oracle(labels, predicted))
    options = {"paired": True, "n_resamples": 1000, "method": "percentile", "random_state": 0}
    theirs = stats.bootstrap((labels, predicted), oracle, vectorized=False, **options)
    assert ours.std == pytest.approx(theirs.standard_error, rel=0.07)
    assert 2 * ours.margin == pytest.approx(np.ptp(theirs.confidence_interval), rel=0.1)


def test_the_paired_test_is_the_t_test_of_the_slides_scores():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(12), 50)
    right = random.random((2, 600)) < random.uniform(0.3, 0.9, 12)[groups] + [[0], [0.05]]
    a, b = (resample(made_up.predictions(np.zeros(600, int), own, groups), "test") for own in right)
    theirs = stats.ttest_rel(*right.reshape(2, 12, 50).mean(axis=2))
    assert (a - b).margin == pytest.approx(np.ptp(theirs.confidence_interval()) / 2, rel=0.05)
    assert (a - b).p == pytest.approx(theirs.pvalue, rel=0.25)
    assert (a - a).p == 1


@pytest.mark.parametrize(("groups", "units"), [(9, 90), (10, 10)])
def test_fewer_than_ten_groups_give_way_to_tiles(groups, units):
    found = resample(
        made_up.predictions(np.arange(90) % 2, np.arange(90) < 60, np.arange(90) % groups), "test"
    )
    assert (found.units, found.by_group) == (units, groups == 10)


def test_repeats_on_one_test_set_are_no_new_evidence():
    labels, right = np.arange(200) % 2, np.arange(200) < 150
    once, often = (resample(made_up.predictions(labels, [right] * n), "test") for n in (1, 10))
    assert often.margin == pytest.approx(once.margin)


def test_a_large_test_set_is_resampled_in_blocks(monkeypatch):
    whole = resample(made_up.scoring(0.7), "test")
    monkeypatch.setattr(bootstrap, "WEIGHTS_AT_ONCE", 300 * made_up.TILES)
    blocks = resample(made_up.scoring(0.7), "test")
    assert len(blocks.errors) == 2000
    assert not np.allclose(blocks.errors[:300], blocks.errors[300:600])
    assert blocks.margin == pytest.approx(whole.margin, rel=0.06)


def test_there_is_no_interval_without_every_prediction():
    said = made_up.scoring(0.7)
    said.predicted[0] = -1
    assert resample(said, "test") is None
