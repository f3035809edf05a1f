"""From a classifier's answers to scores, in the form that every evaluation step keeps."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bench.evaluation.metrics import recalls, score
from bench.evaluation.predictions import Predictions
from bench.interfaces.protocol import EvaluationName
from bench.interfaces.settings import Settings
from bench.results.record import Rounding
from bench.tiles.manifest import Manifest, Rows


@dataclass(frozen=True, eq=False)
class Answers:
    """Of one repeat."""

    rows: Rows
    probabilities: NDArray[np.float64]
    chosen: dict[str, float] = field(default_factory=dict)
    validation: float | None = None


class Repeat(Settings):
    chosen: dict[str, float]
    """Settings picked on validation."""
    validation: float | None
    """Balanced accuracy there."""
    test: dict[str, float | None]
    recall: dict[str, float | None]
    """Both are empty without test tiles, or if an answer is not finite."""


class Scores(Settings):
    evaluation: EvaluationName
    repeats: tuple[Repeat, ...]
    feature_spread: float
    rounding: Rounding | None = None


@dataclass(frozen=True, eq=False)
class Evaluation:
    scores: Scores
    predictions: Predictions
    folder: Path | None = None
    """The cache entry with its classifiers, if it keeps any."""
    notes: tuple[str, ...] = ()
    without_search: bool = False
    """It is of the model's twin whose learning rate was chosen without labels."""

    @classmethod
    def of(cls, name: EvaluationName, manifest: Manifest, answers: Sequence[Answers], spread: float) -> Self:
        repeats, predicted = [], []
        for answer in answers:
            labels, finite = manifest.labels[answer.rows], np.isfinite(answer.probabilities).all(axis=1)
            predicted.append(np.where(finite, answer.probabilities.argmax(axis=1), -1))
            test, recall = {}, {}
            if len(labels) and finite.all():
                test = score(labels, answer.probabilities)
                shares = recalls(labels, predicted[-1], len(manifest.classes))
                recall = dict(zip(manifest.classes, shares, strict=True))
            repeats.append(
                Repeat(chosen=answer.chosen, validation=answer.validation, test=test, recall=recall)
            )
        rows = np.concatenate([answer.rows for answer in answers])
        groups = manifest.group_numbers - (not manifest.is_grouped)
        repeat = np.repeat(np.arange(len(answers)), [len(answer.rows) for answer in answers])
        return cls(
            Scores(evaluation=name, repeats=tuple(repeats), feature_spread=spread),
            Predictions(repeat, rows, groups[rows], manifest.labels[rows], np.concatenate(predicted)),
        )

    def save(self, folder: Path, name: str = "scores") -> None:
        (folder / f"{name}.json").write_text(json.dumps(self.scores.model_dump()))
        self.predictions.save(folder / f"{name}.npz")

    @classmethod
    def load(cls, folder: Path, name: str = "scores") -> Self:
        scores = Scores.model_validate_json((folder / f"{name}.json").read_bytes())
        return cls(scores, Predictions.load(folder / f"{name}.npz"), folder)
