"""The step that counts a pretraining's operations."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from bench.engine.step import Context, Step
from bench.interfaces.method import Batch
from bench.progress import note
from bench.training.operations import training_flops

if TYPE_CHECKING:
    from bench.steps.pretrain import Pretrain

TILES = 16
"""Few enough for a CPU at any size of network."""


@dataclass(frozen=True)
class CountFlops(Step[int | None]):
    """`None` for a method that cannot take so small a batch."""

    kind = "cost"

    pretraining: Pretrain

    def run(self, context: Context, folder: Path) -> None:
        weights, rows = context.get(self.pretraining), context.get(self.pretraining.tiles).rows
        setup, store = weights.outcome.setup, context.get(self.pretraining.store)
        indices = torch.arange(min(TILES, setup.batch_size))
        tiles = torch.from_numpy(np.array(store.tiles[rows[: len(indices)]]))
        batch = Batch(tiles, indices, indices % setup.classes if setup.classes else None)
        try:
            torch.manual_seed(0)
            flops = training_flops(weights.load(), batch)
        except Exception as error:  # no score depends on it
            note(f"The operations of {weights.method.name} cannot be counted on {len(tiles)} tiles: {error}")
            flops = None
        (folder / "flops.json").write_text(json.dumps(flops))

    def load(self, context: Context, folder: Path) -> int | None:
        flops: int | None = json.loads((folder / "flops.json").read_bytes())
        return flops
