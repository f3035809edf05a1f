"""Momentum contrast: He et al., CVPR 2020 (v1), and Chen et al., arXiv:2003.04297 (v2)."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import update_momentum
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from bench import Batch, BenchError, Encoder, Method, Setup, gathering, register
from bench.backbones import resnet
from bench.interfaces.settings import ProperFraction
from bench.training.momentum import LONGEST_MEMORY, frozen_copy, momentum_for, momentum_note
from bench.training.optim import sgd, warmup_cosine
from bench.training.recipe import TwoViewRecipe
from bench.training.sharing import local_batch, mean_over_processes, processes, whole_batch
from bench.transforms.blur import random_blur
from bench.transforms.colour import Jitter, random_grey, random_jitter
from bench.transforms.preprocess import IMAGENET, Preprocess, to_float
from bench.weights.checkpoints import load_strictly

KEY_WIDTH = 128


@register("moco-v1")
class MoCoV1(Method):
    """Momentum contrast: a ResNet tells a tile's other view from a queue of earlier keys."""

    class Config(TwoViewRecipe):
        temperature: PositiveFloat = 0.07
        queue: PositiveInt = 65_536
        momentum: ProperFraction = 0.999
        longest_memory: PositiveFloat = LONGEST_MEMORY
        batch_norm_groups: PositiveInt = 8
        learning_rate: NonNegativeFloat = 0.03  # at batch 256; scaled linearly
        warmup: ProperFraction = 0
        weight_decay: NonNegativeFloat = 1e-4
        checkpoint: Path | None = None

    config: Config

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, *IMAGENET)
        backbone = resnet(setup, norm_layer=partial(SplitBatchNorm, groups=config.batch_norm_groups))
        self.query = nn.Sequential(backbone, self.head(backbone.num_features))
        self.key = frozen_copy(self.query)
        # In a queue as long as the dataset, a tile's old key would be its own negative at every step.
        self.queue = Queue(min(config.queue, max(1, setup.tiles // 2)), KEY_WIDTH)
        self.momentum = momentum_for(config.momentum, setup.steps, config.longest_memory)

    def head(self, features: int) -> nn.Module:
        return nn.Linear(features, KEY_WIDTH)

    def recolour(self, images: Tensor) -> Tensor:
        return random_jitter(random_grey(images, 0.2), Jitter(0.4, 0.4, 0.4, 0.4))

    def views(self, batch: Batch) -> Sequence[Tensor]:
        size = self.config.view_size or self.setup.tile_size
        crops = self.config.crop(to_float(batch.tiles).repeat(2, 1, 1, 1), size, smallest=0.2)
        images = self.config.flip(self.config.recolour(crops, self.recolour))
        first, second = self.preprocess.normalise(images).chunk(2)
        # Shuffled, so that a key's BatchNorm group, which could give it away, is not its query's.
        # The host draws the order, since GPUs of two kinds need not draw alike.
        order = torch.randperm(len(first)).to(first.device, non_blocking=True)
        return first, second[order], order

    @gathering
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        first, shuffled, order = views
        queries = F.normalize(self.query(first).float(), dim=1)
        self.keys = whole_batch(F.normalize(self.key(shuffled).float(), dim=1))[whole_batch(order).argsort()]
        with torch.autocast(queries.device.type, enabled=False):
            loss = info_nce(queries, local_batch(self.keys), self.queue.keys, self.config.temperature)
        return {"contrast": loss}

    def after_step(self, progress: float) -> None:
        self.queue.push(self.keys)
        update_momentum(self.query, self.key, self.momentum)

    def optimiser(self) -> Optimizer:
        if self.config.optimiser == "adamw":
            return self.config.adamw(self, self.setup.batch_size)
        return sgd(self, self.config.learning_rate * self.setup.batch_size / 256, self.config.weight_decay)

    def schedule(self, progress: float) -> float:
        if self.config.optimiser == "adamw" or progress < self.config.warmup:
            return warmup_cosine(progress, self.config.warmup)
        return 0.1 ** ((progress >= 0.6) + (progress >= 0.8))  # epochs 120 and 160 of 200

    def encoder(self) -> Encoder:
        """With ordinary BatchNorm, so that it is fine-tuned as any other ResNet is."""
        backbone = resnet(self.setup)
        backbone.load_state_dict(self.query[0].state_dict())
        return Encoder(backbone, self.preprocess)

    def load_checkpoint(self, tensors: Mapping[str, Tensor]) -> None:
        load_strictly(self.query[0], tensors, prefix="encoder_q.", unused=("fc.",))

    def chance(self) -> float:
        return math.log(1 + len(self.queue.keys))

    def notes(self) -> Sequence[str]:
        if not self.setup.steps:
            return []
        notes = momentum_note(self.config.momentum, self.momentum)
        if (keys := len(self.queue.keys)) < self.config.queue:
            return [f"the queue is capped at {keys:,} keys, half the tiles", *notes]
        return notes


@register("moco-v2")
class MoCoV2(MoCoV1):
    """MoCo with a two-layer head, blur, a higher temperature and a cosine schedule."""

    class Config(MoCoV1.Config):
        temperature: PositiveFloat = 0.2

    def head(self, features: int) -> nn.Module:
        head: nn.Module = MoCoProjectionHead(features, features, KEY_WIDTH)
        return head

    def recolour(self, images: Tensor) -> Tensor:
        images = random_grey(random_jitter(images, Jitter(0.4, 0.4, 0.4, 0.1), 0.8), 0.2)
        return random_blur(images, 0.5, scale=images.shape[-1] / 224)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)


def info_nce(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """Cross-entropy of [q·k, q·queue]/τ, whose first entry is the right one."""
    logits = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ negatives.T], dim=1)
    return -(logits / temperature).log_softmax(dim=1)[:, 0].mean()


class Queue(nn.Module):
    """A ring of the latest keys, of any length. Unlike lightly's, it is part of the state dict."""

    keys: Tensor
    pointer: Tensor

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(length, width), dim=1))
        self.register_buffer("pointer", torch.tensor(0))

    def push(self, keys: Tensor) -> None:
        length = len(self.keys)
        keys = keys[-length:]
        self.keys[(self.pointer + torch.arange(len(keys), device=keys.device)) % length] = keys
        self.pointer.add_(len(keys)).remainder_(length)


class SplitBatchNorm(nn.BatchNorm2d):
    """In training, each group of the batch has its own statistics, as if it were on its own GPU.

    Unlike lightly's, it takes a batch of any size and keeps the state of an ordinary BatchNorm.
    """

    def __init__(self, channels: int, groups: int, **placement: None) -> None:
        super().__init__(channels)
        self.groups = groups

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return super().forward(images)
        groups, left = divmod(max(1, min(self.groups, processes() * len(images) // 2)), processes())
        if left:
            raise BenchError(
                f"{processes()} devices cannot each hold whole groups of BatchNorm, of two tiles or more. "
                "Use fewer --devices, or make method.batch_norm_groups a multiple of their number."
            )
        assert self.running_mean is not None and self.running_var is not None
        kept = torch.stack([self.running_mean, self.running_var]).repeat(groups, 1, 1)  # (groups, 2, C)
        sizes = [(len(images) + group) // groups for group in range(groups)]
        parts = [
            torch.native_batch_norm(part, self.weight, self.bias, mean, variance, True, 0.1, self.eps)[0]
            for part, mean, variance in zip(images.split(sizes), kept[:, 0], kept[:, 1], strict=True)
        ]
        mean, variance = mean_over_processes(kept.mean(dim=0))
        self.running_mean.copy_(mean)
        self.running_var.copy_(variance)
        return torch.cat(parts)
