"""The text of a table's cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.results.pooling import Pooled
from bench.results.record import RANKED_BY, Metric, Record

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


def records_of(results: Iterable[Pooled]) -> list[Record]:
    return [record for result in results for record in result.records]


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
