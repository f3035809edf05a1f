"""The step that counts a pretraining's operations."""

import json
from pathlib import Path

import numpy as np
import torch

from bench.cache import cached
from bench.codehash import code_digest
from bench.engine.data import Source
from bench.engine.pretraining import Weights
from bench.interfaces.method import Batch
from bench.progress import note
from bench.training.operations import training_flops

CODE = code_digest(training_flops)
TILES = 16
"""Few enough for a CPU at any size of network."""


def flops_of(weights: Weights, source: Source | None) -> int | None:
    """`None` for a method that cannot take so small a batch."""
    setup = weights.outcome.setup
    if source is None or not setup.steps:
        return 0

    def build(folder: Path) -> None:
        indices = np.arange(min(TILES, setup.batch_size))
        tiles, numbers = map(torch.from_numpy, (source.store.tiles[source.rows[indices]], indices))
        batch = Batch(tiles, numbers, numbers % setup.classes if setup.classes else None)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                flops = training_flops(weights.load(), batch)
        except Exception as error:  # no score depends on it
            note(f"The operations of {weights.method.name} cannot be counted on {len(tiles)} tiles: {error}")
            flops = None
        (folder / "flops.json").write_text(json.dumps(flops))

    inputs = {"code": CODE, "tiles": TILES, "pretraining": weights.key}
    entry = cached("cost", inputs, build, subject=f"{weights.method.name} on {source.name}")
    counted: int | None = json.loads((entry / "flops.json").read_bytes())
    return counted
