"""Batches from a tile store."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import tee
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.interfaces.method import Batch

if TYPE_CHECKING:  # tiles count by their content, so the code that reads them stays out of the loop's hash
    from bench.tiles.manifest import Rows
    from bench.tiles.store import TileStore

READERS, BATCHES_AHEAD, TILES_AT_ONCE = 2, 4, 256
Colour = tuple[float, float, float]


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def prefetched(tiles: NDArray[np.uint8], batches: Iterable[Rows], device: torch.device) -> Iterator[Tensor]:
    """Threads read ahead, for a GPU into pinned memory, so that a step waits for neither disk nor copy."""
    gpu = torch.cuda.current_device() if device.type == "cuda" else None

    def read(rows: Rows) -> Tensor:
        if gpu is None:
            return torch.from_numpy(tiles[rows])
        with torch.cuda.device(gpu):  # a new thread starts on the first
            return torch.from_numpy(tiles[rows]).pin_memory()

    with ThreadPoolExecutor(READERS) as readers:
        waiting: deque[Future[Tensor]] = deque()
        for rows in batches:
            waiting.append(readers.submit(read, rows))
            if len(waiting) > BATCHES_AHEAD:
                yield waiting.popleft().result().to(device, non_blocking=gpu is not None)
        while waiting:
            yield waiting.popleft().result().to(device, non_blocking=gpu is not None)


@dataclass(frozen=True, eq=False)
class Loader:
    """The only way for tiles to reach a method. Each epoch has a new order and drops its partial batch."""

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

    def statistics(self) -> tuple[Colour, Colour]:
        """The mean and std of each channel, on a scale of 0 to 1."""
        counts = np.zeros((3, 256))
        for start in range(0, len(self.rows), TILES_AT_ONCE):
            chunk = self.store.tiles[self.rows[start : start + TILES_AT_ONCE]]
            counts += [np.bincount(chunk[:, channel].ravel(), minlength=256) for channel in range(3)]
        fractions, values = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
        mean = fractions @ values
        std = np.sqrt((fractions * (values - mean[:, None]) ** 2).sum(axis=1))
        return tuple(mean.tolist()), tuple(np.maximum(std, 1 / 255).tolist())

    def batches(self, steps: range, seed: int, device: torch.device) -> Iterator[Batch]:
        """A step's batch depends on its number and the seed alone, so a run can resume anywhere."""
        now, ahead = tee(self._indices(steps, seed))
        stored = prefetched(self.store.tiles, (self.rows[indices] for indices in ahead), device)
        for indices, tiles in zip(now, stored, strict=True):
            labels = self.store.manifest.labels[self.rows[indices]]
            yield Batch(
                tiles, to_device(indices, device), to_device(labels, device) if self.labelled else None
            )

    def _indices(self, steps: range, seed: int) -> Iterator[Rows]:
        for step in steps:
            epoch, place = divmod(step, self.steps_per_epoch)
            if step == steps.start or place == 0:
                order = np.random.default_rng([seed, epoch]).permutation(len(self.rows))
            yield order[place * self.batch_size : (place + 1) * self.batch_size]
