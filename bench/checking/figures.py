"""The figures of a short run that would move if a method's behaviour changed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from bench.engine.pretraining import Weights
from bench.engine.study import Study
from bench.evaluation.features import extract_features
from bench.results.record import RANKED_BY, Metric

Figure = float | tuple[float, ...]
DIRECTIONS = 8


def figures_of(study: Study) -> dict[str, Figure]:
    """By names that start with their kind."""
    [source], [target] = study.sources, study.targets
    model = study.pretrain(source)
    figures: dict[str, Figure] = dict(_losses(model.weights))
    features = extract_features(model.weights.encoder(), target.store.tiles, "cpu", None)
    if source:
        untrained = replace(study.plan, suite=study.plan.suite.model_copy(update={"epochs": 0}))
        start = replace(study, plan=untrained).pretrain(source).weights
        figures |= _movements(start, model.weights)
        features -= extract_features(start.encoder(), target.store.tiles, "cpu", None)
    # What training changed, and not the features themselves, which a few steps hardly turn.
    random = np.random.RandomState(0)
    rows, columns = (random.standard_normal((size, DIRECTIONS)) for size in features.shape)
    figures["features: sketch"] = tuple(map(float, (rows * (features @ columns)).mean(axis=0)))
    repeats = study.probe(model, target).scores.repeats
    for name in (RANKED_BY, "auc"):
        figures[f"score: {name}"] = Metric.of([repeat.test[name] for repeat in repeats]).mean or 0
    return figures


def _losses(weights: Weights) -> Iterator[tuple[str, float]]:
    for entry in weights.log:
        yield from (
            (f"loss: {name} by step {entry['step']}", value) for name, value in entry["losses"].items()
        )


def _movements(start: Weights, end: Weights) -> dict[str, float]:
    """How far each part of the method went: its weights, and apart from them its banks and statistics."""
    before, after = start.load().state_dict(), end.load()
    parameters, squares = dict(after.named_parameters(remove_duplicate=False)), defaultdict[str, float](float)
    for key, tensor in after.state_dict().items():
        if tensor.is_floating_point():
            origin = before[key] if key in before and before[key].shape == tensor.shape else torch.tensor(0)
            part = f"{'weights' if key in parameters else 'buffers'} of {key.partition('.')[0]}"
            squares[part] += (tensor.double() - origin).square().sum().item()
    return {f"movement: {part}": total**0.5 for part, total in squares.items()}
