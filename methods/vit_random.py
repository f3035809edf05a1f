"""The floor of every ViT method."""

from bench import Encoder, Method, Settings, Setup, register
from bench.backbones import vit
from bench.transforms.preprocess import Preprocess


@register("vit-random")
class RandomViT(Method):
    """The suite's ViT, untrained: the weights that MAE and GCMAE start from."""

    stages = ()
    floor = True

    def __init__(self, config: Settings, setup: Setup) -> None:
        super().__init__(config, setup)
        self.vit = vit(setup)
        self.preprocess = Preprocess(setup.tile_size, setup.mean, setup.std)

    def encoder(self) -> Encoder:
        return Encoder(self.vit, self.preprocess)
