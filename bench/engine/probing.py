"""The feature step, and the two evaluations of frozen features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from bench.cache import cached, digest
from bench.codehash import code_digest
from bench.engine.data import Tiles, fingerprint_of
from bench.engine.pretraining import Weights
from bench.engine.scoring import Answers, Evaluation
from bench.evaluation.features import extract_features
from bench.evaluation.knn import classify_by_neighbours
from bench.evaluation.logistic import Classifier
from bench.evaluation.probe import fit_probe
from bench.evaluation.recipes import KnnRecipe
from bench.progress import progress
from bench.storage import buffered
from bench.tiles.manifest import Rows
from bench.tiles.splits import Split
from bench.training.hardware import Hardware
from bench.training.spread import feature_spread

VERSION = 1
"""Of these steps. Raise it with any change in this file that can move a score."""
FEATURE_CODE = code_digest(extract_features)
PROBE_CODE = code_digest(fit_probe, feature_spread, Evaluation)
KNN_CODE = code_digest(classify_by_neighbours, feature_spread, Evaluation)


def features(
    weights: Weights,
    tiles: Tiles,
    hardware: Hardware,
    title: str,
    rows: Rows | None = None,
    precision: str = "fp32",
) -> Path:
    """An array file with a row for each stored tile. Given `rows`, the others are not read and get NaN."""

    def build(folder: Path) -> None:
        stored = tiles.store.tiles
        with hardware.private_randomness():
            torch.manual_seed(0)
            values = extract_features(
                weights.encoder(), stored, hardware.device, f"Features of {title}", rows, precision=precision
            )
        if rows is not None:
            values, found = np.full((len(stored), values.shape[1]), np.nan, np.float32), values
            values[rows] = found
        with buffered(folder / "features.npy") as file:
            np.save(file, values)

    inputs = {
        "version": VERSION,
        "code": FEATURE_CODE,
        "weights": weights.outcome.content,
        "pretraining": weights.key,
        "tiles": tiles.store.content,
        "rows": None if rows is None else digest(rows.tolist()),
        "device": hardware.device,
        "precision": precision,
    }
    return cached("features", inputs, build, subject=title) / "features.npy"


def probe(
    features: Path, tiles: Tiles, splits: Sequence[Split], cs: Sequence[float], hardware: Hardware, title: str
) -> Evaluation:
    manifest = tiles.store.manifest

    def build(folder: Path) -> None:
        values, answers, classifiers = _loaded(features, hardware), [], []
        with progress(f"Probing {title}", len(splits)) as advance:
            for split in splits:
                fitted = fit_probe(values, manifest.labels, len(manifest.classes), split, cs)
                probabilities = fitted.classifier.probabilities(values[split.test]).cpu().numpy()
                answers.append(Answers(split.test, probabilities, {"c": fitted.c}, fitted.validation_score))
                classifiers.append(fitted.classifier)
                advance()
        Evaluation.of("probe", manifest, answers, feature_spread(values[splits[0].train])).save(folder)
        stacks = {
            part: torch.stack([getattr(c, part) for c in classifiers]).cpu() for part in ("weight", "bias")
        }
        (folder / "classifiers.safetensors").write_bytes(save(stacks))

    inputs = _inputs(features, tiles, splits) | {"code": PROBE_CODE, "cs": sorted(cs)}
    return Evaluation.load(cached("probe", inputs, build, subject=title))


def classifiers_of(probed: Evaluation) -> list[Classifier]:
    """One for each repeat."""
    assert probed.folder
    stacks = load_file(probed.folder / "classifiers.safetensors")
    return list(map(Classifier, stacks["weight"], stacks["bias"]))


def neighbours(
    features: Path, tiles: Tiles, splits: Sequence[Split], recipe: KnnRecipe, hardware: Hardware, title: str
) -> Evaluation:
    manifest = tiles.store.manifest

    def build(folder: Path) -> None:
        values, answers = _loaded(features, hardware), []
        with progress(f"Neighbours of {title}", len(splits)) as advance:
            for split in splits:
                found = classify_by_neighbours(values, manifest.labels, len(manifest.classes), split, recipe)
                answers.append(
                    Answers(split.test, found.probabilities, {"k": found.k}, found.validation_score)
                )
                advance()
        Evaluation.of("knn", manifest, answers, feature_spread(values[splits[0].train])).save(folder)

    inputs = _inputs(features, tiles, splits) | {"code": KNN_CODE, "recipe": recipe}
    return Evaluation.load(cached("knn", inputs, build, subject=title))


def _loaded(features: Path, hardware: Hardware) -> Tensor:
    """Both evaluations work in fp64, which Apple's GPUs lack."""
    return torch.from_numpy(np.load(features)).to("cuda" if hardware.device == "cuda" else "cpu")


def _inputs(features: Path, tiles: Tiles, splits: Sequence[Split]) -> dict[str, object]:
    data = {"data": tiles.store.manifest.fingerprint, "splits": fingerprint_of(splits)}
    return {"version": VERSION, "features": features.parent.name, **data}
