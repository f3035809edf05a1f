"""Features of stored tiles."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.interfaces.encoder import Encoder
from bench.progress import progress
from bench.tiles.manifest import Rows
from bench.training.feed import to_device
from bench.training.hardware import Hardware

BATCH_SIZE = 128
TILES_FOR_ROUNDING = 16
TOLERATED_ROUNDING = 0.03


class NotFinite(ValueError):
    pass


@torch.no_grad()
def extract_features(
    encoder: Encoder,
    tiles: NDArray[np.uint8],
    hardware: Hardware,
    title: str | None,
    rows: Rows | None = None,
    change: Callable[[Tensor, Rows], Tensor] | None = None,
) -> NDArray[np.float32]:
    """(N, D), from whole tiles without augmentation. In fp32 if 16 bits would blur this encoder's.

    `change` gets each batch with its rows first, in full precision. Without a title, no progress is shown.
    """
    device = torch.device(hardware.device)
    encoder.to(device).eval()
    rows = np.arange(len(tiles)) if rows is None else rows
    if hardware.precision != "fp32" and not _bears_rounding(
        encoder, to_device(tiles[rows[:TILES_FOR_ROUNDING]], device), hardware
    ):
        hardware = replace(hardware, precision="fp32")
    parts = []
    with progress(title or "", len(rows), quiet=not title) as advance:
        for start in range(0, len(rows), BATCH_SIZE):
            taken = rows[start : start + BATCH_SIZE]
            batch = to_device(tiles[taken], device)
            batch = change(batch, taken) if change else batch
            with hardware.autocast():
                features = encoder(batch)
            if features.ndim != 2 or len(features) != len(batch):
                raise ValueError(f"the encoder gave shape {tuple(features.shape)}, not ({len(batch)}, D)")
            parts.append(features.cpu().numpy().copy())  # a view would keep all tokens alive
            if not np.isfinite(parts[-1]).all():
                raise NotFinite(f"the encoder gave features that are not finite in {hardware.precision}")
            advance(len(batch))
    return np.concatenate(parts)


def _bears_rounding(encoder: Encoder, tiles: Tensor, hardware: Hardware) -> bool:
    """The error is set against how much tiles differ, which is what a probe reads, not against the mean."""
    exact = encoder(tiles)
    with hardware.autocast():
        error = encoder(tiles) - exact
    return bool(error.norm() <= TOLERATED_ROUNDING * (exact - exact.mean(dim=0)).norm())
