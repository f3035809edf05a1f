"""The places of a table's rows, and which can be told apart. docs/intervals.md gives the rule."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from bench.evaluation.estimate import ROUNDING, Effects, Estimate
from bench.grouping import grouped
from bench.results.boards import Board, sources
from bench.results.letters import letters
from bench.results.pooling import Pooled, pool_seeds, std_over_seeds
from bench.results.record import EVALUATIONS, strength_of_design


@dataclass(frozen=True, eq=False)
class RankedRow:
    """A row that is ranked by its mean over one cell or several."""

    results: tuple[Pooled, ...]

    @property
    def name(self) -> str:
        return self.results[0].name

    @property
    def is_floor(self) -> bool:
        return self.results[0].first.floor

    @property
    def is_outside(self) -> bool:
        """Its weights came from elsewhere, so it is ranked apart."""
        return bool(self.results[0].first.outside_data)

    @cached_property
    def score(self) -> float | None:
        scores = [result.score for result in self.results if result.score is not None]
        return fmean(scores) if len(scores) == len(self.results) else None

    @property
    def by_seed(self) -> dict[int, float]:
        """The score that each seed would give alone, of the seeds that every cell has."""
        cells = [result.by_seed for result in self.results]
        shared = (seed for seed in cells[0] if all(seed in cell for cell in cells))
        return {seed: fmean(cell[seed] for cell in cells) for seed in shared}

    @property
    def seed_std(self) -> float | None:
        return std_over_seeds(self.by_seed)

    @cached_property
    def effects(self) -> Effects | None:
        """`None` without the predictions."""
        parts = [result.effects for result in self.results if result.effects]
        if len(parts) < len(self.results):
            return None
        return Effects.mean(parts) if len(parts) > 1 else parts[0]

    @cached_property
    def estimate(self) -> Estimate | None:
        if len(self.results) == 1:
            return self.results[0].estimate
        return self.effects.estimate() if self.effects else None


def difference(a: RankedRow, b: RankedRow) -> Estimate | None:
    """A less B, paired. Every verdict is its sign, whichever other rows the table has."""
    return (a.effects - b.effects).estimate() if a.effects and b.effects else None


class Ranking:
    def __init__(self, rows: Iterable[RankedRow]) -> None:
        self.rows = sorted(rows, key=lambda r: (r.is_outside, r.score is None, -(r.score or 0), r.name))
        self.floor = next((row for row in self.rows if row.is_floor and row.score is not None), None)
        """The one with the highest score."""

    @property
    def results(self) -> list[Pooled]:
        return [result for row in self.rows for result in row.results]

    @cached_property
    def ranks(self) -> dict[RankedRow, int]:
        """Places by score, of the rows that have predictions. Those with outside weights have their own."""
        scores = {row: row.effects.score for row in self.rows if row.effects}
        return {
            row: 1 + sum(scores[r] > score + ROUNDING for r in scores if r.is_outside == row.is_outside)
            for row, score in scores.items()
        }

    @cached_property
    def letters(self) -> dict[RankedRow, str]:
        """Two rows share one exactly if the interval of their difference holds zero."""

        def tie(a: RankedRow, b: RankedRow) -> bool:
            return (gap := difference(a, b)) is None or not gap.sign

        rows = list(self.ranks)
        return dict(zip(rows, letters(rows, tie), strict=True))

    def floor_of(self, row: RankedRow) -> RankedRow | None:
        """The best floor or, for a continued pretraining, the encoder that it started from."""
        if (init := row.results[0].first.init) is None:
            return self.floor
        return next((other for other in self.rows if any(map(init.is_of, other.results[0].records))), None)

    @cached_property
    def over_floor(self) -> dict[RankedRow, Estimate]:
        """The difference of each other row from its floor."""
        floors = {row: self.floor_of(row) for row in self.rows}
        gaps = {row: difference(row, floor) for row, floor in floors.items() if floor and row is not floor}
        return {row: gap for row, gap in gaps.items() if gap}

    def beats_floor(self, row: RankedRow) -> bool | None:
        """`None` for a floor, in a table without one, and for a higher score that cannot be tested."""
        if (floor := self.floor_of(row)) is None or row.is_floor:
            return None
        if gap := self.over_floor.get(row):
            return gap.sign > 0
        return None if (row.score or 0) > (floor.score or 0) else False


class Cell(NamedTuple):
    setting: str
    source: str | None
    """`None` only where no row was pretrained by the suite."""
    target: str
    design: str | None

    @property
    def route(self) -> str:
        return f"{self.source} → {self.target}" if self.source else self.target


@dataclass(frozen=True)
class Overall:
    """The transfer matrix of one setting."""

    setting: str
    cells: Sequence[Cell]
    counted: Sequence[Cell]
    """Those that more than half of the pretrained rows have, with one design for a source and a target."""
    rows: Mapping[str, Mapping[Cell, Pooled]]
    ranking: Ranking
    """Of the rows that have every counted cell."""
    source: str | None
    """Of one that is ranked on its own, since too few rows have it for the board's mean."""

    def titled(self, subject: str) -> str:
        return f"{subject} from {self.source}" if self.source else subject


class Rankings:
    """A board has one for each cell, and one over the cells of each setting."""

    def __init__(self, board: Board) -> None:
        results = sorted(pool_seeds(board), key=_order)
        by_test = grouped(results, lambda one: (one.setting, one.first.target, one.first.design))
        self.cells: dict[Cell, Ranking] = {}
        """A row without a source stands in the cell of every source that has its design."""
        for (setting, target, design), found in by_test.items():
            for source in sources(result.first for result in found):
                rows = (RankedRow((result,)) for result in found if result.first.source in (source, None))
                self.cells[Cell(setting, source, target, design)] = Ranking(rows)

    @cached_property
    def overall(self) -> list[Overall]:
        """Of each setting that has several cells: the board's, and then those of the sources outside it."""
        by_setting = grouped(self.cells, lambda cell: cell.setting)
        return [one for cells in by_setting.values() if len(cells) > 1 for one in self._overalls(cells)]

    @property
    def overall_ending_on_own(self) -> list[Overall]:
        """For a terminal, where the last stays on the screen."""
        return sorted(self.overall, key=lambda overall: overall.source is None)

    def _overalls(self, cells: Sequence[Cell]) -> Iterator[Overall]:
        in_the_mean = {None, *(cell.source for cell in self._counted(cells, self._rows(cells)))}
        others = grouped((cell for cell in cells if cell.source not in in_the_mean), lambda cell: cell.source)
        apart = {source: own for source, own in others.items() if len(own) > 1}
        yield self._overall([cell for cell in cells if cell.source not in apart])
        for source in sorted(apart, key=str):
            yield self._overall(apart[source], source)

    def _overall(self, cells: Sequence[Cell], source: str | None = None) -> Overall:
        cells = sorted(cells, key=lambda cell: (cell.source is None, cell.source or "", cell.target))
        rows = self._rows(cells)
        counted = self._counted(cells, rows)
        whole = (
            RankedRow(tuple(row[c] for c in counted)) for row in rows.values() if row.keys() >= {*counted}
        )
        return Overall(cells[0].setting, cells, counted, rows, Ranking(whole), source)

    def _rows(self, cells: Sequence[Cell]) -> dict[str, dict[Cell, Pooled]]:
        rows: dict[str, dict[Cell, Pooled]] = defaultdict(dict)
        for cell in cells:
            for ranked in self.cells[cell].rows:
                [rows[ranked.name][cell]] = ranked.results
        return dict(rows)

    def _counted(self, cells: Sequence[Cell], by_name: Mapping[str, Mapping[Cell, Pooled]]) -> list[Cell]:
        rows = list(by_name.values())
        voters = [row for row in rows if any(result.first.source for result in row.values())] or rows
        votes = {cell: sum(cell in row for row in voters) for cell in cells}
        common = [cell for cell in cells if 2 * votes[cell] > len(voters)]

        def evidence(cell: Cell) -> tuple[bool, int, int]:
            is_reweighted, groups = max(strength_of_design(one.first) for one in self.cells[cell].results)
            return is_reweighted, votes[cell], groups

        by_route = grouped(common or [cell for cell in cells if votes[cell]], lambda cell: cell.route)
        return [max(designs, key=evidence) for designs in by_route.values()]


def _order(result: Pooled) -> tuple[int, str, str, str]:
    first, evaluation = result.first, result.first.setting.get("evaluation")
    place = EVALUATIONS.index(evaluation) if evaluation in EVALUATIONS else len(EVALUATIONS)
    setting = re.sub(r"\d+", lambda number: number[0].zfill(9), result.setting)  # 4 shots before 16
    return place, setting, first.target, first.design or ""
