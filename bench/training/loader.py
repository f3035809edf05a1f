"""Batches from a tile store."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.cache import cached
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
    """Threads read ahead and copy to a GPU, so that a step waits for neither disk nor copy."""
    # On the step's own stream, a copy would wait for the step before.
    copying = torch.cuda.Stream() if device.type == "cuda" else None

    def read(rows: Rows) -> Tensor:
        batch = torch.from_numpy(tiles[rows])
        if copying is None:
            return batch
        with (
            torch.cuda.device(copying.device),
            torch.cuda.stream(copying),
        ):  # a new thread starts on the first
            batch = batch.pin_memory().to(copying.device, non_blocking=True)
        copying.synchronize()  # only this thread waits
        return batch

    def taken(reading: Future[Tensor]) -> Tensor:
        batch = reading.result().to(device)
        if copying is not None:  # or its memory could go to the next copy while a step still reads it
            batch.record_stream(torch.cuda.current_stream())
        return batch

    with ThreadPoolExecutor(READERS) as readers:
        waiting: deque[Future[Tensor]] = deque()
        for rows in batches:
            waiting.append(readers.submit(read, rows))
            if len(waiting) > BATCHES_AHEAD:
                yield taken(waiting.popleft())
        while waiting:
            yield taken(waiting.popleft())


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
        sums = _channel_sums(self.store)[self.rows].sum(axis=0) / (len(self.rows) * self.store.side**2)
        mean, std = sums[0] / 255, np.sqrt(np.maximum(sums[1] - sums[0] ** 2, 0)) / 255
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


def _channel_sums(store: TileStore) -> NDArray[np.int64]:
    """(N, 2, 3): each tile's sums of values and of squares. They serve any choice of rows."""

    def build(folder: Path) -> None:
        sums = np.empty((len(store.tiles), 2, 3), np.int64)
        for start in range(0, len(sums), TILES_AT_ONCE):
            chunk = store.tiles[start : start + TILES_AT_ONCE]
            for power, values in enumerate([chunk, np.square(chunk, dtype=np.uint16)]):
                sums[start : start + len(chunk), power] = values.sum(axis=3, dtype=np.uint32).sum(axis=2)
        np.save(folder / "sums.npy", sums)

    entry = cached("statistics", {"tiles": store.content, "format": 1}, build)
    sums: NDArray[np.int64] = np.load(entry / "sums.npy")
    return sums
