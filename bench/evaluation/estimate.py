"""A score or a paired difference with its one interval. docs/intervals.md gives the rule."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, sqrt
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import special

ALPHA = 0.05
ROUNDING = 1e-12
Vector = NDArray[np.float64]
K = TypeVar("K")


class Variance(NamedTuple):
    value: float
    freedom: float
    """Its degrees of freedom."""


@dataclass(frozen=True)
class Estimate:
    """The interval, the p-value and the verdict are one t-test, so they cannot disagree."""

    score: float
    std: float
    """The standard error. It is infinite if no class lies in two test groups."""
    freedom: float
    optimistic: bool
    """It takes tiles for groups, or a class lies in one group."""
    seeded: bool
    """It covers every seed that could change the score."""

    @classmethod
    def of(cls, score: float, variances: Iterable[Variance], *, optimistic: bool, seeded: bool) -> Self:
        """From independent variances, with Satterthwaite's degrees of freedom.

        The variance of three seeds is more often too low than too high, and his formula would then trust it
        most. So each variance enters the formula at the upper quartile of what its estimate allows.
        """
        parts = [part for part in variances if part.value > ROUNDING**2]
        total, freedom = sum(part.value for part in parts), 1.0
        if 0 < total < inf:
            values, degrees = np.array(parts).T
            upper = values * degrees / special.chdtri(degrees, 0.75)
            freedom = float(upper.sum() ** 2 / (upper**2 / degrees).sum())
        return cls(score, sqrt(total), freedom, optimistic, seeded)

    @property
    def margin(self) -> float:
        """Half the 95% interval."""
        return critical_t(self.freedom) * self.std

    def bounds(self, lowest: float = 0) -> tuple[float, float]:
        """The interval, cut to what is possible. The `lowest` of a difference is -1."""
        return max(lowest, self.score - self.margin), min(1, self.score + self.margin)

    @property
    def p(self) -> float:
        """Two-sided, of a true difference of zero."""
        if not self.std:
            return float(not self.score)
        return float(2 * special.stdtr(self.freedom, -abs(self.score) / self.std))

    @property
    def sign(self) -> int:
        """Of a difference: 0 if its interval holds zero."""
        return int(np.sign(self.score)) if abs(self.score) > self.margin else 0


def critical_t(freedom: float) -> float:
    return float(special.stdtrit(freedom, 1 - ALPHA / 2))


@dataclass(frozen=True, eq=False)
class Effects:
    """How far each test group and each seed moves a score. Their squares sum to its variance.

    Means and differences add the effects of one group, or of one seed, before anything is squared. That
    pairs two rows, and makes targets vary together where they share patients or a pretraining.
    """

    score: float
    groups: Mapping[str, Vector]
    """By cohort, which here is a set of targets that share groups."""
    weights: Mapping[str, Vector]
    """By cohort, how much each group counts in the score."""
    least: Mapping[str, Vector]
    """By cohort, about the worth of a tile. Few small groups can agree by chance, so no std is below it."""
    over_tiles: bool = False
    lone_class: bool = False
    """A class lies in one group, so nothing shows how it varies between groups."""
    bounded: bool = True
    """On each target, some class lies in two groups."""
    seeded: bool = True
    seeds: Mapping[tuple[Hashable, int], Vector] = field(default_factory=dict)
    """By pretraining and seed, one number."""
    interactions: Mapping[tuple[Hashable, int, str], Vector] = field(default_factory=dict)
    """By pretraining, seed and cohort: what a group does to this seed alone."""

    @classmethod
    def mean(cls, parts: Sequence[Self]) -> Self:
        return cls._combined([(1 / len(parts), part) for part in parts])

    def __sub__(self, other: Self) -> Self:
        return self._combined([(1, self), (-1, other)])

    @classmethod
    def over_seeds(cls, pretraining: Hashable, by_seed: Mapping[int, Self]) -> Self:
        """The mean of two or more seeds. Different pretrainings vary independently."""
        mean, scale = cls.mean(list(by_seed.values())), 1 / sqrt(len(by_seed) * (len(by_seed) - 1))
        seeds, interactions = {}, {}
        for seed, one in by_seed.items():
            seeds[pretraining, seed] = np.array([scale * (one.score - mean.score)])
            for cohort, effects in one.groups.items():
                interactions[pretraining, seed, cohort] = scale * (effects - mean.groups[cohort])
        return replace(mean, seeds=seeds, interactions=interactions)

    @classmethod
    def _combined(cls, terms: Sequence[tuple[float, Self]]) -> Self:
        score = sum(factor * part.score for factor, part in terms)
        return cls(
            score if abs(score) > ROUNDING else 0.0,
            _summed((factor, part.groups) for factor, part in terms),
            _summed((abs(factor), part.weights) for factor, part in terms),
            _summed((abs(factor), part.least) for factor, part in terms),
            over_tiles=any(part.over_tiles for _, part in terms),
            lone_class=any(part.lone_class for _, part in terms),
            bounded=all(part.bounded for _, part in terms),
            seeded=all(part.seeded for _, part in terms),
            seeds=_summed((factor, part.seeds) for factor, part in terms),
            interactions=_summed((factor, part.interactions) for factor, part in terms),
        )

    def estimate(self) -> Estimate:
        optimistic = self.over_tiles or self.lone_class
        return Estimate.of(self.score, self._variances(), optimistic=optimistic, seeded=self.seeded)

    def _variances(self) -> Iterator[Variance]:
        if not self.bounded:
            yield Variance(inf, 1)
            return
        for cohort, effects in self.groups.items():
            yield Variance(
                max(_squared(effects), _squared(self.least[cohort])), _freedom(self.weights[cohort])
            )
        squares = defaultdict(list)
        for (pretraining, _), effect in self.seeds.items():
            squares[pretraining].append(_squared(effect))
        for pretraining, of_seeds in squares.items():
            # The interaction is in the variance of the groups and in that of the seeds, and may count once.
            twice = sum(_squared(one) for key, one in self.interactions.items() if key[0] == pretraining)
            yield Variance(max(0, sum(of_seeds) - twice), len(of_seeds) - 1)


def _freedom(weights: Vector) -> float:
    """n - 1 for n groups that count alike, and less as the score rests on few of them."""
    fractions = weights[weights > 0] ** 2 / _squared(weights)
    effective = float(np.exp(special.entr(fractions).sum()))
    return max(1, effective * (len(fractions) - 1) / len(fractions))


def _squared(effects: Vector) -> float:
    return float(np.square(effects).sum())


def _summed(terms: Iterable[tuple[float, Mapping[K, Vector]]]) -> dict[K, Vector]:
    sums: dict[K, Vector] = {}
    for factor, vectors in terms:
        for key, vector in vectors.items():
            sums[key] = sums.get(key, 0) + factor * vector
    return sums
