"""The paper's two baselines with ImageNet weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import timm
from pydantic import Field
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from bench import Setup, register
from bench.backbones import channels_last
from bench.transforms.preprocess import IMAGENET, Preprocess
from bench.weights.checkpoints import load_strictly, read_tensors
from bench.weights.hub import WEIGHTS, fetch

from .frozen import Frozen
from .timm_layout import in_timm_layout


class ImageNet(Frozen):
    """It sees whole tiles, as the suite's own backbones do."""

    class Config(Frozen.Config):
        input_size: Annotated[int, Field(gt=0, multiple_of=16)] = 224

    config: Config
    repository: ClassVar[str]
    licence = "Apache-2.0"

    @classmethod
    def downloads(cls, config: Config) -> Sequence[Path]:
        return [fetch(cls.repository, *WEIGHTS, folder=config.folder)]

    def tensors(self) -> Mapping[str, Tensor]:
        return read_tensors(self.downloads(self.config)[0])


@register("resnet-imagenet")
class ImageNetResNet(ImageNet):
    """ResNet-50, trained on the labels of ImageNet-1k (timm/resnet50.a1_in1k)."""

    repository = "timm/resnet50.a1_in1k"
    outside_data = "ImageNet-1k"

    def __init__(self, config: ImageNet.Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.network = channels_last(timm.create_model("resnet50", num_classes=0))
        load_strictly(self.network, self.tensors(), unused=("fc.",))
        self.preprocess = Preprocess(config.input_size, *IMAGENET, mode="bicubic")


@register("vit-imagenet")
class ImageNetViT(ImageNet):
    """ViT-B/16, trained on the labels of ImageNet-21k and then 1k (google/vit-base-patch16-224)."""

    repository = "google/vit-base-patch16-224"
    outside_data = "ImageNet-21k"

    def __init__(self, config: ImageNet.Config, setup: Setup) -> None:
        super().__init__(config, setup)
        norm = partial(nn.LayerNorm, eps=1e-12)
        self.network = timm.create_model(
            "vit_base_patch16_224", img_size=config.input_size, num_classes=0, norm_layer=norm
        )
        tensors = in_timm_layout(self.tensors())
        if "pos_embed" in tensors:
            tensors["pos_embed"] = resample_abs_pos_embed(tensors["pos_embed"], [config.input_size // 16] * 2)
        load_strictly(self.network, tensors, unused=("classifier.", "pooler."))
        self.preprocess = Preprocess(config.input_size, mean=(0.5,) * 3, std=(0.5,) * 3)
