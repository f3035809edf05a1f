"""Batches from a tile store."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.interfaces.method import Batch
from bench.tiles.manifest import Rows
from bench.tiles.store import TileStore


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True, eq=False)
class Feed:
    """The only way for tiles to reach a method. Each epoch has a new order and drops its part batch."""

    store: TileStore
    rows: Rows
    batch_size: int
    labelled: bool = False

    def __post_init__(self) -> None:
        if self.store.manifest.is_test[self.rows].any():
            raise RuntimeError("A test tile was about to be trained on")

    @property
    def steps_per_epoch(self) -> int:
        return len(self.rows) // self.batch_size

    def batches(self, steps: range, seed: int, device: torch.device) -> Iterator[Batch]:
        """A step's batch depends on its number and the seed alone, so a run can resume anywhere."""
        for step in steps:
            epoch, place = divmod(step, self.steps_per_epoch)
            if step == steps.start or place == 0:
                order = np.random.default_rng([seed, epoch]).permutation(len(self.rows))
            indices = order[place * self.batch_size : (place + 1) * self.batch_size]
            rows = self.rows[indices]
            labels = to_device(self.store.manifest.labels[rows], device) if self.labelled else None
            yield Batch(to_device(self.store.tiles[rows], device), to_device(indices, device), labels)
