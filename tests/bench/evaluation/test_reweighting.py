"""Where folds hold out hospitals, a tile's hospital must not tell its class."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk

import made_up
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from bench.evaluation.metrics import MAIN_METRICS, calibration_error, hospital_weights, recalls, score
from bench.evaluation.predictions import Predictions


def cohort(random, slides=(30, 20), mixes=((0.6, 0.3, 0.1), (0.1, 0.3, 0.6)), tiles=20):
    """Labels, hospitals and slides. Each hospital has its own mix of the classes."""
    groups = np.repeat(np.arange(sum(slides)), tiles)
    labels = [random.choice(3, count * tiles, p=mix) for count, mix in zip(slides, mixes, strict=True)]
    return np.concatenate(labels), np.repeat(np.arange(len(slides)), slides)[groups], groups


def effects(labels, hospitals, groups, probabilities, metric="balanced_accuracy"):
    said = made_up.predictions(labels, labels >= 0, groups)
    said = replace(
        said, predicted=probabilities.argmax(axis=1), probabilities=probabilities, hospital=hospitals
    )
    return jackknife(said, "", Grouping([("", said)]), metric)


def test_naming_each_hospital_s_commonest_class_scores_chance():
    labels, hospitals, _ = cohort(np.random.default_rng(0))
    guessed = np.eye(3)[2 * hospitals]
    assert score(labels, guessed)["balanced_accuracy"] > 0.5
    found = score(labels, guessed, hospital_weights(labels, hospitals))
    assert (found["balanced_accuracy"], found["auc"]) == pytest.approx((1 / 3, 0.5))


def test_the_score_is_the_mean_of_the_hospitals_own_by_their_size():
    labels, hospitals, _ = cohort(random := np.random.default_rng(0))
    said = random.dirichlet([1, 1, 1], len(labels)) + 0.5 * np.eye(3)[labels] * hospitals[:, None]
    own = [sk.balanced_accuracy_score(labels[hospitals == h], said[hospitals == h].argmax(1)) for h in (0, 1)]
    found = score(labels, said, hospital_weights(labels, hospitals))["balanced_accuracy"]
    assert found == pytest.approx(0.6 * own[0] + 0.4 * own[1])


def test_each_class_keeps_its_total_though_a_hospital_lacks_it():
    labels, hospitals = np.array([0, 0, 0, 1, 0, 1, 1, 2]), np.array([0, 0, 0, 0, 1, 1, 1, 1])
    assert hospital_weights(labels, hospitals) == pytest.approx([2 / 3] * 3 + [1.5, 2, 0.75, 0.75, 1])


def test_every_metric_is_scikit_learn_s_and_the_interval_is_about_it():
    labels, hospitals, groups = cohort(random := np.random.default_rng(0))
    said = random.multinomial(8, 0.2 + 0.4 * np.eye(3)[labels]) / 8  # with ties
    weights, predicted = hospital_weights(labels, hospitals), said.argmax(axis=1)
    weighted = {"sample_weight": weights}
    theirs = {
        "accuracy": sk.accuracy_score(labels, predicted, **weighted),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted, **weighted),
        "macro_f1": sk.f1_score(labels, predicted, average="macro", **weighted),
        "auc": sk.roc_auc_score(labels, said, multi_class="ovr", **weighted),
    }
    for metric in MAIN_METRICS:
        assert score(labels, said, weights)[metric] == pytest.approx(theirs[metric])
        assert effects(labels, hospitals, groups, said, metric).score == pytest.approx(theirs[metric])
    by_class = sk.recall_score(labels, predicted, average=None, **weighted)
    assert recalls(labels, predicted, 3, weights) == pytest.approx(by_class)
    twice = np.repeat(np.arange(len(labels)), 1 + hospitals)
    expected = calibration_error(labels[twice], said[twice])
    assert calibration_error(labels, said, 1.0 + hospitals) == pytest.approx(expected)


@pytest.mark.parametrize(("slides", "most"), [((30, 20), 0.985), ((30, 1), 1)])
def test_the_interval_covers_the_score_of_a_classifier_that_leans_to_each_hospital_s_class(slides, most):
    random, recall = np.random.default_rng(0), np.array([[0.85, 0.5, 0.15], [0.15, 0.5, 0.85]])
    covered = []
    for _ in range(400):
        labels, hospitals, groups = cohort(random, slides)
        luck = random.uniform(-0.15, 0.15, (sum(slides), 3))[groups, labels]
        wrong = random.random(len(labels)) > recall[hospitals, labels] + luck
        estimate = effects(labels, hospitals, groups, np.eye(3)[(labels + wrong) % 3]).estimate()
        covered.append(abs(estimate.score - 0.5) <= estimate.margin)
    assert 0.92 <= np.mean(covered) <= most


def test_the_gap_between_the_hospitals_is_no_luck_of_the_slides():
    """Any other slides would give the guess 50% too."""
    groups = np.arange(1000) // 20
    hospitals, labels = groups // 25, groups % 2
    estimate = effects(labels, hospitals, groups, np.eye(2)[hospitals]).estimate()
    assert estimate.score == pytest.approx(0.5)
    assert estimate.margin < 0.005


@pytest.mark.parametrize("rare", [2, 5, 10])
def test_the_interval_covers_the_luck_of_a_few_heavy_tiles(rare):
    random, groups = np.random.default_rng(0), np.arange(1000) // 20
    hospitals = groups // 25
    labels = hospitals * (np.arange(1000) % 2)
    labels[20 * np.arange(rare)] = 1
    covered = []
    for _ in range(200):
        predicted = np.where(random.random(1000) < 0.87, labels, 1 - labels)
        estimate = effects(labels, hospitals, groups, np.eye(2)[predicted]).estimate()
        covered.append(abs(estimate.score - 0.87) <= estimate.margin)
    assert np.mean(covered) >= 0.92


def test_the_hospitals_are_stored_and_a_damaged_column_is_refused():
    labels, hospitals, groups = cohort(np.random.default_rng(0))
    said, file = (
        replace(made_up.predictions(labels, labels > 0, groups), hospital=hospitals),
        Path("said.npz"),
    )
    said.save(file)
    assert Predictions.load(file).weights == pytest.approx(hospital_weights(labels, hospitals))
    replace(said, hospital=hospitals + 2**30).save(file)
    with pytest.raises(ValueError, match="hospital"):
        Predictions.load(file)
