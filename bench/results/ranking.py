"""Which rows of a table can be told apart. docs/leaderboard.md gives the rule."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import sqrt
from statistics import fmean, variance

import numpy as np

from bench.evaluation.bootstrap import ALPHA, Estimate, critical_t
from bench.results.entries import Entry
from bench.results.record import RANKED_BY


@dataclass(frozen=True, eq=False)
class Runs:
    """A row's pretrainings on one source. They are independent of those on another."""

    row: str
    source: str | None
    targets: frozenset[str]
    setting: str
    scores: tuple[float, ...]
    """Of each seed, as the mean over the targets."""
    weight: float
    """Their share in the row's score."""
    fixed: bool
    """Weights from elsewhere, which no seed changes."""


@dataclass(frozen=True, eq=False)
class Contender:
    """A row that is ranked by its mean over one cell or several."""

    entries: tuple[Entry, ...]

    @property
    def name(self) -> str:
        return self.entries[0].name

    @cached_property
    def score(self) -> float | None:
        scores = [entry.score for entry in self.entries if entry.score is not None]
        return fmean(scores) if len(scores) == len(self.entries) else None

    @cached_property
    def estimate(self) -> Estimate | None:
        parts = [entry.estimate for entry in self.entries if entry.estimate]
        return Estimate.mean(parts) if len(parts) == len(self.entries) else None

    @property
    def margin(self) -> float | None:
        if len(self.entries) == 1:
            return self.entries[0].margin
        return self.estimate.margin if self.estimate else None

    @cached_property
    def by_repeat(self) -> dict[int, float]:
        """Each repeat's mean over the cells and seeds."""
        cells = zip(*(entry.metric(RANKED_BY).values for entry in self.entries), strict=False)
        return {repeat: fmean(scores) for repeat, scores in enumerate(cells) if None not in scores}

    @cached_property
    def runs(self) -> list[Runs]:
        by_source = defaultdict(list)
        for entry in self.entries:
            by_source[entry.first.source].append(entry)
        found = []
        for source, own in by_source.items():
            seeds = sorted(set.intersection(*(set(entry.by_seed) for entry in own)))
            scores = tuple(fmean(entry.by_seed[seed] for entry in own) for seed in seeds)
            targets = frozenset(entry.first.target for entry in own)
            weight, fixed = len(own) / len(self.entries), bool(own[0].first.outside_data and not source)
            found.append(Runs(self.name, source, targets, own[0].setting, scores, weight, fixed))
        return found


@dataclass(frozen=True)
class Difference:
    gap: float
    margin: float
    """Half the gap's 95% interval over test sets, for these pretrainings."""
    p: float
    """Of the paired test, after Holm's correction for all pairs of the table."""
    by_seeds: float
    """The largest gap that other seeds, of the pretraining and of the splits, could explain."""

    @property
    def is_real(self) -> bool:
        return self.p < ALPHA and abs(self.gap) > self.by_seeds


class Ranking:
    def __init__(self, contenders: Iterable[Contender], board: Iterable[Entry]) -> None:
        """The other entries of the `board` lend their spread if no contender has several seeds."""
        self.contenders = sorted(contenders, key=lambda row: (row.score is None, -(row.score or 0), row.name))
        self._near = [runs for runs in _with_seeds(self.contenders) if runs.source]
        self._far = _with_seeds(Contender((entry,)) for entry in board if entry.first.source)

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.contenders for entry in row.entries]

    @property
    def is_seeded(self) -> bool:
        """Some pretrained row of the board has several seeds, so their spread is known."""
        return bool(self._far)

    @cached_property
    def differences(self) -> dict[tuple[Contender, Contender], Difference]:
        """Of each pair that has predictions, in both orders."""
        estimates = [(row, row.estimate) for row in self.contenders if row.estimate]
        gaps = {(a, b): ours - theirs for (a, ours), (b, theirs) in combinations(estimates, 2)}
        found = {}
        for ((a, b), gap), p in zip(gaps.items(), holm([gap.p for gap in gaps.values()]), strict=True):
            rest = gap.margin, p, self._by_seeds(a, b, gap)
            found[a, b], found[b, a] = Difference(gap.score, *rest), Difference(-gap.score, *rest)
        return found

    @cached_property
    def ranks(self) -> dict[Contender, int]:
        """One more than the number of rows that are measurably better."""
        ranks = {row: 1 for row in self.contenders if row.estimate}
        for (row, _), difference in self.differences.items():
            ranks[row] += difference.is_real and difference.gap < 0
        return ranks

    def _by_seeds(self, a: Contender, b: Contender, gap: Estimate) -> float:
        """The larger of the rows' spreads, or Welch's 95% bound on test sets, repeats and seeds together."""
        spreads, shares = [], defaultdict[tuple[Runs, ...], float](float)
        for row in (a, b) if self.is_seeded else ():
            pools = {runs: self._pool(runs) for runs in row.runs}
            variances = {runs: runs.weight**2 * _pooled_variance(pool) for runs, pool in pools.items()}
            spreads.append(sqrt(sum(variances.values())))
            for runs, pool in pools.items():  # what is estimated from the same seeds counts as one term
                if not runs.fixed or runs in pool:
                    shares[pool] += variances[runs] / max(1, len(runs.scores))
        terms = [
            (gap.deviation**2, gap.units - 1),
            *((share, _freedom(pool)) for pool, share in shares.items()),
        ]
        gaps = [score - b.by_repeat[repeat] for repeat, score in a.by_repeat.items() if repeat in b.by_repeat]
        if len(gaps) > 1:
            terms.append((variance(gaps) / len(gaps), len(gaps) - 1))
        if (total := sum(share for share, _ in terms)) < 1e-24:
            return max(spreads, default=0.0)
        freedom = total**2 / sum(share**2 / own for share, own in terms)
        return max([*spreads, critical_t(freedom) * sqrt(total)])

    def _pool(self, runs: Runs) -> tuple[Runs, ...]:
        """Whose seeds tell its spread: its own, else those of the nearest trained rows that have several."""

        def candidates() -> Iterator[Sequence[Runs]]:
            yield [runs] if len(runs.scores) > 1 else []
            near, far = self._near, self._far
            yield [other for other in near if other.source == runs.source]
            yield near
            yield [other for other in far if (other.targets, other.setting) == (runs.targets, runs.setting)]
            yield [other for other in far if other.targets == runs.targets]
            yield far

        return tuple(next(filter(None, candidates())))


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    stepped = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(1.0, float(p)) for p in stepped[np.argsort(order)]]


def _with_seeds(rows: Iterable[Contender]) -> list[Runs]:
    return [runs for row in rows for runs in row.runs if len(runs.scores) > 1]


def _freedom(pool: Sequence[Runs]) -> int:
    """A pretraining counts once, in however many cells it was scored."""
    seeds: dict[tuple[str, str | None], int] = defaultdict(int)
    for runs in pool:
        seeds[runs.row, runs.source] = max(seeds[runs.row, runs.source], len(runs.scores))
    return sum(count - 1 for count in seeds.values())


def _pooled_variance(pool: Sequence[Runs]) -> float:
    return fmean([variance(runs.scores) for runs in pool], [len(runs.scores) - 1 for runs in pool])
