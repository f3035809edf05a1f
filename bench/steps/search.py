"""The learning-rate search: the same short trials for every method, judged without any test tile."""

from dataclasses import dataclass, field
from statistics import fmean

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
    factor: float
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
        folds = validation_splits(tiles.manifest, tiles.rows, self.repeats, self.seed)
        return Splits(tiles.manifest, folds[:1] if self.first_only else folds)


@dataclass(frozen=True)
class TrainingPart(Node[Subset]):
    """Of the first repeat."""

    splits: Node[Splits]

    def compute(self, context: Context) -> Subset:
        splits = context.get(self.splits)
        return Subset(splits.manifest, splits.folds[0].train)

    def content(self, context: Context) -> object:
        return context.get(self).fingerprint


@dataclass(frozen=True)
class LrSearch(Node[LrChoice]):
    lr: float
    """The recipe's."""
    factors: tuple["float | NextFactor", ...]
    probes: tuple[Evaluate, ...]
    """Of the trial at each factor."""
    method: str = field(compare=False)
    """Whose trials they are."""

    def compute(self, context: Context) -> LrChoice:
        tried = (one if isinstance(one, float) else context.get(one).factor for one in self.factors)
        found = dict(zip(tried, (_score(probe, context) for probe in self.probes), strict=True))
        factors = tuple(sorted(found))
        scores = tuple(found[factor] for factor in factors)
        best = max(found, key=lambda factor: found[factor] or -1)  # of equals, the first that was tried
        search = RateSearch(method=self.method, factors=factors, scores=scores, chosen=best)
        return LrChoice(self.lr * best, best, search)

    def content(self, context: Context) -> object:
        return context.get(self).lr


@dataclass(frozen=True)
class NextFactor(Node[LrChoice]):
    """One step past the edge on which a search has ended.

    If it has ended inside, this is its choice again, whose trial is then found in the cache.
    """

    so_far: LrSearch

    def compute(self, context: Context) -> LrChoice:
        choice = context.get(self.so_far)
        assert choice.search
        factors, factor = choice.search.factors, choice.factor
        if factor == factors[0]:
            factor *= factors[0] / factors[1]
        elif factor == factors[-1]:
            factor *= factors[-1] / factors[-2]
        return LrChoice(self.so_far.lr * factor, factor)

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
