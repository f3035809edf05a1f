"""The suite's backbones, trained from scratch on the source's labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar

from pydantic import NonNegativeFloat
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from bench import Batch, Encoder, Method, Setup, per_tile, register
from bench.backbones import output_of, resnet, vit
from bench.interfaces.settings import ProperFraction
from bench.training.optim import warmup_cosine
from bench.training.recipe import Recipe
from bench.transforms.colour import Jitter, random_jitter
from bench.transforms.geometry import random_horizontal_flip, random_vertical_flip
from bench.transforms.preprocess import Preprocess, to_float


class Supervised(Method):
    class Config(Recipe):
        label_smoothing: ProperFraction = 0.1
        learning_rate: NonNegativeFloat = 1e-3  # at batch 256; scaled linearly
        warmup: ProperFraction = 0.1
        weight_decay: NonNegativeFloat = 0.05

    config: Config
    supervised = True
    build: ClassVar[Callable[[Setup], ResNet | VisionTransformer]]

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.preprocess = Preprocess(setup.tile_size, setup.mean, setup.std)
        self.backbone = type(self).build(setup)
        self.head = nn.Linear(self.backbone.num_features, setup.classes)

    def views(self, batch: Batch) -> Sequence[Tensor]:
        # Large crops only: a small one would often miss what the label describes.
        images = self.config.crop(to_float(batch.tiles), self.setup.tile_size, smallest=0.5)
        images = self.config.flip(images, lambda crops: random_vertical_flip(random_horizontal_flip(crops)))
        mild = partial(random_jitter, strength=Jitter(0.2, 0.2, 0.2, 0.05), probability=0.8)
        return [self.preprocess.normalise(self.config.recolour(images, mild))]

    @per_tile
    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        assert batch.labels is not None
        logits = self.head(output_of(self.backbone, views[0])).float()
        return {"labels": F.cross_entropy(logits, batch.labels, label_smoothing=self.config.label_smoothing)}

    def optimiser(self) -> Optimizer:
        return self.config.adamw(self, self.setup.batch_size)

    def schedule(self, progress: float) -> float:
        return warmup_cosine(progress, self.config.warmup)

    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.preprocess)


@register("vit-supervised")
class SupervisedViT(Supervised):
    """The suite's ViT, trained on the source's labels."""

    build = partial(vit, learned_positions=True, drop_path_rate=0.1)


@register("resnet-supervised")
class SupervisedResNet(Supervised):
    """The suite's ResNet, trained on the source's labels."""

    build = resnet
