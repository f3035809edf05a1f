"""Which rows of a table can be told apart. docs/leaderboard.md gives the rule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import sqrt
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

from bench.evaluation.bootstrap import ALPHA, Estimate, critical_t
from bench.results.boards import Board, sources
from bench.results.pooling import Pooled, pool_seeds
from bench.results.record import EVALUATIONS
from bench.results.versions import grouped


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
    """Their fraction of the row's score."""
    fixed: bool
    """Weights from elsewhere, which no seed changes."""


@dataclass(frozen=True, eq=False)
class RankedRow:
    """A row that is ranked by its mean over one cell or several."""

    results: tuple[Pooled, ...]

    @property
    def name(self) -> str:
        return self.results[0].name

    @cached_property
    def score(self) -> float | None:
        scores = [result.score for result in self.results if result.score is not None]
        return fmean(scores) if len(scores) == len(self.results) else None

    @cached_property
    def estimate(self) -> Estimate | None:
        parts = [result.estimate for result in self.results if result.estimate]
        return Estimate.mean(parts) if len(parts) == len(self.results) else None

    @property
    def margin(self) -> float | None:
        if len(self.results) == 1:
            return self.results[0].margin
        return self.estimate.margin if self.estimate else None

    @cached_property
    def by_repeat(self) -> dict[int, float]:
        """Each repeat's mean over the cells and seeds."""
        cells = zip(*(result.main.values for result in self.results), strict=False)
        return {repeat: fmean(scores) for repeat, scores in enumerate(cells) if None not in scores}

    @cached_property
    def runs(self) -> list[Runs]:
        found = []
        for source, cells in grouped(self.results, lambda result: result.first.source).items():
            seeds = sorted(set.intersection(*(set(result.by_seed) for result in cells)))
            scores = tuple(fmean(result.by_seed[seed] for result in cells) for seed in seeds)
            targets = frozenset(result.first.target for result in cells)
            weight, fixed = len(cells) / len(self.results), bool(cells[0].first.outside_data and not source)
            found.append(Runs(self.name, source, targets, cells[0].setting, scores, weight, fixed))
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
    def __init__(self, rows: Iterable[RankedRow], board: Iterable[Pooled]) -> None:
        """The other results of the `board` lend their std if no row has several seeds."""
        self.rows = sorted(rows, key=lambda row: (row.score is None, -(row.score or 0), row.name))
        self._near = [runs for runs in _with_seeds(self.rows) if runs.source]
        self._far = _with_seeds(RankedRow((result,)) for result in board if result.first.source)

    @property
    def results(self) -> list[Pooled]:
        return [result for row in self.rows for result in row.results]

    @property
    def is_seeded(self) -> bool:
        """Some pretrained row of the board has several seeds, so their std is known."""
        return bool(self._far)

    @cached_property
    def differences(self) -> dict[tuple[RankedRow, RankedRow], Difference]:
        """Of each pair that has predictions, in both orders."""
        estimates = [(row, row.estimate) for row in self.rows if row.estimate]
        gaps = {(a, b): ours - theirs for (a, ours), (b, theirs) in combinations(estimates, 2)}
        found = {}
        for ((a, b), gap), p in zip(gaps.items(), holm([gap.p for gap in gaps.values()]), strict=True):
            found[a, b] = Difference(gap.score, gap.margin, p, by_seeds=self._by_seeds(a, b, gap))
            found[b, a] = replace(found[a, b], gap=-gap.score)
        return found

    @cached_property
    def ranks(self) -> dict[RankedRow, int]:
        """One more than the number of rows that are measurably better."""
        ranks = {row: 1 for row in self.rows if row.estimate}
        for (row, _), difference in self.differences.items():
            ranks[row] += difference.is_real and difference.gap < 0
        return ranks

    def _by_seeds(self, a: RankedRow, b: RankedRow, gap: Estimate) -> float:
        """The larger of the rows' stds, or Welch's 95% bound on test sets, repeats and seeds together."""
        stds, by_pool = [], defaultdict[tuple[Runs, ...], float](float)
        for row in (a, b) if self.is_seeded else ():
            pools = {runs: self._pool(runs) for runs in row.runs}
            variances = {runs: runs.weight**2 * _pooled_variance(pool) for runs, pool in pools.items()}
            stds.append(sqrt(sum(variances.values())))
            for runs, pool in pools.items():  # what is estimated from the same seeds counts as one term
                if not runs.fixed or runs in pool:
                    by_pool[pool] += variances[runs] / max(1, len(runs.scores))
        terms = [(gap.std**2, gap.units - 1), *((part, _freedom(pool)) for pool, part in by_pool.items())]
        gaps = [score - b.by_repeat[repeat] for repeat, score in a.by_repeat.items() if repeat in b.by_repeat]
        if len(gaps) > 1:
            terms.append((variance(gaps) / len(gaps), len(gaps) - 1))
        if (total := sum(part for part, _ in terms)) < 1e-24:
            return max(stds, default=0.0)
        freedom = total**2 / sum(part**2 / degrees for part, degrees in terms)
        return max([*stds, critical_t(freedom) * sqrt(total)])

    def _pool(self, runs: Runs) -> tuple[Runs, ...]:
        """Whose seeds tell its std: its own, else those of the nearest trained rows that have several."""
        if len(runs.scores) > 1:
            return (runs,)
        same_source = [other for other in self._near if other.source == runs.source]
        same_targets = [other for other in self._far if other.targets == runs.targets]
        same_cells = [other for other in same_targets if other.setting == runs.setting]
        return tuple(same_source or self._near or same_cells or same_targets or self._far)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    stepped = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(1.0, float(p)) for p in stepped[np.argsort(order)]]


def _with_seeds(rows: Iterable[RankedRow]) -> list[Runs]:
    return [runs for row in rows for runs in row.runs if len(runs.scores) > 1]


def _freedom(pool: Sequence[Runs]) -> int:
    """A pretraining counts once, in however many cells it was scored."""
    seeds: dict[tuple[str, str | None], int] = defaultdict(int)
    for runs in pool:
        seeds[runs.row, runs.source] = max(seeds[runs.row, runs.source], len(runs.scores))
    return sum(count - 1 for count in seeds.values())


def _pooled_variance(pool: Sequence[Runs]) -> float:
    return fmean([variance(runs.scores) for runs in pool], [len(runs.scores) - 1 for runs in pool])


class Cell(NamedTuple):
    setting: str
    source: str | None
    """`None` only where no row was pretrained by the suite."""
    target: str

    @property
    def route(self) -> str:
        return f"{self.source} → {self.target}" if self.source else self.target


@dataclass(frozen=True)
class Overall:
    """The transfer matrix of one setting."""

    setting: str
    cells: Sequence[Cell]
    counted: Sequence[Cell]
    """Those that more than half of the pretrained rows have."""
    rows: Mapping[str, Mapping[Cell, Pooled]]
    ranking: Ranking
    """Of the rows that have every counted cell."""


class Rankings:
    """A board has one for each cell, and one over the cells of each setting."""

    def __init__(self, board: Board) -> None:
        self.results = pool_seeds(board)
        by_setting = grouped(sorted(self.results, key=_order), lambda one: (one.setting, one.first.target))
        self.cells: dict[Cell, Ranking] = {}
        """A row without a source stands in the cell of every source."""
        for (setting, target), found in by_setting.items():
            for source in sources(result.first for result in found):
                rows = (RankedRow((result,)) for result in found if result.first.source in (source, None))
                self.cells[Cell(setting, source, target)] = Ranking(rows, self.results)

    @property
    def overall(self) -> list[Overall]:
        """Of the settings that have several cells."""
        by_setting = grouped(self.cells, lambda cell: cell.setting)
        return [self._overall(cells) for cells in by_setting.values() if len(cells) > 1]

    def _overall(self, cells: Sequence[Cell]) -> Overall:
        cells = sorted(cells, key=lambda cell: (cell.source or "", cell.target))
        rows: dict[str, dict[Cell, Pooled]] = defaultdict(dict)
        for cell in cells:
            for ranked in self.cells[cell].rows:
                [rows[ranked.name][cell]] = ranked.results
        voters = [row for row in rows.values() if any(result.first.source for result in row.values())]
        voters = voters or list(rows.values())
        counted = [cell for cell in cells if 2 * sum(cell in row for row in voters) > len(voters)] or cells
        whole = (
            RankedRow(tuple(row[c] for c in counted)) for row in rows.values() if row.keys() >= {*counted}
        )
        return Overall(cells[0].setting, cells, counted, dict(rows), Ranking(whole, self.results))


def _order(result: Pooled) -> tuple[int, str, str]:
    known, evaluation = EVALUATIONS, result.first.setting.get("evaluation")
    return known.index(evaluation) if evaluation in known else len(known), result.setting, result.first.target
