"""A board as rows of plain text, for any renderer."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bench.results.boards import Board, assignments
from bench.results.record import Metric, Record

METRICS = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced", "auc": "AUC"}
RANKED_BY = "balanced_accuracy"
HEADER = ("Method", "Pretrained on", *METRICS.values(), "Params", "Time")
TEXT_COLUMNS = 2
BELOW_FLOOR, OUTSIDE = "†", "‡"


@dataclass(frozen=True)
class Table:
    title: str
    sections: Sequence[Sequence[Sequence[str]]]
    """Rows by source, best first, and then the methods without a source."""


@dataclass(frozen=True)
class Page:
    title: str
    tables: Sequence[Table]
    notes: Sequence[str]


def lay_out(title: str, board: Board) -> Page:
    cells = defaultdict(list)
    for record in board:
        cells[record.target, assignments(record.setting)].append(record)
    seeds = any(record.provenance.seed for record in board)
    tables = [
        _table(f"Target {target} ({setting})", cells[target, setting], seeds)
        for target, setting in sorted(cells)
    ]
    return Page(title, tables, _notes(board, tables))


def _table(title: str, records: Sequence[Record], seeds: bool) -> Table:
    floor = max((_rank(record) for record in records if record.floor), default=None)
    sections = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.source is None, record.source, -_rank(record))):
        failing = floor is not None and not record.floor and _rank(record) <= floor
        sections[record.source].append(_row(record, failing, seeds))
    if any(record.synthetic for record in records):
        title += ": SYNTHETIC"
    return Table(title, list(sections.values()))


def _row(record: Record, failing: bool, seeds: bool) -> tuple[str, ...]:
    labels = [
        assignments(record.variant),
        f"seed {record.provenance.seed}" * seeds,
        "COLLAPSED" * record.collapsed,
    ]
    label = ", ".join(filter(None, labels))
    name = record.method + f" ({label})" * bool(label) + f" {BELOW_FLOOR}" * failing
    scores = (_percent(record.metrics.get(metric)) for metric in METRICS)
    return (
        name,
        _origin(record),
        *scores,
        _count(record.cost.parameters),
        _time(record.cost.seconds) if record.source else "-",
    )


def _origin(record: Record) -> str:
    outside = [f"{record.outside_data} {OUTSIDE}"] if record.outside_data else []
    own = [f"{record.source}{' labels' * record.supervised}, {record.relation}"] if record.source else []
    return ", ".join(outside + own) or ("floor" if record.floor else "frozen")


def _notes(board: Board, tables: Sequence[Table]) -> list[str]:
    suite = board[0].provenance.config["suite"]
    machines = sorted({f"{record.provenance.device}, {record.provenance.precision}" for record in board})
    spread = f"mean ± deviation over {suite['repeats']} repeats" if suite["repeats"] > 1 else "of one repeat"
    notes = [
        f"Percent on test tiles, {spread}. "
        "Balanced is balanced accuracy. Params counts the encoder. "
        f"Time is its pretraining (epochs: {suite['epochs']}) on: {'; '.join(machines)}."
    ]
    if any(record.synthetic for record in board):
        notes.insert(
            0, "SYNTHETIC: generated tiles. These scores test the pipeline and say nothing about real tissue."
        )
    if any(row[0].endswith(BELOW_FLOOR) for table in tables for section in table.sections for row in section):
        notes.append(f"{BELOW_FLOOR} Its balanced accuracy does not exceed the best floor's.")
    if any(record.outside_data for record in board):
        notes.append(
            f"{OUTSIDE} Trained elsewhere, at a size and budget that the suite does not limit (see Params), "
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


def _rank(record: Record) -> float:
    metric = record.metrics.get(RANKED_BY)
    return -1 if metric is None or metric.mean is None else metric.mean


def _percent(metric: Metric | None) -> str:
    if metric is None or metric.mean is None:
        return "n/a"
    return f"{100 * metric.mean:.1f}" + ("" if metric.std is None else f"±{100 * metric.std:.1f}")


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:.{1 if parameters >= 1e7 else 2}f}M" if parameters else "0"


def _time(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 1000 else f"{seconds / 3600:.1f}h"
