"""A board as rows of plain text, for any renderer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from bench.evaluation.metrics import METRICS
from bench.results.boards import Board
from bench.results.cells import (
    BELOW_FLOOR,
    METRIC_NAMES,
    OUTSIDE,
    WHY_OPTIMISTIC,
    Row,
    Table,
    interval,
    interval_header,
    is_optimistic,
    marks,
    percent,
    points,
    records_of,
    seeds,
    table_title,
    tagged,
)
from bench.results.pooling import pool_seeds, several_seeds
from bench.results.precision import SAMPLED, precision_tables
from bench.results.ranking import Cell, Overall, RankedRow, Ranking, Rankings
from bench.results.record import RANKED_BY
from bench.results.sweeps import panels, sweep_tables
from bench.results.versions import labels_of


@dataclass(frozen=True)
class Page:
    title: str
    tables: Sequence[Table]
    notes: Sequence[str]
    summaries: int
    """So many of the first tables sum the others up."""


def lay_out(title: str, board: Board, *, wide: bool = False) -> Page:
    """`wide` adds what a terminal has no room for: the transfer matrices and the operations."""
    summaries = list(map(overall_table, Rankings(board).overall)) if wide and board[0].is_ranked else []
    tables = [*summaries, *_tables(board, wide)]
    notes = sorted({note for record in board for note in record.notes})
    return Page(title, tables, [*_legend(board, tables), *_warnings(board), *notes], len(summaries))


def _tables(board: Board, wide: bool) -> Iterator[Table]:
    if sweep := board[0].sweep:
        for panel in panels(board, sweep):
            yield from sweep_tables(panel)
    elif all(record.rounding for record in board):
        yield from precision_tables(board)
    else:
        yield from (cell_table(cell, ranking, wide) for cell, ranking in Rankings(board).cells.items())


def _legend(board: Board, tables: Sequence[Table]) -> Iterator[str]:
    if any(record.synthetic for record in board):
        yield "SYNTHETIC: generated tiles. These scores test the pipeline and say nothing about real tissue."
    suite = board[0].provenance.config["suite"]
    machines = sorted({f"{record.provenance.device}, {record.provenance.precision}" for record in board})
    repeats = f"mean ± std over {suite['repeats']} repeats" if suite["repeats"] > 1 else "of one repeat"
    pretraining = f"pretraining (epochs: {suite['epochs']}) on: {'; '.join(machines)}."
    rows = pool_seeds(board)
    if board[0].is_ranked:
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
    if board[0].sweep:
        yield "Margin is half the row's widest 95% interval, by bootstrap over the test set."
    if devices := sorted({record.rounding.device for record in board if record.rounding}):
        yield (
            f"Each pass is set against fp32 on the same tiles, and ran once on: {'; '.join(devices)}. "
            f"{SAMPLED} marks a sample of the test part, whose score is comparable with no other."
        )
    else:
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
        yield "Params", _count(result.first.cost.parameters)
        if wide:
            yield "TFLOP", _operations(result.first.cost.flops)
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


def _rank_and_name(row: RankedRow, ranking: Ranking) -> tuple[str, str]:
    rank = ranking.ranks.get(row)
    shared = list(ranking.ranks.values()).count(rank or 0) > 1
    floors = [other.score for other in ranking.rows if other.results[0].first.floor]
    return f"{rank}=" if shared else str(rank or "-"), tagged(row.results[0]) + marks(
        row.results, row.score, floors
    )


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:.{1 if parameters >= 1e7 else 2}f}M" if parameters else "0"


def _operations(flops: int | None) -> str:
    return f"{flops / 1e12:,.1f}" if flops else "-"


def _time(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 1000 else f"{seconds / 3600:.1f}h"
