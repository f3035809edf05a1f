"""The text of a table's cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.results.entries import Entry
from bench.results.record import RANKED_BY, Metric, Record

BELOW_FLOOR, OUTSIDE, OPTIMISTIC = "†", "‡", "°"
WHY_OPTIMISTIC = (
    f"{OPTIMISTIC} Optimistic: over tiles, since there are fewer than ten test groups or none; "
    "or a class lies in one test group."
)
ROW_HEADER = ("Method", "Pretrained on")


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    records: Sequence[Record]
    """Those that it shows."""

    @property
    def is_floor(self) -> bool:
        return self.records[0].floor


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


def records_of(entries: Iterable[Entry]) -> list[Record]:
    return [record for entry in entries for record in entry.records]


def origin(record: Record) -> str:
    outside = [f"{record.outside_data} {OUTSIDE}"] if record.outside_data else []
    own = [f"{record.source}{' labels' * record.supervised}, {record.relation}"] if record.source else []
    return ", ".join(outside + own) or ("floor" if record.floor else "frozen")


def tagged(entry: Entry) -> str:
    """Its name with its kind, where no column tells its origin."""
    record = entry.first
    kinds = {" (floor)": record.floor, " (labels)": record.supervised, f" {OUTSIDE}": record.outside_data}
    return entry.name + "".join(tag for tag, applies in kinds.items() if applies)


def table_title(subject: str, setting: str, records: Sequence[Record]) -> str:
    own, usual = len(records[0].metrics[RANKED_BY].values), records[0].provenance.config["suite"]["repeats"]
    fewer = f", {own} repeat{'s' * (own > 1)}" * (own != usual)
    return f"{subject} ({setting}{fewer})" + ": SYNTHETIC" * any(record.synthetic for record in records)


def marks(entries: Sequence[Entry], score: float | None, floors: Iterable[float | None]) -> str:
    failing = not entries[0].first.floor and any((score or 0) <= (floor or 0) for floor in floors)
    collapsed = any(record.collapsed for record in records_of(entries))
    return " COLLAPSED" * collapsed + f" {BELOW_FLOOR}" * failing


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
    return text + OPTIMISTIC * is_optimistic(records)


def seeds(entries: Sequence[Entry]) -> str:
    """Their number and, of several cells, the widest spread."""
    counts = sorted(len(entry.records) for entry in entries)
    spreads = [entry.spread for entry in entries if entry.spread is not None]
    number = "-".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return f"{number} (sd {points(max(spreads))})" if spreads else number
