"""A method's records in one cell, pooled over their seeds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev

import numpy as np

from bench.evaluation.estimate import Effects, Estimate, Variance
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from bench.results.boards import assignments
from bench.results.record import Metric, Record, precision_of, tested_on
from bench.results.versions import labels_of, told_apart


@dataclass(frozen=True, eq=False)
class Pooled:
    records: tuple[Record, ...]
    """One for each seed, of equal code and precision."""
    grouping: Grouping
    """Of the whole board."""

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
        return std_over_seeds(self.by_seed)

    @property
    def is_fixed(self) -> bool:
        """No seed can change it: nothing was trained, and its weights came from elsewhere or it has none."""
        first = self.first
        if first.source or precision_of(first) is not None:
            return False
        return bool(first.outside_data) or not first.cost.parameters

    @cached_property
    def seeds_differ(self) -> bool:
        """Seeds that all have the same weights and predict alike tell no more than one."""
        if len({record.provenance.weights for record in self.records}) > 1:
            return True
        return not all(_predict_alike(self.first, record) for record in self.records[1:])

    @cached_property
    def effects(self) -> Effects | None:
        """`None` without the predictions."""
        by_seed = {}
        for record in self.records if self.seeds_differ else [self.first]:
            said, target = record.predictions, record.provenance.data["target"]
            if not (effects := said and jackknife(said, target, self.grouping, record.main_metric)):
                return None
            by_seed[record.provenance.seed] = effects
        if len(by_seed) > 1:
            return Effects.over_seeds((self.name, self.first.source), by_seed)
        return replace(by_seed[self.first.provenance.seed], seeded=self.is_fixed)

    @cached_property
    def estimate(self) -> Estimate | None:
        return self.effects.estimate() if self.effects else self._estimate_without_predictions()

    def _estimate_without_predictions(self) -> Estimate | None:
        intervals = [record.interval for record in self.records if record.interval]
        if self.score is None or len(intervals) < len(self.records):
            return None
        optimistic = any(one.over == "tiles" or one.lone_class for one in intervals)
        return self._pooled(self.score, self.seed_std, [one.variance for one in intervals], optimistic)

    @cached_property
    def robustness_index(self) -> Estimate | None:
        """`None` unless every seed has its interval."""
        indices, variances = [], []
        for found in (record.robustness for record in self.records):
            if not found or found.index is None or not found.variance:
                return None
            indices.append(found.index)
            variances.append(found.variance)
        return self._pooled(fmean(indices), stdev(indices) if len(indices) > 1 else None, variances, False)

    def _pooled(
        self, mean: float, seed_std: float | None, each: Sequence[Variance], optimistic: bool
    ) -> Estimate:
        """From the records' own intervals. It errs wide, since each holds the noise of a single seed."""
        variances = [Variance(fmean(one.value for one in each), each[0].freedom)]
        if seed_std:
            variances.append(Variance(seed_std**2 / len(each), len(each) - 1))
        return Estimate.of(mean, variances, optimistic=optimistic, seeded=self.is_fixed or self.seeds_differ)


def std_over_seeds(by_seed: dict[int, float]) -> float | None:
    """The standard deviation of the seeds' scores. One seed has none."""
    return stdev(by_seed.values()) if len(by_seed) > 1 else None


def pool_seeds(records: Iterable[Record]) -> list[Pooled]:
    """Of one board, by source and name; those without a source come last, and the floors last of all."""
    board, found = list(records), defaultdict(list)
    grouping = Grouping((r.provenance.data["target"], r.predictions) for r in board if r.predictions)
    for record in sorted(told_apart(board), key=lambda record: record.provenance.seed):
        row = record.source is None, record.source or "", record.floor, row_name(record)
        found[*row, tested_on(record), assignments(record.setting)].append(record)
    return [Pooled(tuple(found[key]), grouping) for key in sorted(found)]


def on_shared_seeds(results: Sequence[Pooled]) -> list[Pooled]:
    """A row's cells, cut to the seeds that they all have, so that they pair. Empty if there are none."""
    seeds = [{record.provenance.seed for record in result.records} for result in results]
    if not (shared := set.intersection(*seeds) if seeds else set()):
        return []
    if all(own == shared for own in seeds):
        return list(results)
    return [
        replace(result, records=tuple(one for one in result.records if one.provenance.seed in shared))
        for result in results
    ]


def records_of(results: Iterable[Pooled]) -> list[Record]:
    return [record for result in results for record in result.records]


def several_seeds(rows: Iterable[Pooled]) -> bool:
    return any(len(result.records) > 1 for result in rows)


def row_name(record: Record) -> str:
    return with_labels(record.method, row_label(record))


def short_name(record: Record, variants: Iterable[Mapping[str, object]]) -> str:
    """With only the settings that tell it from these variants of its method."""
    telling = {key for other in variants for key, value in record.variant.items() if other.get(key) != value}
    shown = {key: value for key, value in record.variant.items() if key in telling}
    return row_name(record.model_copy(update={"variant": shown}))


def with_labels(method: str, *labels: str) -> str:
    return f"{method} ({', '.join(filter(None, labels))})" if any(labels) else method


def row_label(record: Record) -> str:
    return ", ".join(filter(None, [assignments(record.variant), assignments(labels_of(record))]))


def _predict_alike(a: Record, b: Record) -> bool:
    if a.predictions and b.predictions:
        is_same_area = a.main_metric != "auc" or a.metrics["auc"] == b.metrics["auc"]
        return is_same_area and np.array_equal(a.predictions.predicted, b.predictions.predicted)
    return a.metrics == b.metrics
