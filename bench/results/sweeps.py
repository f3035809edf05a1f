"""The records of a sweep as curves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

from bench.evaluation.estimate import Effects, Estimate
from bench.interfaces.protocol import Sweep, Value
from bench.results.boards import Board, assignments
from bench.results.pooling import Pooled, on_shared_seeds, pool_seeds, records_of
from bench.results.record import Record

Curve = Sequence[Pooled]


class Change(NamedTuple):
    score: float
    estimate: Estimate | None
    """`None` without the predictions."""
    shared_seeds: int | None = None
    """How many it rests on, if some of its cells have more."""

    def __neg__(self) -> "Change":
        estimate = self.estimate and replace(self.estimate, score=-self.estimate.score)
        return Change(-self.score, estimate, self.shared_seeds)


@dataclass(frozen=True)
class Panel:
    """The records that differ only in their row, their seed and in what is swept."""

    sweep: Sweep
    target: str
    design: str | None
    setting: str
    rows: Sequence[Curve]

    @property
    def records(self) -> list[Record]:
        return records_of(result for row in self.rows for result in row)

    @property
    def values(self) -> list[Value]:
        """The baseline comes first."""
        found = {record.setting[self.sweep.across] for record in self.records} - {None}
        return sorted(found, key=lambda value: (value != self.sweep.baseline, isinstance(value, str), value))

    @property
    def kinds(self) -> list[Value]:
        found = {record.setting.get(self.sweep.within or "") for record in self.records} - {None}
        return sorted(found, key=str) or [None]

    def caption(self, value: Value) -> str:
        return f"{100 * value:g}%" if self.sweep.shares and isinstance(value, int | float) else str(value)

    def is_reference(self, row: Curve) -> bool:
        return row[0].first.setting[self.sweep.across] is None

    def name(self, row: Curve) -> str:
        if self.is_reference(row) and not row[0].first.floor:
            return f"{row[0].name} (not swept)"
        return row[0].name

    def cell(self, row: Curve, kind: Value, value: Value) -> Pooled | None:
        def fits(result: Pooled) -> bool:
            setting, sweep = result.first.setting, self.sweep
            return setting.get(sweep.within or "") in (kind, None) and setting[sweep.across] in (value, None)

        return next(filter(fits, row), None)

    def mean(self, row: Curve, kinds: Sequence[Value], values: Sequence[Value]) -> float | None:
        """`None` if a cell is missing."""
        cells = [self.cell(row, kind, value) for kind in kinds for value in values]
        scores = [cell.score for cell in cells if cell and cell.score is not None]
        return fmean(scores) if scores and len(scores) == len(cells) else None

    def change(self, row: Curve, kinds: Sequence[Value], values: Sequence[Value]) -> Change | None:
        """From the baseline, paired by test group and by seed. `None` if a cell is missing."""
        places = [(None, self.sweep.baseline), *product(kinds, values)]
        found = [cell for place in places if (cell := self.cell(row, *place))]
        cells = on_shared_seeds(found)
        scores = [cell.score for cell in cells if cell.score is not None]
        if self.is_reference(row) or not values or len(scores) < len(places):
            return None
        estimate, effects = None, [cell.effects for cell in cells if cell.effects]
        if len(effects) == len(places):
            estimate = (Effects.mean(effects[1:]) - effects[0]).estimate()
        is_cut = len(records_of(cells)) < len(records_of(found))
        return Change(fmean(scores[1:]) - scores[0], estimate, len(cells[0].records) if is_cut else None)


def panels(board: Board, sweep: Sweep) -> list[Panel]:
    found: dict[tuple[str, str, str], dict[object, list[Pooled]]] = defaultdict(lambda: defaultdict(list))
    for result in pool_seeds(board):
        first = result.first
        rest = {k: v for k, v in first.setting.items() if k not in (sweep.across, sweep.within)}
        found[first.target, first.design or "", assignments(rest)][first.source, result.name].append(result)
    return [
        Panel(sweep, target, design or None, setting, list(rows.values()))
        for (target, design, setting), rows in sorted(found.items())
    ]
