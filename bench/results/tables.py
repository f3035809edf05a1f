"""A board as rows of plain text, for any renderer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.results.boards import Board, assignments
from bench.results.cells import (
    BELOW_FLOOR,
    OUTSIDE,
    ROW_HEADER,
    Table,
    marks,
    origin,
    percent,
    rank,
    row_name,
    table_title,
)
from bench.results.record import Record
from bench.results.roundings import SAMPLED, rounding_tables
from bench.results.sweeps import panels, sweep_tables

METRICS = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced", "auc": "AUC"}
HEADER = (*ROW_HEADER, *METRICS.values(), "Params", "Time")


@dataclass(frozen=True)
class Page:
    title: str
    tables: Sequence[Table]
    notes: Sequence[str]


def lay_out(title: str, board: Board) -> Page:
    tables = list(_tables(board))
    return Page(title, tables, _notes(board, tables))


def rankings(board: Board) -> dict[tuple[str, str], list[Record]]:
    """By target and setting: the rows by source, best first, and then the methods without a source."""
    cells = defaultdict(list)
    for record in sorted(board, key=lambda record: (record.source is None, record.source, -rank(record))):
        cells[record.target, assignments(record.setting)].append(record)
    return dict(sorted(cells.items()))


def _tables(board: Board) -> Iterator[Table]:
    seeds, repeats = any(r.provenance.seed for r in board), board[0].provenance.config["suite"]["repeats"]
    if sweep := board[0].sweep:
        for panel in panels(board, sweep):
            yield from sweep_tables(panel, table_title(panel.setting, panel.records, repeats), seeds)
    elif all(record.rounding for record in board):
        yield from rounding_tables(board, seeds, repeats)
    else:
        for (_, setting), records in rankings(board).items():
            floors, sections = [record for record in records if record.floor], defaultdict(list)
            for record in records:
                sections[record.source].append(_row(record, floors, seeds))
            yield Table(table_title(setting, records, repeats), HEADER, list(sections.values()))


def _row(record: Record, floors: Sequence[Record], seeds: bool) -> tuple[str, ...]:
    return (
        row_name(record, seeds) + marks(record, floors),
        origin(record),
        *(percent(record.metrics.get(metric)) for metric in METRICS),
        _count(record.cost.parameters),
        _time(record.cost.seconds) if record.source else "-",
    )


def _notes(board: Board, tables: Sequence[Table]) -> list[str]:
    suite = board[0].provenance.config["suite"]
    machines = sorted({f"{record.provenance.device}, {record.provenance.precision}" for record in board})
    spread = f"mean ± deviation over {suite['repeats']} repeats" if suite["repeats"] > 1 else "of one repeat"
    pretraining = f"pretraining (epochs: {suite['epochs']}) on: {'; '.join(machines)}."
    if tables[0].header == HEADER:
        notes = [
            f"Percent on test tiles, {spread}. Balanced is balanced accuracy. Params counts the encoder. "
            f"Time is its {pretraining}"
        ]
    else:
        notes = [f"Balanced accuracy in percent on test tiles, {spread}, after {pretraining}"]
    if devices := sorted({record.rounding.device for record in board if record.rounding}):
        notes.append(
            f"Each pass is set against fp32 on the same tiles, and ran once on: {'; '.join(devices)}. "
            f"{SAMPLED} marks a sample of the test part, whose score is comparable with no other."
        )
    if any(record.synthetic for record in board):
        notes.insert(
            0, "SYNTHETIC: generated tiles. These scores test the pipeline and say nothing about real tissue."
        )
    rows = (row for table in tables for section in table.sections for row in section)
    if any(cell.endswith(BELOW_FLOOR) for row in rows for cell in row):
        notes.append(
            f"{BELOW_FLOOR} Its balanced accuracy does not exceed that of the best floor in its table."
        )
    if any(record.outside_data for record in board):
        notes.append(
            f"{OUTSIDE} Trained elsewhere, at a size and budget that the suite does not limit, "
            "on outside data that could not be checked for test tiles."
        )
    if unfloored := {record.target for record in board} - {record.target for record in board if record.floor}:
        notes.append(f"The floors are missing for {', '.join(sorted(unfloored))}. Any run on it adds them.")
    versions = Counter(method for method, _ in {(record.method, record.provenance.code) for record in board})
    if mixed := sorted(method for method, count in versions.items() if count > 1):
        notes.append(
            f"The rows of {', '.join(mixed)} come from more than one version of its code or libraries. "
            "Repeat the older runs before you compare them."
        )
    return notes + sorted({note for record in board for note in record.notes})


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:.{1 if parameters >= 1e7 else 2}f}M" if parameters else "0"


def _time(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 1000 else f"{seconds / 3600:.1f}h"
