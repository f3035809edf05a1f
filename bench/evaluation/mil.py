"""Multiple-instance learning: a slide's class from the features of its tiles, learnt from slide labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from math import ceil, inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.evaluation.classifier import head_of
from bench.evaluation.linear import Probe
from bench.evaluation.logistic import Classifier, class_weights
from bench.evaluation.metrics import balanced_accuracy
from bench.evaluation.pooling import AttentionPooling, MeanPooling, SlideClassifier, slide_classifier
from bench.evaluation.recipes import MilRecipe, ProbeRecipe
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import BagTask, Classified, Evaluator, FeatureTask, Variant
from bench.registry import register

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows


@register("mil")
class MultipleInstance(Evaluator):
    """Classifies slides from slide labels alone, by mean pooling and by gated attention."""

    Config = MilRecipe  # type: ignore[assignment]
    config: MilRecipe
    needs, main_metric = "bags", "auc"

    def variants(self) -> Iterator[Variant]:
        for pooling in dict.fromkeys(self.config.poolings):
            yield {"pooling": pooling}, self.config.model_copy(update={"poolings": (pooling,)})

    def classify(self, task: BagTask) -> Classified:
        [pooling] = self.config.poolings
        return by_mean(task, self.config) if pooling == "mean" else by_attention(task, self.config)

    def restore(self, encoder: Encoder, weights: Mapping[str, Tensor]) -> tuple[Encoder, nn.Module]:
        return encoder, slide_classifier(weights)


def by_mean(task: BagTask, recipe: MilRecipe) -> Classified:
    """The probe, on each slide's mean feature."""
    means = torch.stack([bag.mean(dim=0) for bag in task.bags])
    probe = Probe(ProbeRecipe(cs=recipe.cs))
    found = probe.classify(FeatureTask(means, task.labels, task.classes, task.split, task.seed))
    return replace(found, weights=MeanPooling(head_of(Classifier(**found.weights))).state_dict())


def by_attention(task: BagTask, recipe: MilRecipe) -> Classified:
    """It keeps the epoch with the least loss on the validation slides or, without any, the last."""
    bags, split, labels = task.bags, task.split, torch.from_numpy(task.labels)
    network = AttentionPooling(*_standardising(bags, split.train), task.classes)
    optimiser = torch.optim.AdamW(network.parameters(), recipe.learning_rate, fused=True)
    importance = class_weights(labels[split.train], task.classes).float()
    epochs = max(recipe.epochs, ceil(recipe.least_steps / ceil(len(split.train) / recipe.batch_size)))
    best, least, chosen, validation = network, inf, epochs, None
    for epoch in range(1, epochs + 1):
        for rows in torch.from_numpy(split.train)[torch.randperm(len(split.train))].split(recipe.batch_size):
            logits, _ = network(*_padded([_drawn(bags[row], recipe.tiles) for row in rows.tolist()]))
            loss = F.cross_entropy(logits, labels[rows], importance, reduction="sum") / len(rows)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if len(split.validation):
            said, known = _probabilities(network, bags, split.validation), labels[split.validation]
            held_out = F.nll_loss(said.log(), known, class_weights(known, task.classes)).item()
            if held_out < least:
                best, least, chosen = deepcopy(network), held_out, epoch
                validation = balanced_accuracy(known.numpy(), said.argmax(dim=1).numpy())
    return Classified(
        _probabilities(best, bags, split.test), {"epoch": chosen}, validation, best.state_dict()
    )


def _standardising(bags: Sequence[Tensor], rows: Rows) -> tuple[Tensor, Tensor]:
    """The mean and the inverse std of the tiles' features, with every slide counting alike."""
    mean = square = torch.zeros((), dtype=torch.float64)
    for row in rows.tolist():
        bag = bags[row].double()
        mean, square = mean + bag.mean(dim=0) / len(rows), square + bag.square().mean(dim=0) / len(rows)
    std = (square - mean.square()).clamp(min=0).sqrt()
    return mean.float(), torch.where(std > 1e-6 * mean.abs(), 1 / std, 0).float()


def _drawn(bag: Tensor, most: int) -> Tensor:
    return bag[torch.randperm(len(bag))[:most]] if len(bag) > most else bag


def _padded(bags: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded, sizes = nn.utils.rnn.pad_sequence(bags, batch_first=True), torch.tensor(list(map(len, bags)))
    return padded, torch.arange(padded.shape[1]) < sizes[:, None]


def _probabilities(network: SlideClassifier, bags: Sequence[Tensor], rows: Rows) -> Tensor:
    return torch.stack([network.verdict(bags[row])[0] for row in rows.tolist()])
