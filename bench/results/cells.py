"""The text of a table's cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.results.boards import assignments
from bench.results.record import Metric, Record

RANKED_BY = "balanced_accuracy"
BELOW_FLOOR, OUTSIDE = "†", "‡"
ROW_HEADER = ("Method", "Pretrained on")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    sections: Sequence[Sequence[Sequence[str]]]
    """Of rows."""
    text_columns: int = len(ROW_HEADER)
    """The rest hold numbers."""


def row_name(record: Record, seeds: bool) -> str:
    labels = filter(None, [assignments(record.variant), f"seed {record.provenance.seed}" * seeds])
    return record.method + (f" ({label})" if (label := ", ".join(labels)) else "")


def origin(record: Record) -> str:
    outside = [f"{record.outside_data} {OUTSIDE}"] if record.outside_data else []
    own = [f"{record.source}{' labels' * record.supervised}, {record.relation}"] if record.source else []
    return ", ".join(outside + own) or ("floor" if record.floor else "frozen")


def table_title(setting: str, records: Sequence[Record], repeats: int) -> str:
    """`repeats` are the suite's."""
    own = len(records[0].metrics[RANKED_BY].values)
    fewer = f", {own} repeat{'s' * (own > 1)}" * (own != repeats)
    return f"Target {records[0].target} ({setting}{fewer})" + ": SYNTHETIC" * any(
        r.synthetic for r in records
    )


def rank(record: Record) -> float:
    metric = record.metrics.get(RANKED_BY)
    return -1 if metric is None or metric.mean is None else metric.mean


def marks(record: Record, floors: Iterable[Record]) -> str:
    failing = not record.floor and any(rank(record) <= rank(floor) for floor in floors)
    return " COLLAPSED" * record.collapsed + f" {BELOW_FLOOR}" * failing


def percent(metric: Metric | None) -> str:
    if metric is None or metric.mean is None:
        return "n/a"
    return f"{100 * metric.mean:.1f}" + ("" if metric.std is None else f"±{100 * metric.std:.1f}")


def points(difference: float | None, sign: str = "+") -> str:
    return "n/a" if difference is None else f"{100 * difference:{sign}z.1f}"
