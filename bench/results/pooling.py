"""A method's records in one cell, pooled over their seeds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from weakref import WeakKeyDictionary

from bench.evaluation.bootstrap import Estimate, resample
from bench.evaluation.predictions import Predictions
from bench.results.boards import assignments
from bench.results.record import Metric, Record
from bench.results.versions import labels_of, told_apart

_resampled: WeakKeyDictionary[Predictions, dict[str, Estimate | None]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Pooled:
    records: tuple[Record, ...]
    """One for each seed, of equal code and precision."""

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def name(self) -> str:
        return row_name(self.first)

    @property
    def setting(self) -> str:
        return assignments(self.first.setting)

    def metric(self, name: str) -> Metric:
        """Each repeat's mean over the seeds."""
        values = (record.metrics[name].values if name in record.metrics else () for record in self.records)
        return Metric.of([None if None in seeds else fmean(seeds) for seeds in zip(*values, strict=False)])

    @property
    def main(self) -> Metric:
        return self.metric(self.first.main_metric)

    @cached_property
    def score(self) -> float | None:
        return self.main.mean

    @property
    def by_seed(self) -> dict[int, float]:
        scores = {record.provenance.seed: record.metrics[record.main_metric].mean for record in self.records}
        return {seed: score for seed, score in scores.items() if score is not None}

    @property
    def seed_std(self) -> float | None:
        """The standard deviation of the seeds' scores."""
        return stdev(scores.values()) if len(scores := self.by_seed) > 1 else None

    @cached_property
    def estimate(self) -> Estimate | None:
        """`None` without the predictions."""
        parts = [part for record in self.records if (part := _estimate(record))]
        return Estimate.mean(parts) if len(parts) == len(self.records) else None

    @property
    def margin(self) -> float | None:
        """Half the 95% interval. The mean of the seeds' own is an upper bound that needs no predictions."""
        if self.first.is_ranked and self.estimate:
            return self.estimate.margin
        margins = [record.interval.margin for record in self.records if record.interval]
        return fmean(margins) if len(margins) == len(self.records) else None


def pool_seeds(records: Iterable[Record]) -> list[Pooled]:
    """Of one board, by source and name; those without a source come last, and the floors last of all."""
    found = defaultdict(list)
    for record in sorted(told_apart(records), key=lambda record: record.provenance.seed):
        row = record.source is None, record.source or "", record.floor, row_name(record)
        found[*row, record.target, assignments(record.setting)].append(record)
    return [Pooled(tuple(found[key])) for key in sorted(found)]


def records_of(results: Iterable[Pooled]) -> list[Record]:
    return [record for result in results for record in result.records]


def several_seeds(rows: Iterable[Pooled]) -> bool:
    return any(len(result.records) > 1 for result in rows)


def row_name(record: Record) -> str:
    return with_labels(record.method, row_label(record))


def with_labels(method: str, *labels: str) -> str:
    return f"{method} ({', '.join(filter(None, labels))})" if any(labels) else method


def row_label(record: Record) -> str:
    return ", ".join(filter(None, [assignments(record.variant), assignments(labels_of(record))]))


def _estimate(record: Record) -> Estimate | None:
    if (predictions := record.predictions) is None:
        return None
    known, metric = _resampled.setdefault(predictions, {}), record.main_metric
    if metric not in known:
        known[metric] = resample(predictions, record.provenance.data["target"], metric)
    return known[metric]
