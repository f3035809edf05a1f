"""One optimiser step on one batch, however that is divided."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.errors import BenchError
from bench.interfaces.method import Batch, Method, loss_scope
from bench.progress import note
from bench.training.batch_norm import has_batch_norm
from bench.training.continued import Guard
from bench.training.hardware import Hardware, tf32
from bench.training.sharing import Collector, local_batch, processes, rank

if TYPE_CHECKING:
    from lightning_fabric import Fabric


def accumulates(method: Method) -> bool:
    """Whether the gradients of micro-batches add up to the batch's."""
    return loss_scope(type(method)) == "per tile" and not has_batch_norm(method)


class TrainStep:
    """Trains the method's present stage.

    Every process makes the views of the whole batch and takes its own rows of them, so that a run is the
    same, up to rounding and dropout, with any number of devices and micro-batches.
    """

    def __init__(self, method: Method, fabric: "Fabric", hardware: Hardware) -> None:
        self.method, self.fabric = method, fabric
        self.optimiser = method.optimiser()
        init = method.setup.init
        self.guard = Guard(method, self.optimiser, init.continued) if init else None
        self.peak_lrs = [group["lr"] for group in self.optimiser.param_groups]
        self.model, self.scaling_optimiser = fabric.setup(method, self.optimiser)
        self.local_size = method.setup.batch_size // processes()
        self.micro_batches = min(hardware.accumulate, self.local_size) if accumulates(method) else 1

    def __call__(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """This process's losses. Nothing in it waits for the device."""
        for group, peak in zip(self.optimiser.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak * self.method.schedule(progress)
        if self.guard:
            self.guard.before_forward(progress)
        with torch.no_grad():
            views = self.method.views(batch)
        with tf32(allowed=True):
            while (losses := self._gradients(batch, views)) is None:
                self._halve_micro_batches()
        if scaler := getattr(self.fabric.strategy.precision, "scaler", None):
            scaler.unscale_(self.optimiser)
        with torch.no_grad():
            self.method.before_step(self.optimiser, progress)
        self.scaling_optimiser.step()
        self.scaling_optimiser.zero_grad()
        with torch.no_grad():
            self.method.after_step(progress)
        return losses

    def _gradients(self, batch: Batch, views: Sequence[Tensor]) -> dict[str, Tensor] | None:
        """`None` if the device ran out of memory and smaller micro-batches may fit."""
        totals: dict[str, Tensor] = {}
        try:
            for number, (micro_batch, seen) in enumerate(self._split(batch, views), start=1):
                weight = len(micro_batch.tiles) * processes() / len(batch.tiles)
                with self.fabric.no_backward_sync(self.model, enabled=number < self.micro_batches):
                    losses = self.model(micro_batch, seen)
                    self.fabric.backward(weight * torch.stack(list(losses.values())).sum())
                totals = {name: totals.get(name, 0) + weight * loss.detach() for name, loss in losses.items()}
        except torch.OutOfMemoryError:
            # One process cannot take a step again while the others wait for its gradients.
            if processes() > 1 or not accumulates(self.method) or self.micro_batches == self.local_size:
                raise
            return None
        return totals

    def _split(self, batch: Batch, views: Sequence[Tensor]) -> list[tuple[Batch, Sequence[Tensor]]]:
        if processes() == self.micro_batches == 1:
            return [(batch, views)]
        if any(len(view) != len(batch.tiles) for view in views):
            raise BenchError("A batch can be divided only if each of its views has one row for each tile.")
        if rank():  # or all processes would drop the same paths
            torch.manual_seed(torch.initial_seed() + rank())

        def pick(rows: Tensor, number: int) -> Tensor:
            return local_batch(rows).tensor_split(self.micro_batches)[number]

        return [
            (
                Batch._make(None if rows is None else pick(rows, number) for rows in batch),
                [pick(view, number) for view in views],
            )
            for number in range(self.micro_batches)
        ]

    def _halve_micro_batches(self) -> None:
        self.micro_batches = min(2 * self.micro_batches, self.local_size)
        self.optimiser.zero_grad()
        for module in self.method.modules():
            if isinstance(module, Collector):
                module.micro_batches.clear()
        note(f"The GPU is out of memory; each batch now goes through in {self.micro_batches} micro-batches.")


def out_of_memory(method: Method, hardware: Hardware) -> BenchError:
    size = method.setup.batch_size
    if accumulates(method) and processes() > 1:
        hint = f"Use --accumulate {2 * hardware.accumulate}"
    elif loss_scope(type(method)):
        hint = "Use a larger GPU or, to pretrain, more --devices"
    else:
        hint = "Use a larger GPU"
    return BenchError(
        f"The GPU is out of memory at a batch of {size}. {hint}, which keeps the scores comparable, or "
        f"--set batch_size={max(2, size // 2)}, which makes a board of its own."
    )
