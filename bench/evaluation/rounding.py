"""What 16 bits do to an encoder and its classifiers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor, nn

from bench.evaluation.features import BATCH_SIZE
from bench.interfaces.encoder import Encoder
from bench.progress import progress
from bench.tiles.manifest import Rows
from bench.training.hardware import tf32
from bench.training.loader import to_device


@dataclass(frozen=True, eq=False)
class Pass:
    """Over some tiles. The tensors are fp32, on the CPU."""

    features: Tensor
    logits: Tensor
    """(heads, tiles, classes)."""
    seconds: float
    peak_bytes: int | None
    """On a CUDA device, with the weights."""


def stored_as(state: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Copies for safetensors. Counters keep their type."""
    return {
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        for name, tensor in state.items()
    }


def not_finite(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    counts = {name: int((~tensor.isfinite()).sum()) for name, tensor in tensors.items()}
    return {name: count for name, count in counts.items() if count}


def reload_from_file(module: nn.Module, dtype: torch.dtype, path: Path) -> int:
    """Stores the module in `dtype`, fills it from that file, and returns the file's size."""
    path.write_bytes(save(stored_as(module.state_dict(), dtype)))
    module.load_state_dict(load_file(path))
    return path.stat().st_size


@contextmanager
def without_preprocessing(encoder: Encoder) -> Iterator[Encoder]:
    """For what must not reach it, since it stays in fp32."""
    preprocess, encoder.preprocess = encoder.preprocess, nn.Identity()
    try:
        yield encoder
    finally:
        encoder.preprocess = preprocess


@torch.no_grad()
def infer(
    encoder: Encoder,
    heads: Sequence[nn.Module],
    tiles: NDArray[np.uint8],
    rows: Rows,
    dtype: torch.dtype,
    device: torch.device,
    title: str,
) -> Pass:
    """With weights and arithmetic in `dtype`, without autocast. Only the preprocessing stays in fp32."""
    cuda = device.type == "cuda"
    others = torch.cuda.memory_allocated() if cuda else 0
    modules = nn.ModuleList([encoder, *heads])
    with without_preprocessing(encoder):
        modules.to(dtype)
    modules.to(device).eval()

    def cast(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(part.to(dtype) if part.is_floating_point() else part for part in inputs)

    def step(taken: Rows) -> tuple[Tensor, Tensor]:
        features = encoder(to_device(tiles[taken], device)).to(dtype)
        logits = torch.stack([head(features) for head in heads])
        return features.to("cpu", torch.float32, copy=True), logits.to("cpu", torch.float32)

    with (
        tf32(allowed=False),
        encoder.network.register_forward_pre_hook(cast),
        progress(title, len(rows)) as advance,
    ):
        if cuda:
            step(rows[:BATCH_SIZE])  # loads the kernels, which is not to be timed
            torch.cuda.reset_peak_memory_stats()
        parts, started = [], time.monotonic()
        for start in range(0, len(rows), BATCH_SIZE):
            parts.append(step(rows[start : start + BATCH_SIZE]))
            advance(len(parts[-1][0]))
        seconds = time.monotonic() - started
    peak = torch.cuda.max_memory_allocated() - others if cuda else None
    modules.cpu()
    features, logits = zip(*parts, strict=True)
    return Pass(torch.cat(features), torch.cat(logits, dim=1), seconds, peak)
