"""A board as rows of plain text, for any renderer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.results.boards import Board
from bench.results.cells import BELOW_FLOOR, OUTSIDE, WHY_OPTIMISTIC, Table, is_optimistic
from bench.results.entries import entries, several_seeds
from bench.results.rank_tables import cell_table, overall_table
from bench.results.roundings import SAMPLED, rounding_tables
from bench.results.standings import Standings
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
    summaries = list(map(overall_table, Standings(board).overall)) if wide and board[0].is_ranked else []
    tables = [*summaries, *_tables(board, wide)]
    own = sorted({note for record in board for note in record.notes})
    return Page(title, tables, [*_legend(board, tables), *_warnings(board), *own], len(summaries))


def _tables(board: Board, wide: bool) -> Iterator[Table]:
    if sweep := board[0].sweep:
        for panel in panels(board, sweep):
            yield from sweep_tables(panel)
    elif all(record.rounding for record in board):
        yield from rounding_tables(board)
    else:
        yield from (cell_table(cell, ranking, wide) for cell, ranking in Standings(board).cells.items())


def _legend(board: Board, tables: Sequence[Table]) -> Iterator[str]:
    if any(record.synthetic for record in board):
        yield "SYNTHETIC: generated tiles. These scores test the pipeline and say nothing about real tissue."
    suite = board[0].provenance.config["suite"]
    machines = sorted({f"{record.provenance.device}, {record.provenance.precision}" for record in board})
    spread = f"mean ± deviation over {suite['repeats']} repeats" if suite["repeats"] > 1 else "of one repeat"
    pretraining = f"pretraining (epochs: {suite['epochs']}) on: {'; '.join(machines)}."
    rows = entries(board)
    if board[0].is_ranked:
        yield (
            f"Percent on test tiles, {spread}. Balanced is balanced accuracy, and CI its interval by "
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
        yield f"Balanced accuracy in percent on test tiles, {spread}, after {pretraining}"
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
            yield "Seeds are the pretrainings that a score averages; sd is their deviation, at its widest."
        if is_optimistic(board):
            yield WHY_OPTIMISTIC
    if any(cell.endswith(BELOW_FLOOR) for table in tables for row in table.rows for cell in row.cells):
        yield f"{BELOW_FLOOR} Its balanced accuracy does not exceed that of the best floor in its table."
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
