"""The metrics of a short run that would move if a method's behaviour changed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from bench.engine.study import Study
from bench.evaluation.features import extract_features
from bench.evaluation.logistic import fit_path
from bench.evaluation.metrics import score
from bench.interfaces.method import Method
from bench.results.record import RANKED_BY
from bench.steps.pretrain import Pretrain, Weights
from bench.steps.splits import Splits
from bench.suites.overrides import flat

Value = float | tuple[float, ...]
DIRECTIONS = 8
PROBE_C = 0.01
SCHEDULE_POINTS = 100


def metrics_of(study: Study) -> dict[str, Value]:
    """By names that start with their kind."""
    [source], [target], context = study.sources, study.targets, study.context
    model, tiles = study.pretrain(source), context.get(target.store).tiles
    steps: list[dict[str, float]] = []
    with register_optimizer_step_pre_hook(lambda optimiser, *_: steps.append(_hyperparameters(optimiser))):
        weights = context.get(model.step)
    metrics: dict[str, Value] = {}
    for entry in weights.log:
        metrics |= {f"loss: {name} by step {entry['step']}": value for name, value in entry["losses"].items()}
    defaults = _numbers(dict(flat(study.spec.method.Config().model_dump())))
    metrics |= {f"setting: {key}": value for key, value in defaults.items()}
    features = extract_features(weights.encoder(), tiles, "cpu", None)
    metrics |= _scores(torch.from_numpy(features), context.get(target.folds[0]))
    if isinstance(model.step, Pretrain):
        start = context.get(replace(model.step, config=study.spec.config, epochs=0, lr=None))
        metrics |= _movements(start, weights)
        # A few small steps hardly show a weight decay or a schedule, so those are read directly.
        metrics |= _by_step(steps[-weights.steps :])  # the search's trial came first
        metrics |= _schedules(start.load())
        features -= extract_features(start.encoder(), tiles, "cpu", None)
    # What training changed, and not the features themselves, which a few steps hardly turn.
    random = np.random.RandomState(0)
    rows, columns = (random.standard_normal((size, DIRECTIONS)) for size in features.shape)
    metrics["features: sketch"] = tuple(map(float, (rows * (features @ columns)).mean(axis=0)))
    return metrics


def _scores(features: Tensor, splits: Splits) -> dict[str, Value]:
    """Of a probe that no protocol's version changes, since users' references hold its scores."""
    labels, repeats = splits.manifest.labels, []
    for split in splits.folds:
        known = torch.from_numpy(labels[split.train])
        [probe] = fit_path(
            features[split.train], known, len(splits.manifest.classes), [PROBE_C], balanced=False
        )
        repeats.append(score(labels[split.test], probe.probabilities(features[split.test]).numpy()))
    return {f"score: {name}": fmean(one[name] or 0 for one in repeats) for name in (RANKED_BY, "auc")}


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """A sequence, such as Adam's betas, gives one for each item."""
    numbers: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, tuple | list):
            numbers |= _numbers({f"{key}[{place}]": item for place, item in enumerate(value)})
        elif isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            numbers[key] = float(value)
    return numbers


def _hyperparameters(optimiser: Optimizer) -> dict[str, float]:
    """Means over its tensors: the order of the groups does not matter, but which tensors are decayed does."""
    means, tensors = defaultdict[str, float](float), sum(len(g["params"]) for g in optimiser.param_groups)
    for group in optimiser.param_groups:
        held = {key: value for key, value in group.items() if key != "params" and not isinstance(value, bool)}
        for key, value in _numbers(held).items():
            means[key] += value * len(group["params"]) / tensors
    return means


def _by_step(steps: Sequence[Mapping[str, float]]) -> dict[str, Value]:
    keys = sorted({key for step in steps for key in step})
    return {f"optimiser: {key}": tuple(step.get(key, 0) for step in steps) for key in keys}


def _schedules(model: Method) -> dict[str, Value]:
    metrics: dict[str, Value] = {}
    for stage in model.stages:
        model.start_stage(stage)
        model.optimiser()  # as in training, where a schedule may rely on it
        points = ((point + 0.5) / SCHEDULE_POINTS for point in range(SCHEDULE_POINTS))
        metrics[f"schedule: {stage.name}"] = tuple(float(model.schedule(progress)) for progress in points)
    return metrics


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
