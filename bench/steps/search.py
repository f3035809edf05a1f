"""The learning-rate search: the same short trials for every method, judged without any test tile."""

from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from bench.engine.step import Context, Node
from bench.errors import Diverged
from bench.progress import note
from bench.results.record import RateSearch
from bench.steps.evaluate import Evaluate
from bench.steps.splits import Splits, Splitting
from bench.tiles.manifest import Subset
from bench.tiles.splits import validation_splits
from bench.training.spread import COLLAPSED_BELOW


@dataclass(frozen=True)
class LrChoice:
    lr: float
    search: RateSearch | None = None


@dataclass(frozen=True)
class ValidationSplits(Splitting):
    """Within the training tiles, and without a test part. Empty if the labels allow none."""

    tiles: Node[Subset]
    repeats: int
    seed: int
    first_only: bool
    """For a supervised trial, which must not learn the labels that judge it."""

    def compute(self, context: Context) -> Splits:
        tiles = context.get(self.tiles)
        repeats = validation_splits(tiles.manifest, tiles.rows, self.repeats, self.seed)
        return Splits(tiles.manifest, repeats[:1] if self.first_only else repeats)


@dataclass(frozen=True)
class TrainingPart(Node[Subset]):
    """Of the first repeat."""

    splits: Node[Splits]

    def compute(self, context: Context) -> Subset:
        splits = context.get(self.splits)
        return Subset(splits.manifest, splits.repeats[0].train)

    def content(self, context: Context) -> object:
        return context.get(self).fingerprint


@dataclass(frozen=True)
class LrSearch(Node[LrChoice]):
    lr: float
    """The recipe's."""
    factors: tuple[float, ...]
    probes: tuple[Evaluate, ...]
    """Of the trial at each factor."""
    method: str = field(compare=False)
    """Whose trials they are."""

    def compute(self, context: Context) -> LrChoice:
        scores = tuple(_score(probe, context) for probe in self.probes)
        factor = self.factors[int(np.argmax([-1 if score is None else score for score in scores]))]
        search = RateSearch(method=self.method, factors=self.factors, scores=scores, chosen=factor)
        return LrChoice(self.lr * factor, search)

    def content(self, context: Context) -> object:
        return context.get(self).lr


def _score(probe: Evaluate, context: Context) -> float | None:
    try:
        outputs = context.get(probe)
    except Diverged:
        note(f"Pretraining {probe.features.model}: diverged")
        return None
    if outputs.feature_spread < COLLAPSED_BELOW:
        return None
    return fmean(repeat.validation or 0 for repeat in outputs.repeats)
