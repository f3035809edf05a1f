import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from torch.utils._python_dispatch import TorchDispatchMode

from bench import FeatureTask
from bench.evaluation import knn
from bench.evaluation.recipes import KnnRecipe
from bench.tiles.splits import Split

INNER = Split(np.arange(300), np.arange(300, 450), np.arange(0))
SPLIT = Split(INNER.train, INNER.validation, np.arange(450, 600), inner=(INNER,))


def classify(features, labels, classes, split, recipe):
    return knn.NearestNeighbours(recipe).classify(FeatureTask(features, labels, classes, split, 0))


def problem():
    labels = np.arange(600) % 3
    return torch.randn(600, 3) + 1.5 * torch.eye(3)[labels] + 5, labels


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_agrees_with_scikit_learn_and_picks_k_on_validation(monkeypatch, device):
    monkeypatch.setattr(knn, "SIMILARITIES_AT_ONCE", 300 * 64)
    features, labels = problem()
    centred = (features - features[SPLIT.train].mean(dim=0)).double().numpy()
    theirs = {
        k: KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07))
        for k in (1, 7, 40)
    }
    for model in theirs.values():
        model.fit(centred[SPLIT.train], labels[SPLIT.train])
    scores = {
        k: balanced_accuracy_score(labels[SPLIT.validation], model.predict(centred[SPLIT.validation]))
        for k, model in theirs.items()
    }
    labels[SPLIT.test] = 99
    ours = classify(features.to(device), labels, 3, SPLIT, KnnRecipe(ks=(40, 1, 7)))
    assert (ours.chosen["k"], ours.validation) == pytest.approx(
        (max(scores, key=scores.get), max(scores.values()))
    )
    assert ours.chosen["k"] > 1
    centred -= centred[:450].mean(axis=0)
    refitted = theirs[ours.chosen["k"]].fit(centred[:450], labels[:450])
    np.testing.assert_allclose(ours.probabilities, refitted.predict_proba(centred[SPLIT.test]), atol=1e-4)


def test_it_works_with_fewer_tiles_than_neighbours_and_no_validation():
    features, labels = problem()
    found = classify(features, labels, 4, Split(np.arange(3), np.arange(0), np.arange(3)), KnnRecipe())
    assert (found.chosen["k"], found.probabilities.argmax(axis=1).tolist()) == (3, [0, 1, 2])


def test_no_tensor_has_a_value_for_each_neighbour_and_class():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    with Largest() as largest:
        classify(torch.randn(600, 3), np.arange(600) % 300, 300, SPLIT, KnnRecipe(ks=(5, 200)))
    assert largest.size <= 2 * len(SPLIT.test) * 300
