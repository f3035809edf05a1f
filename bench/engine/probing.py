"""The feature and probe steps."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bench.cache import cached, digest
from bench.codehash import code_digest
from bench.engine.data import Tiles, fingerprint_of
from bench.engine.pretraining import Weights
from bench.evaluation.features import extract_features
from bench.evaluation.metrics import score
from bench.evaluation.predictions import Predictions
from bench.evaluation.probe import fit_probe
from bench.interfaces.settings import Settings
from bench.progress import progress
from bench.tiles.manifest import Rows
from bench.tiles.splits import Draw
from bench.training.hardware import Hardware
from bench.training.spread import feature_spread

VERSION = 1
"""Of these steps. Raise it with any change in this file that can move a score."""
FEATURE_CODE = code_digest(extract_features)
PROBE_CODE = code_digest(fit_probe, score, feature_spread, Predictions)


class Repeat(Settings):
    chosen: dict[str, float]
    """Settings picked on validation."""
    validation: float | None
    """Balanced accuracy there."""
    test: dict[str, float | None]


class Scores(Settings):
    repeats: tuple[Repeat, ...]
    feature_spread: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    scores: Scores
    predictions: Predictions


def features(
    weights: Weights, tiles: Tiles, hardware: Hardware, title: str, rows: Rows | None = None
) -> Path:
    """An array file with a row for each stored tile. Given `rows`, the others are not read and get NaN."""

    def build(folder: Path) -> None:
        stored = tiles.store.tiles
        with hardware.private_randomness():
            torch.manual_seed(0)
            values = extract_features(weights.encoder(), stored, hardware, f"Features of {title}", rows)
        if rows is not None:
            values, found = np.full((len(stored), values.shape[1]), np.nan, np.float32), values
            values[rows] = found
        np.save(folder / "features.npy", values)

    inputs = {
        "version": VERSION,
        "code": FEATURE_CODE,
        "weights": weights.outcome.content,
        "pretraining": weights.folder.name,
        "tiles": tiles.store.content,
        "rows": None if rows is None else digest(rows.tolist()),
        "hardware": hardware,
    }
    return cached("features", inputs, build) / "features.npy"


def probe(
    features: Path, tiles: Tiles, draws: Sequence[Draw], cs: Sequence[float], hardware: Hardware, title: str
) -> Evaluation:
    manifest = tiles.store.manifest

    def build(folder: Path) -> None:
        # The solver works in fp64, which Apple's GPUs lack.
        values = torch.from_numpy(np.load(features)).to("cuda" if hardware.device == "cuda" else "cpu")
        repeats, predicted = [], []
        with progress(f"Probing {title}", len(draws)) as advance:
            for draw in draws:
                fitted = fit_probe(values, manifest.labels, len(manifest.classes), draw, cs)
                probabilities = fitted.classifier.probabilities(values[draw.test]).cpu().numpy()
                test = score(manifest.labels[draw.test], probabilities) if len(draw.test) else {}
                repeats.append(Repeat(chosen={"c": fitted.c}, validation=fitted.validation_score, test=test))
                predicted.append(probabilities.argmax(axis=1))
                advance()
        scores = Scores(repeats=tuple(repeats), feature_spread=feature_spread(values[draws[0].fit]))
        (folder / "scores.json").write_text(json.dumps(scores.model_dump()))
        rows = np.concatenate([draw.test for draw in draws])
        groups = np.unique(manifest.groups, return_inverse=True)[1] - (not manifest.is_grouped)
        repeat = np.repeat(np.arange(len(draws)), [len(draw.test) for draw in draws])
        predictions = Predictions(
            repeat, rows, groups[rows], manifest.labels[rows], np.concatenate(predicted)
        )
        predictions.save(folder / "predictions.npz")

    inputs = {
        "version": VERSION,
        "code": PROBE_CODE,
        "features": features.parent.name,
        "data": manifest.fingerprint,
        "draws": fingerprint_of(draws),
        "cs": sorted(cs),
    }
    entry = cached("probe", inputs, build)
    scores = Scores.model_validate_json((entry / "scores.json").read_bytes())
    return Evaluation(scores, Predictions.load(entry / "predictions.npz"))
