"""The training loop that every method runs in."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.optim import Optimizer

from bench.errors import BenchError, Diverged, some
from bench.interfaces.method import Method, Stage
from bench.progress import note, progress
from bench.training.batch_norm import has_batch_norm, share_batch_norm
from bench.training.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from bench.training.footprint import fitting, is_large
from bench.training.hardware import Hardware, memory_of
from bench.training.loader import Loader, to_device
from bench.training.pointwise import linear_as_convolution
from bench.training.recompute import recomputing
from bench.training.sharing import differing_state, mean_over_processes, processes, rank, whole_batch
from bench.training.spread import feature_spread
from bench.training.step import TrainStep, accumulates, out_of_memory
from bench.training.taps import without_idle_taps

if TYPE_CHECKING:
    from lightning_fabric import Fabric

STEPS_BETWEEN_LOGS = 20
SECONDS_BETWEEN_CHECKPOINTS = 60.0
LONGEST_GAP = 10
"""A checkpoint that takes n seconds to write is followed by n times that gap, and at most so many times."""
TILES_FOR_SPREAD = 128
INITIALISATION, STAGE, STEP = range(3)
Report = Callable[[Sequence[Mapping[str, Any]]], None]


class History(BaseModel):
    seconds: float = 0.0
    log: list[dict[str, Any]] = []
    """Every few steps: the learning rate and mean losses; at the end of an epoch also the feature spread."""

    @property
    def final_loss(self) -> float:
        """The mean over the last twentieth of the run."""
        return fmean(sum(entry["losses"].values()) for entry in self.log[-math.ceil(len(self.log) / 20) :])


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


def train(
    method: Method,
    loader: Loader,
    hardware: Hardware,
    seed: int,
    checkpoint: Path,
    title: str,
    fabric: "Fabric | None" = None,
    report: Report | None = None,
    after_epoch: Callable[[int], None] | None = None,
) -> History:
    """Runs `method.setup.steps` steps, going on from `checkpoint` if it exists and saving there meanwhile.

    Processes that share the batches all call it, with the `fabric` that joins them. `report` is given the log
    whenever a checkpoint has been saved.
    """
    from bench.training.fabric import fabric_for

    fabric = fabric or fabric_for(hardware)
    hardware, recomputes = _within_memory(method, hardware, loader.store.side, fabric.device, title)
    run = _Run(method, loader, hardware, seed, checkpoint, fabric, report)
    if run.done and not rank():
        note(f"{title}: resuming after step {run.done:,} of {method.setup.steps:,}")
    if hardware.accumulate > 1 and not accumulates(method) and not rank():
        note(f"{title}: micro-batches would change the method, so each batch goes through whole.")
    if processes() > 1:
        share_batch_norm(method)
    try:
        method.to(run.fabric.device)
        with (
            hardware.tuned_for_training(),
            recomputing(method) if recomputes else nullcontext(),
            without_idle_taps(method),
            linear_as_convolution(method) if hardware.mkl_is_slow else nullcontext(),
            _compiled(method, hardware),
            progress(title, method.setup.steps, run.done, quiet=rank() > 0) as advance,
        ):
            for stage, steps in stage_steps(method.stages, method.setup.steps):
                run.train_stage(stage, steps, advance, after_epoch)
    except torch.OutOfMemoryError:
        raise out_of_memory(method, hardware) from None
    run.count_time()
    return run.history


class _Run:
    def __init__(
        self,
        method: Method,
        loader: Loader,
        hardware: Hardware,
        seed: int,
        checkpoint: Path,
        fabric: "Fabric",
        report: Report | None,
    ) -> None:
        self.method, self.loader, self.hardware, self.seed = method, loader, hardware, seed
        self.checkpoint, self.fabric, self.report = checkpoint, fabric, report
        self.saved = saved = load_checkpoint(checkpoint)
        self.done = saved.step if saved else 0
        self.history = History(seconds=saved.seconds, log=saved.log) if saved else History()
        self.clock = time.monotonic()
        self.save_at = self.clock + SECONDS_BETWEEN_CHECKPOINTS

    def train_stage(
        self,
        stage: Stage,
        steps: range,
        advance: Callable[..., None],
        after_epoch: Callable[[int], None] | None,
    ) -> None:
        method, loader = self.method, self.loader
        reseed(self.seed, STAGE, steps.start)
        method.start_stage(stage)
        take_step = TrainStep(method, self.fabric, self.hardware)
        if self.saved and self.done - 1 in steps:
            method.load_state_dict(self.saved.method)
            take_step.optimiser.load_state_dict(self.saved.optimiser)
            self.fabric.strategy.precision.load_state_dict(self.saved.scaler)
            self.saved = None
        method.train()

        window: list[Mapping[str, Tensor]] = []  # read now and then, since reading waits for the device
        remaining = range(max(self.done, steps.start), steps.stop)
        for step, batch in zip(
            remaining, loader.batches(remaining, self.seed, self.fabric.device), strict=True
        ):
            reseed(self.seed, STEP, step)
            window.append(take_step(batch, (step - steps.start + 0.5) / len(steps)))
            self.done = done = step + 1
            epoch_ends = done % loader.steps_per_epoch == 0 or done == steps.stop
            if not epoch_ends and done % STEPS_BETWEEN_LOGS:
                advance()
                continue
            means = _mean_losses(window, done)
            window.clear()
            entry = {"step": done, "stage": stage.name, "rate": take_step.optimiser.param_groups[0]["lr"]}
            spread = {"spread": _spread(method, loader, self.hardware)} if epoch_ends else {}
            self.history.log.append(entry | {"losses": means} | spread)
            advance(status=" ".join(f"{name} {value:.3f}" for name, value in means.items()))
            if done == steps.stop or done <= steps.start + STEPS_BETWEEN_LOGS:
                self._check_state()
            if after_epoch and done % loader.steps_per_epoch == 0:
                after_epoch(done // loader.steps_per_epoch)
            if time.monotonic() >= self.save_at and not rank():
                self._save(take_step.optimiser)

    def count_time(self) -> None:
        now = time.monotonic()
        self.history.seconds, self.clock = self.history.seconds + now - self.clock, now

    def _check_state(self) -> None:
        _finite_state(self.method, self.done)
        if processes() > 1 and (differing := differing_state(self.method, self.fabric.device)):
            raise BenchError(
                f"{some(differing)} came to differ between the processes. Update it from the whole batch, "
                "with the help of bench.training.sharing, or use one device."
            )

    def _save(self, optimiser: Optimizer) -> None:
        self.count_time()
        checkpoint = Checkpoint(
            step=self.done,
            seconds=self.history.seconds,
            log=self.history.log,
            method=_finite_state(self.method, self.done),
            optimiser=optimiser.state_dict(),
            scaler=self.fabric.strategy.precision.state_dict(),
        )
        save_checkpoint(self.checkpoint, checkpoint)
        if self.report:
            self.report(self.history.log)
        took = time.monotonic() - self.clock
        self.save_at = self.clock + SECONDS_BETWEEN_CHECKPOINTS * min(max(1, took), LONGEST_GAP)


def _within_memory(
    method: Method, hardware: Hardware, side: int, device: torch.device, title: str
) -> tuple[Hardware, bool]:
    """With the micro-batches that fit, and whether blocks must be run again for their gradients."""
    counted = replace(hardware, device=hardware.device.replace("mps", "cpu"), devices=processes())
    if not is_large(method.setup.batch_size, max(side, method.setup.tile_size)):
        return hardware, False
    if not (memory := memory_of(counted)):
        return hardware, False
    smallest = int(whole_batch(torch.tensor([memory], device=device)).min())  # all must decide alike
    try:
        way = fitting(method, counted, side, smallest)
    except Exception:  # a plug-in need not be countable
        return hardware, False
    if way.recomputes:
        if not rank():
            note(f"{title}: to fit the memory, each block runs again for its gradients, uncompiled.")
        return replace(hardware, compile="off"), True
    if way.micro_batches > hardware.accumulate and not rank():
        note(f"{title}: to fit the memory, each batch goes through in {way.micro_batches} micro-batches.")
    return replace(hardware, accumulate=max(hardware.accumulate, way.micro_batches)), False


@contextmanager
def _compiled(method: Method, hardware: Hardware) -> Iterator[None]:
    """The losses alone: views are a small part of a step, and their shapes depend on what is drawn."""
    if not hardware.compiles(method.setup.steps, is_convolutional=has_batch_norm(method)):
        yield
        return
    torch.compiler.reset()  # all methods share `forward`, and torch compiles a function only eight times
    method.compile(dynamic=False)
    with (
        # Unless it was asked for, what cannot be compiled, as without a C++ compiler, runs as it is.
        torch._dynamo.config.patch(suppress_errors=hardware.compile == "auto"),
        # Or the gradients of the losses in fp32 would be rounded to 16 bits.
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        yield


def _mean_losses(window: Sequence[Mapping[str, Tensor]], step: int) -> dict[str, float]:
    local = {name: torch.stack([losses[name] for losses in window]).mean() for name in window[0]}
    means = {name: mean_over_processes(value).item() for name, value in local.items()}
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
def _spread(method: Method, loader: Loader, hardware: Hardware) -> float:
    tiles = to_device(loader.store.tiles[loader.rows[:TILES_FOR_SPREAD]], torch.device(hardware.device))
    encoder = method.encoder().to(tiles.device).eval()
    with hardware.autocast():
        features = torch.cat([encoder(chunk) for chunk in tiles.split(max(1, loader.batch_size // 4))])
    method.train()
    return feature_spread(features)
