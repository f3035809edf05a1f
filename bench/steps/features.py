"""The features of a frozen encoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from bench.engine.step import Context, Node, Step
from bench.evaluation.features import extract_features
from bench.storage import buffered

if TYPE_CHECKING:
    from bench.steps.pretrain import Weights
    from bench.tiles.manifest import Subset
    from bench.tiles.store import TileStore


@dataclass(frozen=True)
class Features(Step[Path]):
    """An array file with a row for each stored tile."""

    kind = verb = "features"

    model: Node[Weights]
    store: Node[TileStore]
    fast: bool = False
    """In bf16, where the chip has it."""
    only: Node[Subset] | None = None
    """The other tiles are not read, and get NaN."""

    def precision(self, context: Context) -> str:
        return "bf16" if self.fast and context.chip.fastest_precision == "bf16" else "fp32"

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return {"device": context.hardware.device, "fast": self.precision(context) != "fp32"}

    def run(self, context: Context, folder: Path) -> None:
        tiles = context.get(self.store).tiles
        rows = context.get(self.only).rows if self.only else None
        torch.manual_seed(0)
        values = extract_features(
            context.get(self.model).encoder(),
            tiles,
            context.hardware.device,
            context.title(self, "Features of"),
            rows,
            precision=self.precision(context),
        )
        if rows is not None:
            values, found = np.full((len(tiles), values.shape[1]), np.nan, np.float32), values
            values[rows] = found
        with buffered(folder / "features.npy") as file:
            np.save(file, values)

    def load(self, context: Context, folder: Path) -> Path:
        return folder / "features.npy"

    def __str__(self) -> str:
        return f"{self.model} for {self.store}"
