"""From probabilities to metrics. The folds of a repeat are joined, and scored once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bench.cache import digest
from bench.engine.step import Context, Node, Step
from bench.errors import BenchError
from bench.evaluation.metrics import hospital_weights, pooled_by, recalls, score
from bench.evaluation.predictions import Predictions
from bench.interfaces.settings import Settings
from bench.steps.evaluate import joined_repeats
from bench.steps.units import Units, WholeUnits

if TYPE_CHECKING:
    from bench.interfaces.evaluator import Evaluator
    from bench.steps.data import Select
    from bench.steps.evaluate import Outputs
    from bench.steps.splits import Splits


class RepeatScores(Settings):
    chosen: dict[str, float]
    """Settings picked on validation; of several folds, the median."""
    validation: float | None
    test: dict[str, float | None]
    recall: dict[str, float | None]
    """Both are empty without test tiles, or if a probability is not finite."""


class Scores(Settings):
    repeats: tuple[RepeatScores, ...]


@dataclass(frozen=True)
class Score(Step[tuple[Scores, Predictions]]):
    kind = "scores"

    folds: tuple[Node[Outputs], ...]
    tiles: Select
    evaluator: type[Evaluator]
    splits: Node[Splits]
    """Of any of the folds."""

    def units(self, context: Context) -> Units | None:
        return None if self.evaluator.few_labels else context.get(WholeUnits(self.tiles))

    def depends_on(self, context: Context) -> Mapping[str, object]:
        units, splits = self.units(context), context.get(self.splits)
        hospitals = splits.hospitals(np.arange(len(splits.manifest)))
        return {
            "units": units and digest([units.kind, units.numbers.tolist()]),
            "hospitals": None if hospitals is None else digest(hospitals.tolist()),
        }

    def run(self, context: Context, folder: Path) -> None:
        manifest, repeats, tested, predicted = context.get(self.tiles).manifest, [], [], []
        outputs, units = joined_repeats(map(context.get, self.folds)), self.units(context)
        hospitals_of = context.get(self.splits).hospitals
        for joined in outputs:
            rows, probabilities, labels = joined.rows, joined.probabilities, manifest.labels[joined.rows]
            if len(np.unique(rows)) < len(rows):
                raise BenchError(f"Two folds of {self.tiles} test on the same tiles. Give each its own.")
            finite = np.isfinite(probabilities).all(axis=1)
            tested.append(rows)
            predicted.append(np.where(finite, probabilities.argmax(axis=1), -1))
            test, recall = {}, {}
            if len(rows) and finite.all():
                test = {
                    name: metric(labels, probabilities) for name, metric in self.evaluator.metrics.items()
                }
                weights = hospital_weights(labels, hospitals_of(rows))
                test |= score(labels, probabilities, weights)
                if units:
                    first, means = pooled_by(units.numbers[rows], probabilities)
                    of_units = hospital_weights(labels[first], hospitals_of(rows[first]))
                    whole = score(labels[first], means, of_units)
                    test |= {f"{name}_by_{units.kind}": whole[name] for name in ("balanced_accuracy", "auc")}
                by_class = recalls(labels, predicted[-1], len(manifest.classes), weights)
                recall = dict(zip(manifest.classes, by_class, strict=True))
            repeats.append(
                RepeatScores(
                    chosen=dict(joined.chosen), validation=joined.validation, test=test, recall=recall
                )
            )
        (folder / "scores.json").write_text(Scores(repeats=tuple(repeats)).model_dump_json())
        rows = np.concatenate(tested)
        needed = None
        if self.evaluator.main_metric == "auc":
            needed = np.concatenate([joined.probabilities for joined in outputs])
        Predictions(
            repeat=np.repeat(np.arange(len(tested)), list(map(len, tested))),
            tile=rows,
            group=manifest.group_numbers[rows] if manifest.is_grouped else np.full_like(rows, -1),
            label=manifest.labels[rows],
            predicted=np.concatenate(predicted),
            probabilities=needed,
            hospital=hospitals_of(rows),
        ).save(folder / "predictions.npz")

    def load(self, context: Context, folder: Path) -> tuple[Scores, Predictions]:
        scores = Scores.model_validate_json((folder / "scores.json").read_bytes())
        return scores, Predictions.load(folder / "predictions.npz")
