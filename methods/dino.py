"""DINO: Caron et al., ICCV 2021. It is not in the GCMAE paper; today's pathology encoders descend from it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar

import torch
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import update_momentum
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Setup, per_tile, register
from bench.backbones import output_of, vit
from bench.interfaces.settings import ProperFraction
from bench.training.momentum import LONGEST_MEMORY, momentum_for, momentum_note
from bench.training.optim import warmup_cosine
from bench.training.recipe import TwoViewRecipe
from bench.training.sharing import Collector
from bench.transforms.geometry import random_resized_crop
from bench.transforms.preprocess import IMAGENET, Preprocess, to_float

from .byol_parts import distort


@register("dino")
class DINO(Method):
    """Self-distillation: from any crop, a ViT predicts what its own moving average makes of a large one."""

    class Config(TwoViewRecipe):
        prototypes: PositiveInt = 65_536
        local_crops: NonNegativeInt = 8
        teacher_temperature: PositiveFloat = 0.04
        student_temperature: PositiveFloat = 0.1
        momentum: ProperFraction = 0.996  # at the start; it rises to 1
        longest_memory: PositiveFloat = LONGEST_MEMORY
        learning_rate: NonNegativeFloat = 5e-4  # at batch 256; scaled linearly
        warmup: ProperFraction = 0.1
        weight_decay: PositiveFloat = 0.04
        final_weight_decay: PositiveFloat = 0.4
        longest_gradient: PositiveFloat = 3.0  # of each tensor
        frozen_prototypes: ProperFraction = 0.01  # of the run

    config: Config
    smallest_large_crop: ClassVar[float] = 0.4
    """As a fraction of the tile's area. Local crops lie below it."""
    head_type: ClassVar[type[nn.Module]] = DINOProjectionHead

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, *IMAGENET)
        self.student, self.teacher = self.network(drop_path=0.1), self.network(drop_path=0.0)
        self.teacher.requires_grad_(False).load_state_dict(self.student.state_dict())
        self.loss = Distillation(
            config.prototypes,
            teacher_temp=config.teacher_temperature,
            student_temp=config.student_temperature,
        )
        self.momentum = momentum_for(config.momentum, setup.steps, config.longest_memory)

    def network(self, drop_path: float) -> nn.Sequential:
        backbone = vit(self.setup, learned_positions=True, dynamic_img_size=True, drop_path_rate=drop_path)
        width = self.setup.vit.width
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # lightly's older weight_norm
            head = self.head_type(width, min(2048, 4 * width), 256, self.config.prototypes)
        # The head scales this to unit length, which for zeros in fp16 is 0 / 0.
        head.get_submodule("layers").register_forward_hook(lambda layers, inputs, output: output.float())
        return nn.Sequential(backbone, head)

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """Two large crops, then the local ones: 96 px at 224, in whole patches."""
        recipe, images, patch = self.config, to_float(batch.tiles), self.setup.vit.patch
        side, area = recipe.view_size or self.setup.tile_size, self.smallest_large_crop
        large, local = (patch * max(1, round(side * pixels / 224 / patch)) for pixels in (224, 96))

        def view(crops: Tensor, blur: float, solarise: float = 0) -> Tensor:
            own = partial(distort, blur=blur, solarise=solarise, side=large)
            return self.preprocess.normalise(recipe.recolour(recipe.flip(crops), own))

        views = [
            view(recipe.crop(images, large, smallest=area), blur=1.0),
            view(recipe.crop(images, large, smallest=area), blur=0.1, solarise=0.2),
        ]
        if count := recipe.local_crops:
            crops = random_resized_crop(images.repeat(count, 1, 1, 1), local, area=(0.05, area))
            views += view(crops, blur=0.5).chunk(count)
        return views

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        by_size = [torch.cat(list(alike)) for alike in (views[:2], views[2:]) if alike]
        teacher = scores(self.teacher, by_size[0]).float().chunk(2)
        student = torch.cat([scores(self.student, images) for images in by_size]).float().chunk(len(views))
        with torch.autocast(batch.tiles.device.type, enabled=False):
            return {"distillation": self.loss(teacher, student)}

    def before_step(self, optimiser: Optimizer, progress: float) -> None:
        if progress < self.config.frozen_prototypes:
            self.student[1].get_submodule("last_layer").zero_grad()
        self.clip_gradients()
        decay = along_cosine(self.config.weight_decay, self.config.final_weight_decay, progress)
        for group in optimiser.param_groups:
            if group["weight_decay"]:  # biases and norms have none
                group["weight_decay"] = decay

    def clip_gradients(self) -> None:
        for parameter in self.student.parameters():
            if parameter.grad is not None:
                parameter.grad *= (self.config.longest_gradient / (parameter.grad.norm() + 1e-6)).clamp(max=1)

    def after_step(self, progress: float) -> None:
        self.loss.move_centre()
        update_momentum(self.student, self.teacher, along_cosine(self.momentum, 1.0, progress))

    def optimiser(self) -> Optimizer:
        return self.config.adamw(self.student, self.setup.batch_size)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.teacher[0], self.preprocess)

    def chance(self) -> float:
        return math.log(self.config.prototypes)

    def notes(self) -> Sequence[str]:
        return momentum_note(self.config.momentum, self.momentum) if self.setup.steps else []


class Distillation(DINOLoss):  # type: ignore[misc]
    """lightly's loss, with a centre that moves once in a step, however many micro-batches it has."""

    def __init__(self, prototypes: int, **temperatures: float) -> None:
        super().__init__(prototypes, **temperatures)
        self.latest = Collector()

    def update_center(self, teacher_out: Tensor) -> None:
        self.latest.add(teacher_out.mean(dim=0))  # (B, prototypes)

    def move_centre(self) -> None:
        self.center.lerp_(self.latest.take()[0].mean(dim=0), 1 - self.center_momentum)


def scores(network: nn.Sequential, images: Tensor) -> Tensor:
    """(B, prototypes)."""
    backbone, head = network
    outputs: Tensor = head(output_of(backbone, images))
    return outputs


def along_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * warmup_cosine(progress, warmup=0)
