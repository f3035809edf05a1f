import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import bench
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from bench.evaluation.mil import by_attention, by_mean
from bench.evaluation.pooling import AttentionPooling, GatedAttention, slide_classifier
from bench.evaluation.predictions import Predictions
from bench.evaluation.recipes import MilRecipe
from bench.tiles.bags import matched_sizes
from bench.tiles.splits import Split


def test_the_specification_s_example():
    attention, h = GatedAttention(1, 1), torch.tensor([[[0.0], [1], [2]]])
    for name, parameter in attention.named_parameters():
        parameter.data.fill_("weight" in name)
    pooled, weights = attention(h, torch.ones(1, 3, dtype=torch.bool))
    assert weights[0].tolist() == pytest.approx([0.1967, 0.3433, 0.4599], abs=1e-4)
    assert pooled.item() == pytest.approx(1.2632, abs=1e-4)
    attention.w.weight.data.zero_()
    assert attention(h, torch.ones(1, 3, dtype=torch.bool))[0].item() == pytest.approx(1)


def test_reordering_or_padding_a_bag_changes_nothing():
    network, bag = AttentionPooling(torch.zeros(4), torch.ones(4), 3), torch.randn(5, 4)
    padded = torch.cat([bag.flip(0), 9 * torch.ones(2, 4)])
    logits, _ = network(padded[None], torch.arange(7)[None] < 5)
    torch.testing.assert_close(logits[0].double().softmax(dim=0), network.verdict(bag)[0])


def test_attention_finds_a_few_telling_tiles_and_beats_the_mean():
    labels, rows = np.arange(200) % 2, np.arange(200)
    bags = torch.randn(200, 60, 8)
    bags[1::2, :2, 0] += 5  # two tiles of sixty
    split = Split(rows[:80], rows[80:100], rows[100:])
    task = bench.BagTask(list(bags), np.where(rows < 100, labels, -1), 2, split, 0)
    mean, attention = by_mean(task, MilRecipe()), by_attention(task, MilRecipe())
    of_mean, of_attention = (
        roc_auc_score(labels[100:], one.probabilities[:, 1]) for one in (mean, attention)
    )
    assert 0.6 < of_mean < 0.9 < 0.97 < of_attention
    network = slide_classifier(attention.weights)
    assert np.mean([network.verdict(bag)[1].argmax() < 2 for bag in bags[101::2]]) > 0.9
    for found in (mean, attention):
        torch.testing.assert_close(
            slide_classifier(found.weights).verdict(bags[100])[0].float(), found.probabilities[0].float()
        )


def test_a_bag_s_size_no_longer_tells_its_class_and_one_tiny_slide_costs_little():
    random, labels = np.random.default_rng(0), (np.arange(150) < 40).astype(int)
    sizes = random.integers(200, 1000, 150) * (1 + 2 * labels)
    sizes[-1] = 2
    matched = matched_sizes(sizes, labels)
    assert roc_auc_score(labels, sizes) > 0.85
    assert roc_auc_score(labels, matched) == pytest.approx(0.5, abs=0.02)
    assert (matched <= sizes).all()
    assert matched.mean() > 500


def area(labels, scores, groups):
    rows, probabilities = np.arange(len(labels)), np.column_stack([1 - scores, scores])
    said = Predictions(0 * rows, rows, groups, labels, probabilities.argmax(axis=1), {}, probabilities)
    return jackknife(said, "", Grouping([("", said)]), "auc").estimate()


def test_the_area_is_scikit_learn_s_and_its_error_delong_s():
    labels = np.arange(80) % 4 // 3
    scores = (np.random.default_rng(0).random(80) * 0.7 + 0.2 * labels).round(1)  # with ties
    wins = (np.sign(scores[labels == 1, None] - scores[labels == 0]) + 1) / 2
    found = area(labels, scores, np.arange(80))
    assert found.score == pytest.approx(roc_auc_score(labels, scores))
    assert found.std**2 == pytest.approx(
        wins.mean(axis=1).var(ddof=1) / 20 + wins.mean(axis=0).var(ddof=1) / 60
    )


def test_the_area_s_interval_covers_it_where_a_patient_s_slides_are_alike():
    random, patients, covered = np.random.default_rng(0), np.arange(120) // 3, 0
    for _ in range(300):
        logits = random.normal(size=40)[patients] * 0.8 + random.normal(size=120) * 0.6 + patients % 2
        low, high = area(patients % 2, 1 / (1 + np.exp(-logits)), patients).bounds()
        covered += low <= 0.7602 <= high  # Φ(1/√2)
    assert 0.9 < covered / 300 < 0.98
