"""The floors that know no data: the suite's backbones, with the weights that training starts from."""

from collections.abc import Callable
from typing import ClassVar

from torch import nn

from bench import Encoder, Method, Settings, Setup, register
from bench.backbones import resnet, vit
from bench.transforms.normalisation import Normalisation, Normalising
from bench.transforms.preprocess import Preprocess


class Untrained(Method):
    class Config(Settings):
        stain: Normalisation | None = None

    config: Config
    stages = ()
    floor = True
    build: ClassVar[Callable[[Setup], nn.Module]]

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.backbone = type(self).build(setup)
        self.preprocess: nn.Module = Preprocess(setup.tile_size, setup.mean, setup.std)
        if config.stain:
            self.preprocess = nn.Sequential(Normalising(config.stain, setup.tile_size), self.preprocess)

    def encoder(self) -> Encoder:
        return Encoder(self.backbone, self.preprocess)


@register("vit-random")
class RandomViT(Untrained):
    """The suite's ViT, untrained."""

    build = vit


@register("resnet-random")
class RandomResNet(Untrained):
    """The suite's ResNet, untrained."""

    build = resnet
