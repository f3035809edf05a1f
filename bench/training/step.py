"""One optimiser step on one batch, however that is divided."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.errors import BenchError
from bench.interfaces.method import Batch, Method, division_of
from bench.progress import note
from bench.training.batch_norm import has_batch_norm
from bench.training.hardware import Hardware, tf32
from bench.training.sharing import Collector, own_share, processes, rank

if TYPE_CHECKING:
    from lightning_fabric import Fabric


def accumulates(method: Method) -> bool:
    """Whether the gradients of a batch's parts add up to the batch's."""
    return division_of(type(method)) == "per tile" and not has_batch_norm(method)


class TrainStep:
    """Trains the method's present stage.

    Every process makes the views of the whole batch and takes its own share of them, so that a run is the
    same, up to rounding and dropout, on any number of devices and in any number of parts.
    """

    def __init__(self, method: Method, fabric: "Fabric", hardware: Hardware) -> None:
        self.method, self.fabric = method, fabric
        self.optimiser = method.optimiser()
        self.peaks = [group["lr"] for group in self.optimiser.param_groups]
        self.model, self.scaling_optimiser = fabric.setup(method, self.optimiser)
        self.share = method.setup.batch_size // processes()
        self.parts = min(hardware.accumulate, self.share) if accumulates(method) else 1

    def __call__(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """This process's losses. Nothing in it waits for the device."""
        for group, peak in zip(self.optimiser.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.method.schedule(progress)
        with torch.no_grad():
            views = self.method.views(batch)
        with tf32(allowed=True):
            while (losses := self._gradients(batch, views)) is None:
                self._halve_parts()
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
        """`None` if the device ran out of memory and smaller parts may fit."""
        totals: dict[str, Tensor] = {}
        try:
            for number, (part, seen) in enumerate(self._divided(batch, views), start=1):
                weight = len(part.tiles) * processes() / len(batch.tiles)
                with self.fabric.no_backward_sync(self.model, enabled=number < self.parts):
                    losses = self.model(part, seen)
                    self.fabric.backward(weight * torch.stack(list(losses.values())).sum())
                totals = {name: totals.get(name, 0) + weight * loss.detach() for name, loss in losses.items()}
        except torch.OutOfMemoryError:
            # One process cannot take a step again while the others wait for its gradients.
            if processes() > 1 or not accumulates(self.method) or self.parts == self.share:
                raise
            return None
        return totals

    def _divided(self, batch: Batch, views: Sequence[Tensor]) -> list[tuple[Batch, Sequence[Tensor]]]:
        if processes() == self.parts == 1:
            return [(batch, views)]
        if any(len(view) != len(batch.tiles) for view in views):
            raise BenchError("A batch can be divided only if each of its views has one row for each tile.")
        if rank():  # or all processes would drop the same paths
            torch.manual_seed(torch.initial_seed() + rank())

        def part(rows: Tensor, number: int) -> Tensor:
            return own_share(rows).tensor_split(self.parts)[number]

        return [
            (
                Batch._make(None if rows is None else part(rows, number) for rows in batch),
                [part(view, number) for view in views],
            )
            for number in range(self.parts)
        ]

    def _halve_parts(self) -> None:
        self.parts = min(2 * self.parts, self.share)
        self.optimiser.zero_grad()
        for module in self.method.modules():
            if isinstance(module, Collector):
                module.parts.clear()
        note(f"The GPU is out of memory; each batch now goes through in {self.parts} parts.")


def out_of_memory(method: Method, hardware: Hardware) -> BenchError:
    size = method.setup.batch_size
    cure = "Use a larger GPU" + " or, to pretrain, more --devices" * bool(division_of(type(method)))
    if accumulates(method) and processes() > 1:
        cure = f"Use --accumulate {2 * hardware.accumulate}"
    return BenchError(
        f"The GPU is out of memory at a batch of {size}. {cure}, which keeps the scores comparable, or "
        f"--set batch_size={max(2, size // 2)}, which makes a board of its own."
    )
