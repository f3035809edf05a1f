from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bench
import toys
from bench import EncoderTask, Setup
from bench.evaluation import finetune
from bench.evaluation.classifier import StandardisedLinear
from bench.evaluation.finetune import FineTuning, classify, fine_tune
from bench.evaluation.logistic import Classifier
from bench.evaluation.recipes import FineTuneRecipe
from bench.tiles.splits import Split
from bench.tiles.store import TileStore
from bench.training import loop
from bench.training.hardware import Hardware

CPU = Hardware("cpu", "fp32")
SPLIT = Split(np.arange(32), np.arange(32, 48), np.arange(48, 64))


def store():
    return TileStore(toys.batch(64).tiles.numpy(), toys.manifest([0, 1] * 32), "")


def tuned(encoder, tiles=None, draw=SPLIT, hardware=CPU, **recipe):
    recipe = FineTuneRecipe(**{"epochs": 3, "least_steps": 1, "learning_rate": 0.05} | recipe)
    return fine_tune(
        EncoderTask("", encoder, tiles or store(), draw, 0, 16, hardware, Path("checkpoint.pt"), ""), recipe
    )


def tuning(classes=2, **recipe):
    setup = Setup(tile_size=32, classes=classes, batch_size=128)
    return FineTuning(FineTuneRecipe(**recipe), setup, toys.build("mae").encoder(), None)


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize(("smoothing", "loss"), [(0, 0.169846), (0.1, 0.336513)])
def test_oracle_12(smoothing, loss):
    method, batch = tuning(3, label_smoothing=smoothing), toys.batch(1)
    nn.init.zeros_(method.classifier.head.weight)
    method.classifier.head.bias.data = torch.tensor([2.0, 0, -1])
    assert method(batch)["labels"].item() == pytest.approx(loss, abs=1e-6)


def test_the_default_recipe_is_the_reference_s():
    method = tuning()
    assert max(group["lr"] for group in method.optimiser().param_groups) == 5e-4
    rates = [5e-4 * method.schedule(epoch / 50) for epoch in (0, 2.5, 5, 27.5, 50)]
    assert rates == pytest.approx([0, 2.5e-4, 5e-4, 2.505e-4, 1e-6])
    assert method.classifier.head.weight.std().item() == pytest.approx(2e-5, rel=0.4)


@pytest.mark.parametrize("name", ["gcmae-released", "moco-v2", "dino", "transpath", "cs-co"])
def test_every_weight_of_the_backbone_moves(name):
    encoder = toys.build(name).encoder()
    before = deepcopy(encoder)
    after = tuned(encoder, epochs=1).best.encoder
    for (place, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert not torch.equal(old, new) or "ta_layer" in place or place.endswith("key.bias"), place
    assert all(
        getattr(layer, "groups", 1) == 1 for layer in after.modules() if isinstance(layer, nn.BatchNorm2d)
    )


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp32"), *(pytest.param("cuda", p, marks=pytest.mark.cuda) for p in ("bf16", "fp16"))],
)
def test_it_learns(device, precision):
    """With a few dozen tiles, the score would turn on the draws, which differ between devices."""
    hardware, encoder = Hardware(device, precision), toys.build("resnet-supervised").encoder()
    tiles = TileStore(toys.batch(384).tiles.numpy(), toys.manifest([0, 1] * 192), "")
    split = Split(*np.split(np.arange(384), [192, 256]))
    best = tuned(encoder, tiles, split, hardware, epochs=8, magnitude=None).best
    assert (classify(best, tiles, split.test, hardware)[1].argmax(axis=1) == split.test % 2).mean() > 0.75


def test_the_epoch_is_chosen_on_validation_and_its_weights_are_kept(monkeypatch):
    scores, seen = iter([0.6, 0.9, 0.7]), []

    def noting(classifier, tiles, rows, hardware):
        seen.append((rows.tolist(), deepcopy(classifier)))
        return classify(classifier, tiles, rows, hardware)

    monkeypatch.setattr(finetune, "classify", noting)
    monkeypatch.setattr(finetune, "balanced_accuracy", lambda *_: next(scores))
    method = tuned(toys.build("simclr").encoder())
    assert [rows for rows, _ in seen] == [SPLIT.validation.tolist()] * 3
    assert (int(method.best_epoch), float(method.best_score)) == pytest.approx((2, 0.9))
    assert [same(method.best, classifier) for _, classifier in seen] == [False, True, False]


def test_test_tiles_shape_nothing_and_without_validation_the_last_epoch_counts():
    other = store()
    other.tiles[SPLIT.test], other.manifest.labels[SPLIT.test] = 0, 0
    assert same(*(tuned(toys.build("mae").encoder(), tiles) for tiles in (store(), other)))
    method = tuned(toys.build("mae").encoder(), draw=Split(SPLIT.train, np.arange(0), SPLIT.test))
    assert method.best_epoch == 3
    assert same(method.best, method.classifier)


def test_a_killed_run_resumes_with_its_best_epoch(monkeypatch):
    def judged(*scores):
        remaining = list(scores)
        monkeypatch.setattr(finetune, "balanced_accuracy", lambda *_: remaining.pop(0))
        return tuned(toys.build("simclr").encoder())

    whole = judged(0.9, 0.5, 0.6)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(IndexError):
        judged(0.9, 0.5)
    assert same(judged(0.6), whole)


def test_few_tiles_get_more_epochs():
    method = tuned(
        toys.build("mae").encoder(), draw=Split(np.arange(5), np.arange(0), SPLIT.test), least_steps=7
    )
    assert (method.setup.steps, method.best_epoch) == (7, 7)


def test_divergence_names_the_cure():
    with pytest.raises(loop.Diverged, match=r"Lower finetune\.learning_rate"):
        tuned(toys.build("mae").encoder(), learning_rate=1e30)


def test_the_probe_s_standardising_folds_into_the_head():
    features = torch.tensor([[-1.0], [7.0]])  # mean 3, std 4
    head = StandardisedLinear(Classifier(torch.tensor([[0.5]]).double(), torch.tensor([-0.5])), features)
    assert (head.weight.item(), head.bias.item()) == (2, 1)
    assert (head.folded().weight.item(), head.folded().bias.item()) == (0.5, -0.5)
    assert head(features).flatten().tolist() == [-1, 3]


def from_probe(target, method="resnet-random", **recipe):
    recipe = {"start": "probe", "drop_path": 0, "layer_decay": 1} | recipe
    settings = {f"finetune.{key}": value for key, value in recipe.items()} | {"repeats": 1, "folds": 2}
    return toys.run(method, target=target, evaluation="probe,finetune", settings=settings)


@pytest.mark.parametrize("groups", [8, 2])  # with two, a fold has no validation tiles and must train
def test_at_a_rate_of_zero_it_gives_the_probe_s_predictions(monkeypatch, groups):
    toys.keep_floors(monkeypatch)
    target = toys.dataset("lab", toys.samples(3, groups, each=24, tested=0))
    probe, tuned = from_probe(target, learning_rate=0)
    assert np.array_equal(probe.predictions.predicted, tuned.predictions.predicted)
    assert tuned.metrics["auc"].mean == pytest.approx(probe.metrics["auc"].mean)
    assert tuned.chosen["epoch"] == [0 if groups == 8 else 2]


def test_the_chosen_epochs_run_on_all_labels_with_fixed_statistics_and_are_exported(monkeypatch):
    toys.keep_floors(monkeypatch)
    scores, runs = iter([0.5, 0.4, 0.9, 0.6]), []  # of the probe, then of each epoch
    monkeypatch.setattr(finetune, "balanced_accuracy", lambda *_: next(scores))

    def noting(task, *arguments):
        runs.append((len(task.split.train), deepcopy(task.encoder), fine_tune(task, *arguments)))
        return runs[-1][-1]

    monkeypatch.setattr(finetune, "fine_tune", noting)
    settings = {"finetune.start": "probe", "finetune.epochs": 3, "finetune.layer_decay": 1}
    options = {"suite": toys.SUITE, "target": toys.TOY, "evaluation": "finetune", "settings": settings}
    model = bench.load_model(bench.export_model("resnet-random", out="model", precision="fp32", **options))
    assert [(tiles, tuning.config.epochs) for tiles, _, tuning in runs] == [(60, 3), (72, 2)]
    (_, untouched, _), (_, start, last) = runs
    assert same(untouched, start) and not same(start, last.best.encoder)
    assert all(map(torch.equal, start.buffers(), last.best.encoder.buffers()))
    tiles = toys.batch().tiles
    torch.testing.assert_close(model.head(model.encoder(tiles)), last.best.eval()(tiles), atol=1e-3, rtol=0)
