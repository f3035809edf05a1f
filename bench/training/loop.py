"""The training loop that every method runs in."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bench.interfaces.method import Method, Stage
from bench.progress import note, progress
from bench.training.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from bench.training.feed import Feed, to_device
from bench.training.hardware import Hardware
from bench.training.spread import feature_spread

if TYPE_CHECKING:
    from lightning_fabric import Fabric

STEPS_BETWEEN_LOGS = 20
SECONDS_BETWEEN_CHECKPOINTS = 60.0
TILES_FOR_SPREAD = 128
INITIALISATION, STAGE, STEP = range(3)


class Diverged(Exception):
    """A loss or a weight is no longer finite."""


@dataclass
class History:
    seconds: float = 0.0
    log: list[dict[str, Any]] = field(default_factory=list)
    """Every few steps: the rate and mean losses; at the end of an epoch also the feature spread."""


def reseed(seed: int, purpose: int = INITIALISATION, number: int = 0) -> None:
    """Each step has its own seed: a resumed run repeats the draws, and related methods see the same views."""
    torch.manual_seed(int(np.random.SeedSequence([seed, purpose, number]).generate_state(1)[0]))


def stage_steps(stages: Sequence[Stage], steps: int) -> Iterator[tuple[Stage, range]]:
    """Divides the steps by the stages' shares, leaving each at least one."""
    ends = np.cumsum([stage.share for stage in stages])
    start = 0
    for number, (stage, end) in enumerate(zip(stages, ends / ends[-1], strict=True), start=1):
        stop = min(max(round(float(end) * steps), start + 1), steps - (len(stages) - number))
        yield stage, range(start, stop)
        start = stop


def train(method: Method, feed: Feed, hardware: Hardware, seed: int, checkpoint: Path, title: str) -> History:
    """Runs `method.setup.steps` steps, going on from `checkpoint` if it exists and saving there meanwhile."""
    fabric = _fabric(hardware)
    method.to(fabric.device)
    saved = load_checkpoint(checkpoint)
    done, history = (saved.step, History(saved.seconds, saved.log)) if saved else (0, History())
    if saved:
        note(f"{title}: resuming after step {done:,} of {method.setup.steps:,}")
    clock = time.monotonic()

    with hardware.tuned_for_training(), progress(title, method.setup.steps, done) as advance:
        for stage, steps in stage_steps(method.stages, method.setup.steps):
            reseed(seed, STAGE, steps.start)
            method.start_stage(stage)
            optimiser = method.optimiser()
            peaks = [group["lr"] for group in optimiser.param_groups]
            model, stepper = fabric.setup(method, optimiser)
            if saved and done - 1 in steps:
                method.load_state_dict(saved.method)
                optimiser.load_state_dict(saved.optimiser)
                fabric.strategy.precision.load_state_dict(saved.scaler)
            method.train()

            window: list[Mapping[str, Tensor]] = []  # read now and then, since reading waits for the device
            remaining = range(max(done, steps.start), steps.stop)
            for step, batch in zip(remaining, feed.batches(remaining, seed, fabric.device), strict=True):
                reseed(seed, STEP, step)
                fraction = (step - steps.start + 0.5) / len(steps)
                for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                    group["lr"] = peak * method.schedule(fraction)
                losses = model(batch)
                fabric.backward(torch.stack(list(losses.values())).sum())
                if scaler := getattr(fabric.strategy.precision, "scaler", None):
                    scaler.unscale_(optimiser)
                with torch.no_grad():
                    method.before_step(optimiser, fraction)
                stepper.step()
                stepper.zero_grad()
                with torch.no_grad():
                    method.after_step(fraction)
                window.append({name: loss.detach() for name, loss in losses.items()})

                done = step + 1
                epoch_ends = done % feed.steps_per_epoch == 0 or done == steps.stop
                if not epoch_ends and done % STEPS_BETWEEN_LOGS:
                    advance()
                    continue
                means = _mean_losses(window, done)
                window.clear()
                entry = {"step": done, "stage": stage.name, "rate": optimiser.param_groups[0]["lr"]}
                spread = {"spread": _spread(method, feed, hardware)} if epoch_ends else {}
                history.log.append(entry | {"losses": means} | spread)
                advance(status=" ".join(f"{name} {value:.3f}" for name, value in means.items()))
                if (now := time.monotonic()) - clock >= SECONDS_BETWEEN_CHECKPOINTS:
                    history.seconds, clock = history.seconds + now - clock, now
                    state = _finite_state(method, done), optimiser.state_dict()
                    scale = fabric.strategy.precision.state_dict()
                    save_checkpoint(checkpoint, Checkpoint(done, history.seconds, history.log, *state, scale))
        _finite_state(method, done)
    history.seconds += time.monotonic() - clock
    return history


def _fabric(hardware: Hardware) -> "Fabric":
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import MixedPrecision, Precision
    from lightning_fabric.plugins.environments.lightning import LightningEnvironment

    precision = Precision()
    if hardware.precision != "fp32":
        precision = MixedPrecision(
            "bf16-mixed" if hardware.precision == "bf16" else "16-mixed", hardware.device
        )
    # Named, or Fabric would take a surrounding SLURM or MPI job for a request to run in several processes.
    return Fabric(accelerator=hardware.device, devices=1, plugins=[precision, LightningEnvironment()])


def _mean_losses(window: Sequence[Mapping[str, Tensor]], step: int) -> dict[str, float]:
    means = {name: torch.stack([losses[name] for losses in window]).mean().item() for name in window[0]}
    for name, value in means.items():
        if not math.isfinite(value):
            raise Diverged(f"the {name} loss became {value} by step {step:,}")
    return means


def _finite_state(method: Method, step: int) -> dict[str, Tensor]:
    state = method.state_dict()
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise Diverged(f"{name} is not finite after step {step:,}")
    return state


@torch.no_grad()
def _spread(method: Method, feed: Feed, hardware: Hardware) -> float:
    tiles = to_device(feed.store.tiles[feed.rows[:TILES_FOR_SPREAD]], torch.device(hardware.device))
    encoder = method.encoder().to(tiles.device).eval()
    with hardware.autocast():
        features = torch.cat([encoder(part) for part in tiles.split(feed.batch_size)])
    method.train()
    return feature_spread(features)
