"""Features of stored tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bench.backbones import channels_last
from bench.evaluation.products import QuickLinearLayers
from bench.interfaces.encoder import Encoder
from bench.progress import note, progress
from bench.training.hardware import Hardware, tf32
from bench.training.loader import prefetched

if TYPE_CHECKING:
    from bench.tiles.manifest import Rows

BATCH_SIZE = 128
CPU_BATCH_SIZE = 32
"""A CPU gains nothing from more, and its caches hold more of a small one."""
LEAST_COSINE = 0.999
M = TypeVar("M", bound=nn.Module)


class NotFinite(ValueError):
    pass


@contextmanager
def inference(encoder: Encoder, device: str) -> Iterator[Encoder]:
    """The encoder on the device in its quickest form, with true fp32 in place of CUDA's TF32."""
    with torch.no_grad(), tf32(allowed=False):
        quick = folded(encoder.to(device).eval())
        with QuickLinearLayers() if device == "cpu" else nullcontext():
            yield quick


def extract_features(
    encoder: Encoder,
    tiles: NDArray[np.uint8],
    device: str,
    title: str | None,
    rows: Rows | None = None,
    change: Callable[[Tensor, Rows], Tensor] | None = None,
    precision: str = "fp32",
) -> NDArray[np.float32]:
    """(N, D), from whole tiles without augmentation.

    fp32 is the default because a probe reads directions in which tiles differ by less than bf16 rounds, and
    more so for some encoders than for others. `change` gets each batch with its rows first. Without a title,
    no progress is shown.
    """
    rows = np.arange(len(tiles)) if rows is None else rows
    size = CPU_BATCH_SIZE if device == "cpu" else BATCH_SIZE
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    values, done = np.empty((len(rows), 0), np.float32), 0
    with inference(encoder, device) as quick, progress(title or "", len(rows), quiet=not title) as advance:
        hardware = _precise_enough(quick, tiles, Hardware(device, precision))
        for taken, batch in zip(batches, prefetched(tiles, batches, torch.device(device)), strict=True):
            batch = change(batch, taken) if change else batch
            with hardware.autocast():
                features = _within_memory(quick, batch)
            if features.ndim != 2 or len(features) != len(batch):
                raise ValueError(f"the encoder gave shape {tuple(features.shape)}, not ({len(batch)}, D)")
            if not features.isfinite().all():
                raise NotFinite("the encoder gave features that are not finite")
            if not done:
                values = np.empty((len(rows), features.shape[1]), np.float32)
            values[done : done + len(batch)] = features.cpu().numpy()
            done += len(batch)
            advance(len(batch))
    return values


def _within_memory(encoder: Encoder, batch: Tensor) -> Tensor:
    with suppress(torch.OutOfMemoryError) if len(batch) > 1 else nullcontext():
        features: Tensor = encoder(batch)
        return features
    return torch.cat([_within_memory(encoder, half) for half in batch.tensor_split(2)])


def _precise_enough(encoder: Encoder, tiles: NDArray[np.uint8], wanted: Hardware) -> Hardware:
    """fp32 if 16 bits turn the features of a few tiles too far.

    They come from all over the store, whichever rows are asked for, so that every pass over it decides alike.
    """
    if wanted.precision == "fp32":
        return wanted
    sample = torch.from_numpy(tiles[:: max(1, len(tiles) // 8)].copy()).to(wanted.device)
    with wanted.autocast():
        rounded = encoder(sample)
    if F.cosine_similarity(rounded, encoder(sample)).min() >= LEAST_COSINE:
        return wanted
    note(f"In {wanted.precision}, this encoder's features fall below a cosine of {LEAST_COSINE}; using fp32.")
    return Hardware(wanted.device, "fp32")


def folded(network: M) -> M:
    """A copy with a ResNet's BatchNorms folded into its convolutions, which saves a pass over each map.

    It gives the same outputs in evaluation. With nothing to fold, it is `network` itself.
    """
    if not any(_pairs(network)):
        return network
    copy = deepcopy(network).eval()
    for parent, convolution, norm in list(_pairs(copy)):
        fused = fuse_conv_bn_eval(getattr(parent, convolution), getattr(parent, norm))
        setattr(parent, convolution, channels_last(fused))
        setattr(parent, norm, nn.Identity())
    return copy


def _pairs(network: nn.Module) -> Iterator[tuple[nn.Module, str, str]]:
    """Only in the exact classes whose `forward` is known to feed the one straight into the other."""
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    for parent in network.modules():
        if type(parent) in (ResNet, BasicBlock, Bottleneck):
            names = [(f"conv{number}", f"bn{number}") for number in (1, 2, 3)]
        elif type(parent) is nn.Sequential and len(list(parent.children())) == len(parent):
            names = list(pairwise(name for name, _ in parent.named_children()))
        else:
            continue
        for convolution, norm in names:
            first, second = getattr(parent, convolution, None), getattr(parent, norm, None)
            if type(first) is nn.Conv2d and type(second) is nn.BatchNorm2d and second.track_running_stats:
                yield parent, convolution, norm
