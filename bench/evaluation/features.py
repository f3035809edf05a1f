"""Features of stored tiles."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.interfaces.encoder import Encoder
from bench.progress import progress
from bench.tiles.manifest import Rows
from bench.training.feed import to_device

BATCH_SIZE = 128


class NotFinite(ValueError):
    pass


@contextmanager
def true_fp32() -> Iterator[None]:
    """By default, CUDA convolutions round their fp32 inputs to TF32, which has the ten bits of fp16."""
    with ExitStack() as stack:
        backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
        for backend in backends:
            stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = False
        yield


@torch.no_grad()
def extract_features(
    encoder: Encoder,
    tiles: NDArray[np.uint8],
    device: str,
    title: str | None,
    rows: Rows | None = None,
    change: Callable[[Tensor, Rows], Tensor] | None = None,
) -> NDArray[np.float32]:
    """(N, D), from whole tiles without augmentation.

    Always in fp32: a probe reads directions in which tiles differ by less than bf16 rounds, and more so for
    some encoders than for others. `change` gets each batch with its rows first. Without a title, no progress
    is shown.
    """
    encoder.to(device).eval()
    rows = np.arange(len(tiles)) if rows is None else rows
    parts = []
    with true_fp32(), progress(title or "", len(rows), quiet=not title) as advance:
        for start in range(0, len(rows), BATCH_SIZE):
            taken = rows[start : start + BATCH_SIZE]
            batch = to_device(tiles[taken], torch.device(device))
            features = encoder(change(batch, taken) if change else batch)
            if features.ndim != 2 or len(features) != len(batch):
                raise ValueError(f"the encoder gave shape {tuple(features.shape)}, not ({len(batch)}, D)")
            parts.append(features.cpu().numpy().copy())  # a view would keep all tokens alive
            if not np.isfinite(parts[-1]).all():
                raise NotFinite("the encoder gave features that are not finite")
            advance(len(batch))
    return np.concatenate(parts)
