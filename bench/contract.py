"""The test that every method must pass."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from bench.engine.method_spec import specify
from bench.errors import some
from bench.interfaces.method import Batch, Method, Setup, Stage, loss_scope
from bench.progress import note
from bench.readout import read_out
from bench.registry import METHODS
from bench.suites.suite import load_suite

CLASSES, STEPS = 2, 2


def check_method(
    method: str | type[Method],
    settings: Mapping[str, object] | None = None,
    *,
    suite: str = "demo",
    batch_size: int = 16,
) -> None:
    """Takes a few steps on generated tiles at the suite's sizes, and raises AssertionError at a breach.

    `method` is a class, a name or a Python file, and `settings` are keys of its Config.
    """
    kind, budget = METHODS.get(method), load_suite(suite)[1]
    config = specify(kind, budget, settings or {}).config
    classes = CLASSES if kind.supervised else 0
    setup = Setup(
        **dict(budget.architecture), tiles=4 * batch_size, classes=classes, batch_size=batch_size, steps=100
    )

    def build(seed: int) -> Method:
        torch.manual_seed(seed)
        return kind(config, setup)

    with torch.random.fork_rng(devices=[]):
        model, batch = build(0), _batch(setup, kind.supervised)
        untrained = _features(model, batch.tiles)
        weights = deepcopy(list(model.encoder().parameters()))
        for number, stage in enumerate(kind.stages):
            optimiser = _start(model, stage)
            _check_views(model, batch)
            for _ in range(STEPS):
                _step(model, optimiser, batch)
            if loss_scope(kind):
                _check_micro_batches(_restored(model, build(1), kind.stages[: number + 1]), batch)
            twin = build(1)
            for earlier in kind.stages[:number]:
                twin.start_stage(earlier)
            _check_resumes(model, optimiser, twin, _start(twin, stage), batch)
        if kind.stages:
            moved = not all(map(torch.equal, weights, model.encoder().parameters()))
            _require(moved, "training changed no weight of the encoder; hand out the network that trains")
        if kind.supervised:
            _check_uses_labels(model, batch)

        features, restored = _features(model, batch.tiles), build(2)
        restored.load_state_dict(model.state_dict())
        _require(
            _alike(features, _features(restored, batch.tiles)),
            "the state dict does not restore the features; make the encoder's networks in __init__",
        )
        alone = torch.cat(
            [_features(model, batch.tiles[:2]), _features(model, batch.tiles[2:].flip(0)).flip(0)]
        )
        _require(_alike(features, alone), "a tile's features depend on chance or on the rest of its batch")
        _require(bool((untrained != untrained[0]).any()), "all tiles get the same features")
    note(f"{kind.name} keeps the contract.")


def _require(holds: bool, breach: str) -> None:
    if not holds:
        raise AssertionError(f"The contract is broken: {breach}.")


def _alike(first: Tensor, second: Tensor) -> bool:
    """Up to rounding, measured against how much the tiles differ."""
    return bool((first - second).norm() <= 1e-2 * (first - first.mean(dim=0)).norm() + 1e-6 * first.norm())


def _batch(setup: Setup, labelled: bool) -> Batch:
    """Blobs of two stains. As in a run, only a supervised method gets labels."""
    amounts = F.interpolate(torch.rand(setup.batch_size, 2, 8, 8) ** 2, setup.tile_size, mode="bilinear")
    stains = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]]) + 0.1 * torch.rand(len(amounts), 2, 3)
    tiles = (255 * torch.einsum("bshw,bsc->bchw", -amounts, stains).exp()).to(torch.uint8).contiguous()
    indices = torch.arange(len(tiles))
    return Batch(tiles, indices, indices % CLASSES if labelled else None)


def _start(model: Method, stage: Stage) -> Optimizer:
    model.start_stage(stage)
    optimiser = model.optimiser()
    model.train()
    return optimiser


def _restored(model: Method, fresh: Method, stages: Sequence[Stage]) -> Method:
    for stage in stages:
        fresh.start_stage(stage)
    fresh.load_state_dict(model.state_dict())
    return fresh


def _step(model: Method, optimiser: Optimizer, batch: Batch) -> Tensor:
    losses = model(batch)
    for name, loss in losses.items():
        _require(loss.ndim == 0 and bool(loss.isfinite()), f"the loss '{name}' is not one finite number")
    total = torch.stack(list(losses.values())).sum()
    _require(total.requires_grad, "no gradient can flow from the losses")
    total.backward()

    stepped = {parameter for group in optimiser.param_groups for parameter in group["params"]}
    training = {name: value for name, value in model.named_parameters() if value.requires_grad}
    unreached = [name for name, value in training.items() if value.grad is None]
    _require(not unreached, f"no gradient reaches {some(unreached)}; freeze it with requires_grad_(False)")
    left_out = [name for name, value in training.items() if value not in stepped]
    _require(not left_out, f"a gradient reaches {some(left_out)}, which the optimiser does not hold")
    broken = [
        name for name, value in training.items() if value.grad is not None and not value.grad.isfinite().all()
    ]
    _require(not broken, f"the gradient of {some(broken)} is not finite")

    with torch.no_grad():
        model.before_step(optimiser, 0.5)
        optimiser.step()
        optimiser.zero_grad()
        model.after_step(0.5)
    return total.detach()


@torch.no_grad()
def _check_views(model: Method, batch: Batch) -> None:
    copies = batch._replace(tiles=batch.tiles[:1].expand_as(batch.tiles).clone())
    attempts = [model.views(copies) for _ in range(4)]
    for first, *others in zip(*attempts, strict=True):
        random = not all(torch.equal(first, other) for other in others)
        shared = all(torch.allclose(view, view[:1], atol=1e-5) for view in (first, *others))
        _require(not (random and shared), "all tiles of a batch share one augmentation; draw for each tile")


@torch.no_grad()
def _check_micro_batches(model: Method, batch: Batch) -> None:
    views = model.views(batch)
    _require(all(len(view) == len(batch.tiles) for view in views), "a view lacks one row for each tile")
    if loss_scope(type(model)) != "per tile":
        return

    def total(rows: slice) -> Tensor:
        micro_batch = Batch._make(None if field is None else field[rows] for field in batch)
        losses = model(micro_batch, [view[rows] for view in views])
        return len(micro_batch.tiles) * torch.stack(list(losses.values()))

    model.eval()  # without dropout and the batch's statistics
    _require(
        torch.allclose(total(slice(None)), total(slice(0, 3)) + total(slice(3, None)), rtol=1e-4, atol=1e-5),
        "it is marked per_tile, and the losses of micro-batches do not add up to the batch's; "
        "draw masks in views(), and use @bench.gathering if tiles are compared with each other",
    )


def _check_resumes(model: Method, optimiser: Optimizer, twin: Method, its: Optimizer, batch: Batch) -> None:
    state = model.state_dict()
    foreign = [name for name, value in state.items() if not isinstance(value, Tensor)]
    _require(not foreign, f"{some(foreign)} in the state dict is no tensor")
    twin.load_state_dict(deepcopy(state))
    its.load_state_dict(deepcopy(optimiser.state_dict()))
    losses = []
    for method, its_optimiser in ((model, optimiser), (twin, its)):
        torch.manual_seed(3)
        losses.append(torch.stack([_step(method, its_optimiser, batch) for _ in range(STEPS)]))
    _require(
        torch.allclose(losses[0], losses[1], rtol=1e-5, atol=1e-7),
        "a copy restored from the state dict goes on differently; "
        "keep banks, queues and counters in persistent buffers, and draw from torch's global generator",
    )


def _check_uses_labels(model: Method, batch: Batch) -> None:
    assert batch.labels is not None
    losses = []
    for labels in (batch.labels, (batch.labels + 1) % CLASSES):
        torch.manual_seed(4)
        with torch.no_grad():
            losses.append(torch.stack(list(model(batch._replace(labels=labels)).values())))
    _require(
        not torch.equal(losses[0], losses[1]), "it is marked supervised, and its losses ignore the labels"
    )


@torch.no_grad()
def _features(model: Method, tiles: Tensor) -> Tensor:
    features: Tensor = read_out(model.encoder(), model.setup)(tiles)
    model.train()
    _require(
        features.ndim == 2 and len(features) == len(tiles), "the encoder does not give (tiles, features)"
    )
    _require(bool(features.isfinite().all()), "the features are not finite")
    return features
