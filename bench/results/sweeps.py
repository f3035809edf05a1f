"""The records of a sweep as curves, and as tables with a column for each value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from bench.interfaces.protocol import Sweep, Value
from bench.results.boards import Board, assignments
from bench.results.cells import (
    ROW_HEADER,
    Row,
    Table,
    interval_header,
    marks,
    origin,
    percent,
    points,
    records_of,
    seeds,
    table_title,
)
from bench.results.pooling import Pooled, pool_seeds, several_seeds
from bench.results.record import Record

Curve = Sequence[Pooled]


@dataclass(frozen=True)
class Panel:
    """The records that differ only in their row, their seed and in what is swept."""

    sweep: Sweep
    target: str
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

    def cell(self, row: Curve, kind: Value, value: Value) -> Pooled | None:
        def fits(result: Pooled) -> bool:
            setting = result.first.setting
            own_kind, own_value = setting.get(self.sweep.within or ""), setting[self.sweep.across]
            return own_kind in (kind, None) and own_value in (value, None)

        return next(filter(fits, row), None)

    def mean(self, row: Curve, kinds: Sequence[Value], values: Sequence[Value]) -> float | None:
        """`None` if a cell is missing."""
        cells = [self.cell(row, kind, value) for kind in kinds for value in values]
        scores = [cell.score for cell in cells if cell and cell.score is not None]
        return fmean(scores) if scores and len(scores) == len(cells) else None

    def change(self, row: Curve, kinds: Sequence[Value], values: Sequence[Value]) -> float | None:
        """From the baseline."""
        mean, baseline = self.mean(row, kinds, values), self.mean(row, [None], [self.sweep.baseline])
        return None if mean is None or baseline is None else mean - baseline


def panels(board: Board, sweep: Sweep) -> list[Panel]:
    found: dict[tuple[str, str], dict[object, list[Pooled]]] = defaultdict(lambda: defaultdict(list))
    for result in pool_seeds(board):
        rest = {k: v for k, v in result.first.setting.items() if k not in (sweep.across, sweep.within)}
        found[result.first.target, assignments(rest)][result.first.source, result.name].append(result)
    return [Panel(sweep, *key, list(rows.values())) for key, rows in sorted(found.items())]


def sweep_tables(panel: Panel) -> Iterator[Table]:
    sweep, values, kinds = panel.sweep, panel.values, panel.kinds
    floors = [row for row in panel.rows if row[0].first.floor]
    compared = [] if sweep.baseline is None else [value for value in values if value != sweep.baseline]
    seeded = any(map(several_seeds, panel.rows))
    ending = [interval_header(panel.records, "Margin")]
    if seeded:
        ending.append("Seeds")

    def text(row: Curve, kind: Value, value: Value) -> str:
        if (cell := panel.cell(row, kind, value)) is None:
            return "-"
        beside = filter(None, (panel.cell(floor, kind, value) for floor in floors))
        return percent(cell.main) + marks([cell], cell.score, [floor.score for floor in beside])

    def drop(row: Curve, kinds: Sequence[Value]) -> str:
        return points(None if (change := panel.change(row, kinds, compared)) is None else -change)

    def line(row: Curve, scores: Sequence[str], kind: Value = None) -> Row:
        shown = row if kind is None else list(filter(None, (panel.cell(row, kind, v) for v in values))) or row
        name = row[0].name
        if panel.is_reference(row) and not row[0].first.floor:
            name += " (not swept)"
        margin = max((result.margin for result in shown if result.margin is not None), default=None)
        cells = [name, origin(row[0].first), *scores, points(margin)]
        if seeded:
            cells.append(seeds(shown))
        return Row(cells if kind is None else [str(kind), *cells], records_of(shown))

    def curve(row: Curve, kind: Value) -> list[str]:
        return [text(row, kind, value) for value in values]

    title = table_title(f"Target {panel.target}", panel.setting, panel.records)
    captions, by = list(map(panel.caption, values)), f"{title}, by {sweep.across}"
    if not sweep.within or kinds == [None]:
        sections = defaultdict(list)
        for row in panel.rows:
            changes = [points(panel.change(row, kinds, [value]), sign="+") for value in compared]
            sections[row[0].first.source].append(line(row, [*curve(row, None), *changes]))
        changed = [f"Change with {panel.caption(value)}" for value in compared]
        yield Table(by, [*ROW_HEADER, *captions, *changed, *ending], list(sections.values()))
        return
    summary = []
    for row in panel.rows:
        means = [points(panel.mean(row, [kind], compared)) for kind in kinds]
        summary.append(line(row, [text(row, None, sweep.baseline), *means, drop(row, kinds)]))
    header = [*ROW_HEADER, "Clean", *map(str, kinds), "Mean drop", *ending]
    yield Table(f"{title}, mean over {sweep.across}", header, [summary])
    detail = [
        [line(row, [*curve(row, kind), drop(row, [kind])], kind) for row in panel.rows] for kind in kinds
    ]
    header = [sweep.within.capitalize(), *ROW_HEADER, *captions, "Mean drop", *ending]
    yield Table(by, header, detail, text_columns=3)
