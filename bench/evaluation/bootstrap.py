"""How far a score would move on another test set, by the bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bench.cache import digest
from bench.errors import unknown
from bench.evaluation.metrics import FROM_LABELS
from bench.evaluation.predictions import Predictions

RESAMPLES = 2000
LEAST_GROUPS = 10
ALPHA = 0.05
WEIGHTS_AT_ONCE = 2**23


@dataclass(frozen=True, eq=False)
class Estimate:
    score: float
    errors: NDArray[np.float64]
    """Of each resample. Scores on one test set have the same resamples, so their errors are paired."""
    units: int
    """Groups or tiles. Of several test sets, those of the smallest."""
    by_group: bool
    lone_class: bool = False
    """A class lies in one group, so no resample shows how it varies between groups."""

    @property
    def optimistic(self) -> bool:
        return self.lone_class or not self.by_group

    @classmethod
    def mean(cls, parts: Sequence[Self]) -> Self:
        return cls(
            float(np.mean([part.score for part in parts])),
            np.mean([part.errors for part in parts], axis=0),
            min(part.units for part in parts),
            all(part.by_group for part in parts),
            any(part.lone_class for part in parts),
        )

    def __sub__(self, other: Self) -> Self:
        lone_class = self.lone_class or other.lone_class
        units, by_group = min(self.units, other.units), self.by_group and other.by_group
        return type(self)(self.score - other.score, self.errors - other.errors, units, by_group, lone_class)

    @property
    def std(self) -> float:
        return float(self.errors.std(ddof=1))

    @property
    def margin(self) -> float:
        """Half the 95% interval. Student's t, since percentiles of the resamples cover too little of few."""
        return critical_t(self.units - 1) * self.std

    @property
    def p(self) -> float:
        """Two-sided, of a true score of zero."""
        if self.std < 1e-12:
            return float(abs(self.score) < 1e-12)
        return float(2 * special.stdtr(self.units - 1, -abs(self.score) / self.std))


def critical_t(freedom: float) -> float:
    return float(special.stdtrit(freedom, 1 - ALPHA / 2))


def resample(
    predictions: Predictions, fingerprint: str, metric: str = "balanced_accuracy"
) -> Estimate | None:
    """The mean `metric` of the repeats. `None` with fewer than two tiles, or a prediction missing.

    Whole groups are drawn if there are ten, else tiles. A resample is the same in every repeat, so repeats
    that share tiles do not count as new evidence. The test set's `fingerprint` seeds the resamples.
    """
    if metric not in FROM_LABELS:
        raise unknown("main metric", metric, FROM_LABELS)
    by_group = len(np.unique(predictions.group)) >= LEAST_GROUPS
    units, unit = np.unique(predictions.group if by_group else predictions.tile, return_inverse=True)
    if len(units) < 2 or (predictions.predicted < 0).any():
        return None
    repeat, label = (np.unique(c, return_inverse=True)[1] for c in (predictions.repeat, predictions.label))
    if metric == "accuracy":  # the recall of all tiles as one class
        label = np.zeros_like(label)
    # For each class: its tiles, its hits, and the tiles that the hits are divided by.
    counts = np.zeros((len(units), 3, repeat.max() + 1, label.max() + 1), np.float32)
    np.add.at(counts[:, 0], (unit, repeat, label), 1)
    np.add.at(counts[:, 1], (unit, repeat, label), predictions.predicted == predictions.label)
    counts[:, 2] = counts[:, 0]
    if metric == "macro_f1":  # F1 divides by the mean of the true and the predicted tiles
        counts[:, 2] /= 2
        for number, name in enumerate(np.unique(predictions.label)):
            np.add.at(counts[:, 2, :, number], (unit, repeat), (predictions.predicted == name) / 2)

    # Sums of whole numbers and halves are exact in any order, so every machine gets the same numbers.
    size = max(1, WEIGHTS_AT_ONCE // len(units))
    totals = [
        np.tensordot(_weights(fingerprint, len(units), start, min(size, RESAMPLES - start)), counts, 1)
        for start in range(0, RESAMPLES, size)
    ]
    scores = _scores(np.concatenate(totals))
    # Resampling m units finds (m - 1) / m of their variance, and a class may lie in few.
    holders = (counts[:, 0] > 0).sum(axis=0)
    found = 1 - np.mean(1 / holders[holders > 1]) if holders.max() > 1 else 1
    errors = (scores - scores.mean()) / np.sqrt(found)
    lone_class = by_group and bool((counts[:, 0].any(axis=1).sum(axis=0) == 1).any())
    return Estimate(float(_scores(counts.sum(axis=0)[None])[0]), errors, len(units), by_group, lone_class)


def _scores(totals: NDArray[np.float32]) -> NDArray[np.float64]:
    """From (resamples, 3, repeats, classes). A class or a repeat without a tile is left out."""
    tiles, hits, divisors = totals.astype(np.float64).swapaxes(0, 1)
    classes = (tiles > 0).sum(axis=2)
    repeats = (hits / divisors.clip(0.5)).sum(axis=2) / classes.clip(1)
    scores: NDArray[np.float64] = repeats.sum(axis=1) / (classes > 0).sum(axis=1)
    return scores


@lru_cache(maxsize=4)
def _weights(fingerprint: str, units: int, start: int, count: int) -> NDArray[np.float32]:
    """How often each resample holds each unit. Unlike NumPy's newer generators, this one never changes."""
    random = np.random.RandomState(int(digest([fingerprint, start])[:8], 16))
    resamples = (random.randint(units, size=units, dtype=np.int64) for _ in range(count))
    return np.array([np.bincount(chosen, minlength=units) for chosen in resamples], np.float32)
