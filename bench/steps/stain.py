"""Stain normalisation of a whole store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from bench.engine.step import Context, Step
from bench.errors import counted
from bench.progress import progress
from bench.tiles.store import TileStore, write_store
from bench.transforms.normalisation import NORMALISERS

if TYPE_CHECKING:
    from bench.steps.data import Store

PIXELS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Normalise(Step[TileStore]):
    kind, verb = "normalised", "normalise"

    plain: Store
    stain: str

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return {"data": self.plain.tiles.content(context), "device": context.hardware.device}

    def run(self, context: Context, folder: Path) -> None:
        store, unchanged = context.get(self.plain), []
        size = store.tiles.shape[-1]
        batch_size = max(1, PIXELS_AT_ONCE // size**2)

        def tiles() -> Iterator[bytes]:
            with progress(context.title(self, "Normalising"), len(store.tiles)) as advance:
                for start in range(0, len(store.tiles), batch_size):
                    batch = torch.from_numpy(np.array(store.tiles[start : start + batch_size]))
                    result = NORMALISERS[self.stain](batch.to(context.hardware.device))
                    unchanged.append(int(result.fell_back.sum()))
                    yield result.tiles.cpu().numpy().tobytes()
                    advance(len(batch))

        write_store(folder, store.manifest, size, tiles())
        (folder / "unchanged.txt").write_text(str(sum(unchanged)))

    def load(self, context: Context, folder: Path) -> TileStore:
        unchanged = int((folder / "unchanged.txt").read_text())
        text = f"stain-normalised ({self.stain})"
        if unchanged:
            text += f", but for {counted(unchanged, 'tile')} too empty or flat for it"
        manifest = context.get(self.plain).manifest  # copies are found before normalisation
        return replace(TileStore.open(folder), manifest=manifest, notes=(f"{self.plain.tiles}: {text}.",))

    def content(self, context: Context) -> object:
        return context.get(self).content

    def __str__(self) -> str:
        return f"{self.plain} ({self.stain})"
