"""Features of stored tiles."""

import numpy as np
import torch
from numpy.typing import NDArray

from bench.interfaces.encoder import Encoder
from bench.progress import progress
from bench.tiles.manifest import Rows
from bench.training.feed import to_device
from bench.training.hardware import Hardware

BATCH_SIZE = 128


@torch.no_grad()
def extract_features(
    encoder: Encoder, tiles: NDArray[np.uint8], hardware: Hardware, title: str, rows: Rows | None = None
) -> NDArray[np.float32]:
    """(N, D), from whole tiles without augmentation."""
    device = torch.device(hardware.device)
    encoder.to(device).eval()
    rows = np.arange(len(tiles)) if rows is None else rows
    parts = []
    with progress(title, len(rows)) as advance, hardware.autocast():
        for start in range(0, len(rows), BATCH_SIZE):
            batch = tiles[rows[start : start + BATCH_SIZE]]
            features = encoder(to_device(batch, device))
            if features.ndim != 2 or len(features) != len(batch):
                raise ValueError(f"the encoder gave shape {tuple(features.shape)}, not ({len(batch)}, D)")
            parts.append(features.cpu().numpy().copy())  # a view would keep all tokens alive
            if not np.isfinite(parts[-1]).all():
                raise ValueError(f"the encoder gave features that are not finite in {hardware.precision}")
            advance(len(batch))
    return np.concatenate(parts)
