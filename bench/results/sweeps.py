"""The records of a sweep as curves, and as tables with a column for each value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from bench.interfaces.protocol import Sweep, Value
from bench.results.boards import Board, assignments
from bench.results.cells import RANKED_BY, ROW_HEADER, Table, marks, origin, percent, points, rank, row_name
from bench.results.record import Record


@dataclass(frozen=True)
class Panel:
    """The records that differ only in their row and in what is swept."""

    sweep: Sweep
    setting: str
    rows: Sequence[Sequence[Record]]

    @property
    def records(self) -> list[Record]:
        return [record for row in self.rows for record in row]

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

    def cell(self, row: Sequence[Record], kind: Value, value: Value) -> Record | None:
        def fits(record: Record) -> bool:
            own_kind, own_value = (
                record.setting.get(self.sweep.within or ""),
                record.setting[self.sweep.across],
            )
            return own_kind in (kind, None) and own_value in (value, None)

        return next(filter(fits, row), None)

    def change(
        self, row: Sequence[Record], kinds: Sequence[Value], values: Sequence[Value]
    ) -> tuple[float | None, float | None]:
        """The mean score of these cells, and its gap to the baseline. None if a cell is missing."""
        cells = [self.cell(row, kind, value) for kind in kinds for value in values]
        scores = [rank(cell) if cell else -1 for cell in cells]
        if min(scores, default=-1) < 0:
            return None, None
        baseline = self.cell(row, None, self.sweep.baseline)
        return fmean(scores), fmean(scores) - rank(baseline) if baseline and rank(baseline) >= 0 else None


def panels(board: Board, sweep: Sweep) -> list[Panel]:
    found: dict[tuple[str, str], dict[object, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in board:
        rest = {
            key: value for key, value in record.setting.items() if key not in (sweep.across, sweep.within)
        }
        row = record.source is None, record.source, record.floor, row_name(record, seeds=True)
        found[record.target, assignments(rest)][row].append(record)
    return [
        Panel(sweep, setting, [rows[row] for row in sorted(rows)])  # type: ignore[type-var]
        for (_, setting), rows in sorted(found.items())
    ]


def sweep_tables(panel: Panel, title: str, seeds: bool) -> Iterator[Table]:
    sweep, floors = panel.sweep, [row for row in panel.rows if row[0].floor]

    compared = [] if sweep.baseline is None else [value for value in panel.values if value != sweep.baseline]

    def text(row: Sequence[Record], kind: Value, value: Value) -> str:
        if (cell := panel.cell(row, kind, value)) is None:
            return "-"
        beside = filter(None, (panel.cell(floor, kind, value) for floor in floors))
        return percent(cell.metrics.get(RANKED_BY)) + marks(cell, beside)

    def drop(row: Sequence[Record], kinds: Sequence[Value]) -> str:
        change = panel.change(row, kinds, compared)[1]
        return points(None if change is None else -change, sign="")

    def line(row: Sequence[Record], kind: Value) -> list[str]:
        fixed = " (not swept)" * (row[0].setting[sweep.across] is None and not row[0].floor)
        cells = [
            row_name(row[0], seeds) + fixed,
            origin(row[0]),
            *(text(row, kind, value) for value in panel.values),
        ]
        if sweep.within:
            return [str(kind), *cells, drop(row, [kind])]
        return cells + [points(panel.change(row, [kind], [value])[1]) for value in compared]

    captions, by = list(map(panel.caption, panel.values)), f"{title}, by {sweep.across}"
    if not sweep.within:
        sections = defaultdict(list)
        for row in panel.rows:
            sections[row[0].source].append(line(row, None))
        header = [*ROW_HEADER, *captions, *(f"Change with {panel.caption(value)}" for value in compared)]
        yield Table(by, header, list(sections.values()))
        return
    kinds = panel.kinds
    summary = [
        [
            row_name(row[0], seeds),
            origin(row[0]),
            text(row, None, sweep.baseline),
            *(points(panel.change(row, [kind], compared)[0], sign="") for kind in kinds),
            drop(row, kinds),
        ]
        for row in panel.rows
    ]
    yield Table(
        f"{title}, mean over {sweep.across}", [*ROW_HEADER, "Clean", *map(str, kinds), "Mean drop"], [summary]
    )
    detail = [[line(row, kind) for row in panel.rows] for kind in kinds]
    yield Table(by, [sweep.within.capitalize(), *ROW_HEADER, *captions, "Mean drop"], detail, text_columns=3)
