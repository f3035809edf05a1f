"""DINOv2: Oquab et al., TMLR 2024. Most of today's pathology encoders are trained by it.

It is DINO plus iBOT's loss on masked patches, and KoLeo: L = L_DINO + L_iBOT + 0.1·L_KoLeo.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from lightly.loss import DINOLoss, KoLeoLoss
from lightly.loss.swav_loss import sinkhorn
from lightly.models.modules import DINOv2ProjectionHead
from lightly.models.utils import update_momentum
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from bench import Batch, Setup, gathering, register
from bench.interfaces.settings import PositiveFraction, ProperFraction
from bench.training.layers import depth_below_head
from bench.training.optim import adamw, scale_rates
from bench.training.sharing import mean_over_processes, processes, whole_batch
from bench.transforms.masking import random_block_order

from .dino import DINO, along_cosine
from .mae import pick

LEAST_MASKED, MOST_MASKED = 0.1, 0.5


@register("dinov2")
class DINOv2(DINO):
    """DINO plus a loss on masked patches, and a term that spreads the features apart."""

    class Config(DINO.Config):
        final_teacher_temperature: PositiveFloat = 0.07
        temperature_warmup: PositiveFraction = 0.3  # of the run
        centring: Literal["mean", "sinkhorn"] = "mean"
        patch_weight: NonNegativeFloat = 1.0
        koleo_weight: NonNegativeFloat = 0.1
        momentum: ProperFraction = 0.992
        learning_rate: NonNegativeFloat = 4e-3  # at batch 1024; scaled by the root
        layer_decay: PositiveFraction = 0.9

    config: Config
    smallest_large_crop = 0.32
    head_type = DINOv2ProjectionHead
    temperature: Tensor

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.loss = CrossView(config.prototypes, teacher_temp=1.0, student_temp=config.student_temperature)
        self.class_targets, self.patch_targets = (Targets(config) for _ in range(2))
        self.koleo = KoLeoLoss()
        self.mask_token = nn.Parameter(torch.zeros(setup.vit.width))
        self.register_buffer("temperature", torch.tensor(config.teacher_temperature))

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """The large crop that is masked, the other, the local ones, then the mask as `draw_mask` gives it."""
        first, second, *local = super().views(batch)
        swap = torch.rand(len(first), 1, 1, 1, device=first.device) < 0.5  # the two are blurred differently
        mask = draw_mask(len(first), first.shape[-1] // self.setup.vit.patch, first.device)
        return [second.where(swap, first), first.where(swap, second), *local, *mask]

    @gathering
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        masked, other, *local, places, weights = views
        large, tiles = torch.cat([masked, other]), len(masked)
        teacher_vit: Any = self.teacher[0]
        student_vit: Any = self.student[0]
        teacher, student = teacher_vit.forward_features(large), self.encode(large, places, weights > 0)
        class_tokens = student[:, 0]
        if local:
            class_tokens = torch.cat([class_tokens, student_vit.forward_features(torch.cat(local))[:, 0]])
        patches = places + student_vit.num_prefix_tokens
        wanted = self.teacher[1](teacher[:, 0]), self.teacher[1](pick(teacher[:tiles], patches))
        said = self.student[1](class_tokens), self.student[1](pick(student[:tiles], patches))
        with torch.autocast(large.device.type, enabled=False):
            classes = self.class_targets(wanted[0].float(), self.temperature)
            error = patch_error(
                self.patch_targets(wanted[1].float(), self.temperature),
                said[1].float() / self.config.student_temperature,
                weights,
            )
            spread = sum(self.koleo(whole_batch(crop)) for crop in student[:, 0].float().chunk(2))
            return {
                "distillation": self.loss(classes.chunk(2), said[0].float().split(tiles)),
                "patches": self.config.patch_weight * error,
                "koleo": self.config.koleo_weight * spread,
            }

    def encode(self, images: Tensor, places: Tensor, is_masked: Tensor) -> Tensor:
        """The student's tokens, with the mask token for those patches of the first images."""
        vit: Any = self.student[0]
        grid = vit.patch_embed(images)  # (2B, rows, columns, D)
        mask = torch.zeros_like(grid[..., 0], dtype=torch.bool)
        mask.flatten(1)[: len(places)].scatter_(1, places, is_masked)
        tokens = vit._pos_embed(torch.where(mask[..., None], self.mask_token.to(grid.dtype), grid))
        latent: Tensor = vit.norm(vit.blocks(vit.norm_pre(tokens)))
        return latent

    def clip_gradients(self) -> None:
        for part in self.student:
            nn.utils.clip_grad_norm_(part.parameters(), self.config.longest_gradient)

    def after_step(self, progress: float) -> None:
        start, end = self.config.teacher_temperature, self.config.final_teacher_temperature
        self.temperature.fill_(start + (end - start) * min(1, progress / self.config.temperature_warmup))
        self.class_targets.move_centre()
        self.patch_targets.move_centre()
        update_momentum(self.student, self.teacher, along_cosine(self.momentum, 1.0, progress))

    def optimiser(self) -> Optimizer:
        config, vit = self.config, self.student[0]
        if config.optimiser == "adamw":
            return config.adamw(self, self.setup.batch_size)
        factors = {weight: config.layer_decay**depth for weight, depth in depth_below_head(vit).items()}
        for weight in vit.get_submodule("patch_embed").parameters():
            factors[weight] *= 0.2
        lr = config.learning_rate * math.sqrt(self.setup.batch_size / 1024)
        return scale_rates(adamw(self, lr, config.weight_decay, betas=(0.9, 0.999)), factors)

    def chance(self) -> float:
        return (1 + self.config.patch_weight / 2) * math.log(self.config.prototypes)


def draw_mask(tiles: int, grid: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(B, M) each: the numbers of patches, and 1/count for those that are masked, else 0.

    The masked fractions lie in even strata. M is the most that can be masked, so that shapes never change.
    """
    patches = grid * grid
    strata = (torch.rand(tiles, device=device).argsort() + torch.rand(tiles, device=device)) / tiles
    counts = (patches * (LEAST_MASKED + (MOST_MASKED - LEAST_MASKED) * strata)).floor().clamp(min=1)
    most = max(1, int(patches * MOST_MASKED))
    is_masked = torch.arange(most, device=device) < counts[:, None]
    return random_block_order(counts, grid)[:, :most], is_masked / counts[:, None]


def patch_error(targets: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
    """L_iBOT: the mean cross-entropy of a crop's masked patches, over both large crops. The other adds 0.

    lightly's picks by a mask, which waits for the GPU, and moves its centre in every call.
    """
    entropies = -(targets.exp() * logits.log_softmax(dim=-1)).sum(dim=-1)  # (B, M)
    return (entropies * weights).sum(dim=1).mean() / 2


class Targets(nn.Module):
    """From the teacher's logits to its log-probabilities, which would collapse if they were not centred."""

    CENTRE_MOMENTUM = 0.9
    centre: Tensor

    def __init__(self, config: DINOv2.Config) -> None:
        super().__init__()
        self.centring = config.centring
        self.register_buffer("centre", torch.zeros(config.prototypes))

    def forward(self, logits: Tensor, temperature: Tensor) -> Tensor:
        rows = logits.flatten(end_dim=-2)
        self.latest = rows.mean(dim=0)
        if self.centring == "sinkhorn":
            even: Tensor = sinkhorn(rows / temperature, epsilon=1.0, gather_distributed=processes() > 1)
            return even.log().reshape_as(logits)
        return ((logits - self.centre) / temperature).log_softmax(dim=-1)

    def move_centre(self) -> None:
        self.centre.lerp_(mean_over_processes(self.latest), 1 - self.CENTRE_MOMENTUM)


class CrossView(DINOLoss):  # type: ignore[misc]
    """lightly's loss, for a teacher that comes centred and sharpened."""

    def update_center(self, teacher_out: Tensor) -> None:
        pass
