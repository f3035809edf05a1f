from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench import FeatureTask
from bench.evaluation.linear import Probe
from bench.evaluation.logistic import fit_path
from bench.evaluation.metrics import calibration_error, recalls, score
from bench.evaluation.recipes import ProbeRecipe
from bench.tiles.splits import Split

regression = partial(LogisticRegression, class_weight="balanced")
CS = ProbeRecipe().cs
INNER = list(KFold(3).split(np.arange(600)))
SPLIT = Split(
    np.arange(400),
    np.arange(400, 600),
    np.arange(600, 3000),
    inner=tuple(Split(train, validation, train[:0]) for train, validation in INNER),
)


def problem(classes):
    options = {
        "weights": [0.5 / classes] * (classes - 1),
        "n_informative": 10,
        "n_redundant": 10,
        "scale": None,
        "shift": None,
        "random_state": 0,
    }
    features, labels = make_classification(3000, 30, n_classes=classes, **options)
    return torch.from_numpy(features).float(), labels


def reference(features, labels, c):
    model = regression(C=c, tol=1e-10, max_iter=10_000)
    return make_pipeline(StandardScaler(), model).fit(features[SPLIT.train].double(), labels[SPLIT.train])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("classes", [2, 5])
def test_probabilities_agree_with_scikit_learn(classes, device):
    features, labels = problem(classes)
    path = fit_path(
        features[SPLIT.train].to(device), torch.from_numpy(labels[SPLIT.train]).to(device), classes, CS
    )
    for c, ours in zip(CS, path, strict=True):
        theirs = reference(features, labels, c).predict_proba(features[SPLIT.test].double())
        assert np.abs(ours.probabilities(features[SPLIT.test].to(device)).cpu().numpy() - theirs).max() < 1e-3


@pytest.mark.parametrize("classes", [2, 5])
def test_they_also_agree_with_fewer_tiles_than_features(classes):
    features, labels = problem(classes)
    [ours] = fit_path(features[:20], torch.from_numpy(labels[:20]), classes, [1.0])
    theirs = make_pipeline(StandardScaler(), regression(tol=1e-10)).fit(features[:20].double(), labels[:20])
    assert np.abs(ours.probabilities(features).numpy() - theirs.predict_proba(features.double())).max() < 1e-3


def test_it_converges_under_a_weak_penalty_on_features_that_are_nearly_dependent():
    """As a small encoder's are. A first-order solver is far from the optimum after a thousand steps."""
    labels = torch.randint(6, (1200,))
    factors = (torch.randn(6, 60)[labels] / 2 + torch.randn(1200, 60)) * torch.logspace(0, -3, 60)
    features = (factors @ torch.randn(60, 60)).double()
    *_, ours = fit_path(features, labels, 6, CS)
    model = regression(C=CS[-1], solver="newton-cholesky", tol=1e-12)
    theirs = make_pipeline(StandardScaler(), model).fit(features, labels).predict_proba(features)
    assert np.abs(ours.probabilities(features).numpy() - theirs).max() < 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_it_converges_despite_far_outliers(seed):
    """The gradient of the objective vanishes."""
    torch.manual_seed(seed)
    labels = torch.arange(1500) % 4
    features = (torch.randn(1500, 32) / torch.randn(1500, 1).square() + labels[:, None]).double()
    deviation, mean = torch.std_mean(features, dim=0, correction=0)
    for c, found in zip(CS, fit_path(features, labels, 4, CS), strict=True):
        errors = found.probabilities(features) - torch.eye(4)[labels]
        penalty = found.weight * deviation[:, None] / c
        assert (((features - mean) / deviation).T @ errors + penalty).norm() < 0.02 * penalty.norm()


def probed(features, labels, classes):
    return Probe(ProbeRecipe(cs=CS)).classify(FeatureTask(features, labels, classes, SPLIT, 0))


def test_c_is_chosen_by_inner_folds_and_refitted_without_a_look_at_test_labels():
    features, labels = problem(5)
    known = features[:600].double().numpy(), labels[:600]
    models = [make_pipeline(StandardScaler(), regression(C=c, tol=1e-10, max_iter=10_000)) for c in CS]
    scores = [
        metrics.balanced_accuracy_score(known[1], cross_val_predict(m, *known, cv=INNER)) for m in models
    ]
    labels[SPLIT.test] = 99
    probe = probed(features, labels, 5)
    assert (probe.chosen["c"], probe.validation) == pytest.approx((CS[np.argmax(scores)], max(scores)))
    theirs = models[np.argmax(scores)].fit(*known).predict_proba(features[SPLIT.test].double())
    assert np.abs(probe.probabilities.numpy() - theirs).max() < 1e-3


def test_shuffled_labels_fall_to_chance():
    features, labels = problem(4)
    scores = []
    for given in (labels, np.random.default_rng(0).permutation(labels)):
        probabilities = probed(features, given, 4).probabilities
        scores.append(score(given[SPLIT.test], probabilities.numpy()))
    assert scores[0]["accuracy"] > 0.45
    assert list(scores[1].values())[1:3] == pytest.approx([0.25, 0.5], abs=0.03)


def test_a_class_absent_from_fit_keeps_its_column_and_constant_features_do_no_harm():
    labels = torch.tensor([0, 2] * 10)
    features = torch.stack([labels.float(), torch.ones(20), torch.zeros(20)], dim=1)
    probabilities = next(fit_path(features, labels, 3, [1.0])).probabilities(features)
    assert torch.equal(probabilities.argmax(dim=1), labels)
    assert not probabilities[:, 1].any()


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics_agree_with_scikit_learn(classes):
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.arange(1, classes + 1), 500)
    labels = np.array([random.choice(classes, p=row) for row in probabilities])
    predicted, scores = probabilities.argmax(axis=1), probabilities[:, 1] if classes == 2 else probabilities
    right, confident = calibration_curve(predicted == labels, probabilities.max(axis=1), n_bins=15)
    counts = np.histogram(probabilities.max(axis=1), 15, (0, 1))[0]
    assert score(labels, probabilities) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "auc": metrics.roc_auc_score(labels, scores, multi_class="ovr"),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
            "calibration_error": np.abs(right - confident) @ counts[counts > 0] / 500,
        }
    )
    assert recalls(labels, predicted, classes) == pytest.approx(
        metrics.recall_score(labels, predicted, average=None)
    )


def test_calibration_errors_in_different_ranges_do_not_cancel():
    probabilities = np.array([[0.9, 0.1]] * 2 + [[0.6, 0.4]] * 2)
    assert calibration_error(np.array([0, 1, 0, 0]), probabilities) == pytest.approx(0.4)


def test_classes_absent_from_test():
    assert list(score(np.array([0, 2]), np.eye(3)[[0, 2]]).values()) == [1, 1, 1, 1, 0]
    assert recalls(np.array([2, 2]), np.array([0, 2]), 3) == [None, None, 0.5]
    assert score(np.array([2, 2]), np.eye(3)[[0, 2]]) == {
        "accuracy": 0.5,
        "balanced_accuracy": 0.5,
        "auc": None,
        "macro_f1": 2 / 3,
        "calibration_error": 0.5,
    }
