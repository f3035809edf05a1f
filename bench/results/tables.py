"""A board as rows of plain text, for any renderer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from bench.evaluation.metrics import METRICS
from bench.interfaces.protocol import Value
from bench.registry import PROTOCOLS
from bench.results.boards import Board
from bench.results.pooling import Pooled, pool_seeds, records_of, several_seeds
from bench.results.ranking import Cell, Overall, RankedRow, Ranking, Rankings
from bench.results.record import RANKED_BY, Metric, Record
from bench.results.sweeps import Curve, Panel, panels
from bench.results.versions import labels_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BELOW_FLOOR, OUTSIDE, OPTIMISTIC = "†", "‡", "°"
WHY_OPTIMISTIC = (
    f"{OPTIMISTIC} Optimistic: over tiles, since there are fewer than ten test groups or none; "
    "or a class lies in one test group."
)
ROW_HEADER = ("Method", "Pretrained on")
METRIC_NAMES = {"balanced_accuracy": "Balanced accuracy", "accuracy": "Accuracy", "macro_f1": "Macro F1"}


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    records: Sequence[Record]
    """Those that it shows."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    sections: Sequence[Sequence[Row]]
    text_columns: int = len(ROW_HEADER)
    """The rest hold numbers."""

    @property
    def rows(self) -> list[Row]:
        return [row for section in self.sections for row in section]


@dataclass(frozen=True)
class Layout:
    """What a protocol shows of its board, in place of the ordinary tables."""

    tables: Sequence[Table]
    """Each needs a column named Method, by which the web page filters."""
    notes: Sequence[str] = ()
    plot: "Callable[[str, Board], Figure] | None" = None
    """From the board's title and records. Without one, the ordinary plot is drawn."""


def custom_layout(board: Board) -> Layout | None:
    protocol = PROTOCOLS.defining(board[0].protocol, "lay_out")
    return protocol.lay_out(board) if protocol else None


def origin(record: Record) -> str:
    parts = [f"{record.outside_data} {OUTSIDE}"] if record.outside_data else []
    if record.source:
        parts += [f"{record.source} labels" if record.supervised else record.source, str(record.relation)]
    return ", ".join(parts) or ("floor" if record.floor else "frozen")


def tagged(result: Pooled) -> str:
    """Its name with its kind, where no column tells its origin."""
    record = result.first
    kinds = {" (floor)": record.floor, " (labels)": record.supervised, f" {OUTSIDE}": record.outside_data}
    return result.name + "".join(tag for tag, applies in kinds.items() if applies)


def table_title(subject: str, setting: str, records: Sequence[Record]) -> str:
    first = records[0]
    repeats = len(first.metrics[first.main_metric].values)
    if repeats != first.provenance.config["suite"]["repeats"]:
        setting += ", 1 repeat" if repeats == 1 else f", {repeats} repeats"
    title = f"{subject} ({about_metric(setting, first.main_metric)})"
    return f"{title}: SYNTHETIC" if any(record.synthetic for record in records) else title


def about_metric(setting: str, metric: str) -> str:
    """A title names its metric unless that is the usual one."""
    return setting if metric == RANKED_BY else f"{setting}, scored by {METRIC_NAMES[metric]}"


def marks(results: Sequence[Pooled], score: float | None, floors: Iterable[float | None]) -> str:
    text = " COLLAPSED" if any(record.collapsed for record in records_of(results)) else ""
    if not results[0].first.floor and any((score or 0) <= (floor or 0) for floor in floors):
        text += f" {BELOW_FLOOR}"
    return text


def percent(metric: Metric | None) -> str:
    if metric is None or metric.mean is None:
        return "n/a"
    return f"{100 * metric.mean:.1f}" + ("" if metric.std is None else f"±{100 * metric.std:.1f}")


def points(difference: float | None, sign: str = "") -> str:
    return "n/a" if difference is None else f"{100 * difference:{sign}z.1f}"


def bounds(score: float | None, margin: float | None) -> tuple[float, float] | None:
    return None if score is None or margin is None else (max(0, score - margin), min(1, score + margin))


def interval(score: float | None, margin: float | None) -> str:
    return "-".join(map(points, bounds(score, margin) or [None]))


def is_optimistic(records: Iterable[Record]) -> bool:
    intervals = (record.interval for record in records if record.interval)
    return any(interval.over == "tiles" or interval.lone_class for interval in intervals)


def interval_header(records: Iterable[Record], text: str = "95% CI") -> str:
    return text + OPTIMISTIC if is_optimistic(records) else text


def seeds(results: Sequence[Pooled]) -> str:
    """Their number and, of several cells, the largest standard deviation."""
    counts = sorted(len(result.records) for result in results)
    stds = [result.seed_std for result in results if result.seed_std is not None]
    number = "-".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return f"{number} (sd {points(max(stds))})" if stds else number


@dataclass(frozen=True)
class Page:
    title: str
    tables: Sequence[Table]
    notes: Sequence[str]
    summaries: int
    """So many of the first tables sum the others up."""


def lay_out(title: str, board: Board, *, wide: bool = False) -> Page:
    """`wide` adds what a terminal has no room for: the transfer matrices and the operations."""
    summaries: list[Table] = []
    if custom := custom_layout(board):
        tables = list(custom.tables)
    elif sweep := board[0].sweep:
        tables = [table for panel in panels(board, sweep) for table in sweep_tables(panel)]
    else:
        rankings = Rankings(board)
        if wide and board[0].is_ranked:
            summaries = list(map(overall_table, rankings.overall))
        tables = summaries + [cell_table(cell, ranking, wide) for cell, ranking in rankings.cells.items()]
    notes = sorted({note for record in board for note in record.notes})
    return Page(title, tables, [*_legend(board, tables, custom), *_warnings(board), *notes], len(summaries))


def _legend(board: Board, tables: Sequence[Table], custom: Layout | None) -> Iterator[str]:
    if any(record.synthetic for record in board):
        yield "SYNTHETIC: generated tiles. These scores test the pipeline and say nothing about real tissue."
    suite = board[0].provenance.config["suite"]
    machines = sorted({f"{record.provenance.device}, {record.provenance.precision}" for record in board})
    repeats = f"mean ± std over {suite['repeats']} repeats" if suite["repeats"] > 1 else "of one repeat"
    pretraining = f"pretraining (epochs: {suite['epochs']}) on: {'; '.join(machines)}."
    rows = pool_seeds(board)
    if board[0].is_ranked and not custom:
        yield (
            f"Percent on test tiles, {repeats}. Balanced is balanced accuracy, and CI its interval by "
            f"bootstrap over the test set. Params counts the encoder. Time, which grows on a busy machine, "
            f"is its {pretraining}"
        )
        yield (
            "A rank is one more than the number of rows that are measurably better; = marks a shared one. "
            "A less certain score is harder to beat, so its row can outrank one above it."
        )
        if not several_seeds(row for row in rows if row.first.source):
            yield "No pretrained row has several seeds (--seed), so the ranks allow for no other pretraining."
    else:
        yield f"Balanced accuracy in percent on test tiles, {repeats}, after {pretraining}"
    if any(record.main_metric != RANKED_BY for record in board):
        yield 'Where a title says "scored by", the scores, intervals and ranks are of that metric.'
    if any(labels_of(row.first) for row in rows):
        yield "Runs with other code or precision, or of one seed on two devices, have rows of their own."
    if custom:
        yield from custom.notes
    else:
        if any(record.rounding for record in board):
            yield "Its protocol is not installed, so verdicts are not shown, and a score may be of a sample."
        if board[0].sweep:
            yield "Margin is half the row's widest 95% interval, by bootstrap over the test set."
        if several_seeds(rows):
            yield (
                "Each score is the mean of the number of seeds under Seeds, and sd is their standard "
                "deviation. A row of several scores shows its largest sd."
            )
        if is_optimistic(board):
            yield WHY_OPTIMISTIC
    if any(cell.endswith(BELOW_FLOOR) for table in tables for row in table.rows for cell in row.cells):
        yield f"{BELOW_FLOOR} Its score does not exceed that of the best floor in its table."
    if outside := sorted({record.outside_data for record in board if record.outside_data}):
        yield (
            f"{OUTSIDE} Trained elsewhere, at a size and budget that the suite does not limit, "
            f"on outside data that could not be checked for test tiles: {'; '.join(outside)}."
        )


def _warnings(board: Board) -> Iterator[str]:
    if unfloored := {record.target for record in board} - {record.target for record in board if record.floor}:
        yield f"The floors are missing for {', '.join(sorted(unfloored))}. Any run on it adds them."
    if bare := sorted({record.method for record in board if record.is_ranked and not record.predictions}):
        yield f"Some records of {', '.join(bare)} lack the predictions beside them, and so have no rank."


def cell_table(cell: Cell, ranking: Ranking, wide: bool) -> Table:
    records, seeded = records_of(ranking.results), several_seeds(ranking.results)
    main, headings = records[0].main_metric, METRIC_NAMES | {RANKED_BY: "Balanced", "auc": "AUC"}
    extras = sorted({name for record in records for name in record.metrics}.difference(METRICS))
    others = [name for name in (RANKED_BY, "accuracy", "auc", *extras) if name != main]

    def columns(row: RankedRow) -> Iterator[tuple[str, str]]:
        [result] = row.results
        yield from zip(("Rank", "Method"), _rank_and_name(row, ranking), strict=True)
        yield headings[main], percent(result.main)
        yield interval_header(records), interval(row.score, row.margin)
        if seeded:
            yield "Seeds", seeds([result])
        yield from ((headings.get(name, name), percent(result.metric(name))) for name in others)
        cost = result.first.cost
        yield "Params", _count(cost.parameters)
        if wide:
            yield "TFLOP", f"{cost.flops / 1e12:,.1f}" if cost.flops else "-"
        yield "Time", _time(fmean(r.cost.seconds for r in result.records)) if result.first.source else "-"

    subject = ", ".join([cell.route, *sorted({record.relation for record in records if record.relation})])
    header = [heading for heading, _ in columns(ranking.rows[0])]
    rows = [Row([text for _, text in columns(row)], records_of(row.results)) for row in ranking.rows]
    return Table(table_title(subject, cell.setting, records), header, [rows])


def overall_table(overall: Overall) -> Table:
    ranking, rows = overall.ranking, []
    ranked = {row.name: row for row in ranking.rows}
    for name in (*ranked, *sorted(overall.rows.keys() - ranked.keys())):
        by_cell = overall.rows[name]
        results = list(dict.fromkeys(by_cell.values()))
        start = ["-", tagged(results[0]) + marks(results, None, []), "-", "-"]
        if row := ranked.get(name):
            start = [*_rank_and_name(row, ranking), points(row.score), interval(row.score, row.margin)]
        matrix = [points(by_cell[cell].score) if cell in by_cell else "-" for cell in overall.cells]
        rows.append(Row([*start, *matrix, seeds(results)], records_of(results)))
    records = [record for row in rows for record in row.records]
    routes = [c.route if c in overall.counted else f"{c.route} (not in the mean)" for c in overall.cells]
    header = ["Rank", "Method", "Mean", interval_header(records), *routes, "Seeds"]
    return Table(table_title("Overall ranking and matrix", overall.setting, records), header, [rows])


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


def _rank_and_name(row: RankedRow, ranking: Ranking) -> tuple[str, str]:
    rank = ranking.ranks.get(row)
    shared = list(ranking.ranks.values()).count(rank or 0) > 1
    floors = [other.score for other in ranking.rows if other.results[0].first.floor]
    name = tagged(row.results[0]) + marks(row.results, row.score, floors)
    return f"{rank}=" if shared else str(rank or "-"), name


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:.{1 if parameters >= 1e7 else 2}f}M" if parameters else "0"


def _time(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 1000 else f"{seconds / 3600:.1f}h"
