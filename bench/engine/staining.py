"""The stain normalisation step."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from bench.cache import cached
from bench.codehash import code_digest
from bench.progress import progress
from bench.tiles.store import FORMAT, TileStore, write_store
from bench.training.hardware import Hardware
from bench.transforms.normalisation import NORMALISERS

CODE = code_digest(*NORMALISERS.values())
PIXELS_AT_ONCE = 2**22


def normalised(store: TileStore, stain: str, hardware: Hardware, name: str) -> tuple[TileStore, int]:
    """A store of the normalised tiles, and how many of them had to be left as they were."""
    size = store.tiles.shape[-1]
    step = max(1, PIXELS_AT_ONCE // size**2)

    def build(folder: Path) -> None:
        unchanged = []

        def tiles() -> Iterator[bytes]:
            with progress(f"Normalising {name}", len(store.tiles)) as advance:
                for start in range(0, len(store.tiles), step):
                    batch = torch.from_numpy(np.array(store.tiles[start : start + step]))
                    result = NORMALISERS[stain](batch.to(hardware.device))
                    unchanged.append(int(result.fell_back.sum()))
                    yield result.tiles.cpu().numpy().tobytes()
                    advance(len(batch))

        write_store(folder, store.manifest, size, tiles())
        (folder / "unchanged.txt").write_text(str(sum(unchanged)))

    inputs = {"format": FORMAT, "code": CODE, "stain": stain, "device": hardware.device}
    inputs |= {"tiles": store.content, "data": store.manifest.fingerprint}
    entry = cached("normalised", inputs, build, subject=f"{name} with {stain}")
    return TileStore.open(entry), int((entry / "unchanged.txt").read_text())
