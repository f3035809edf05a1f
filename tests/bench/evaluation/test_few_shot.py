import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import bench
import toys
from bench.evaluation.few_shot import FewShot, centre_distances
from bench.results.boards import boards
from bench.tiles.splits import Split

LABELS, ROWS = np.arange(3300) % 3, np.arange(3300)
SPLIT = Split(ROWS[:200], ROWS[200:300], ROWS[300:])


def classify(features, shots):
    task = bench.FeatureTask(features, np.where(ROWS < 300, LABELS, -1), 3, SPLIT, 0)
    return FewShot(FewShot.Config(shots=(shots,))).classify(task).probabilities


def test_the_specification_s_example():
    support = torch.tensor([[[4.0, 1], [2, 3]], [[0, 1], [-2, -1]]])
    assert centre_distances(support, torch.tensor([[2.0, -2]]))[0].tolist() == pytest.approx(
        [1.4541, 1.4033], abs=1e-4
    )


def test_the_score_is_the_mean_of_episodes_that_each_classify_all_test_tiles():
    features, random, scores = torch.randn(3300, 6) + 1.5 * torch.eye(6)[LABELS], np.random.default_rng(1), []
    for _ in range(100):
        support = np.concatenate([random.choice(ROWS[label:300:3], 2, replace=False) for label in range(3)])
        unit = normalize(features - features[support].mean(dim=0))
        said = NearestCentroid().fit(unit[support], LABELS[support]).predict(unit[300:])
        scores.append((said == LABELS[300:]).mean())
    ours = balanced_accuracy_score(LABELS[300:], classify(features, 2).argmax(dim=1))
    assert ours == pytest.approx(np.mean(scores), abs=0.025)
    assert ours < 0.65  # a vote of the episodes would get 0.75


def test_every_method_gets_the_same_episodes():
    features = torch.randn(3300, 6)
    turned = features.flip(1) * 3 + 1
    torch.testing.assert_close(classify(features, 1), classify(turned, 1), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("one_floor")
def test_each_number_of_shots_that_can_be_filled_gets_a_record_beside_the_probe_s():
    results = toys.run("colour-histogram", evaluation="probe,few-shot", settings={"few-shot.shots": "2,4,99"})
    assert [record.setting.get("shots") for record in results] == [None, 2, 4]
    assert "99 shots" in str(results.skipped)
    assert "few_shot.shots=2,4,99" in results[1].provenance.command
    assert len(boards([results[0], *toys.run("colour-histogram", evaluation="probe,few-shot")])) == 1


@pytest.mark.usefixtures("one_floor")
def test_no_encoder_or_search_has_seen_the_other_labels():
    planned = toys.graph(
        ["resnet-supervised", toys.Linear], evaluation="probe,few-shot", settings={"search.factors": [1]}
    )
    supervised, searched = (one.cells for one in planned.experiments[:2])
    assert [cell.setting["evaluation"] for cell in supervised] == ["probe"]
    assert [bool(cell.evaluation.models[0].search) for cell in searched] == [True, False, False, False]
