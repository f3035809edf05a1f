"""Describing a network so that timm alone can build it."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import timm
import torch
from timm.models import ResNet, VisionTransformer
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from bench.errors import BenchError
from bench.interfaces.encoder import Encoder
from bench.interfaces.settings import Readout, Settings
from bench.readout import ClassAndMean, LastStages, joined
from bench.transforms.preprocess import Preprocess

TOLERANCE = 1e-3


class ModelArguments(Settings):
    """All that a file may pass to timm, which has other arguments that read files or download."""

    img_size: int | None = None
    patch_size: int | None = None
    embed_dim: int | None = None
    depth: int | None = None
    num_heads: int | None = None
    layers: tuple[int, ...] | None = None
    channels: tuple[int, ...] | None = None
    stem_type: str | None = None
    stem_width: int | None = None


class TimmRecipe(Settings):
    architecture: str
    model_args: ModelArguments = ModelArguments()

    def build(self, classes: int = 0) -> Any:
        if not timm.is_model(self.architecture) or ":" in self.architecture:
            raise BenchError(f"timm has no architecture {self.architecture}. Upgrade timm.")
        arguments = self.model_args.model_dump(exclude_none=True)
        return timm.create_model(self.architecture, num_classes=classes, **arguments)


class InTimm(NamedTuple):
    recipe: TimmRecipe
    network: Any
    readout: Readout | None
    """Set if the features join more than the network's own output."""
    state: dict[str, Tensor]
    """With the head under timm's name for it. A head on joined features is wider than timm's own, so timm
    refuses it, and never gives anything but the classifier's logits."""


@torch.no_grad()
def in_timm(encoder: Encoder, head: nn.Linear | None, tiles: Tensor) -> InTimm | None:
    """A network of timm with these weights, if one is found that gives the same outputs."""
    if type(encoder) is not Encoder or type(encoder.preprocess) is not Preprocess:
        return None
    wanted = head(encoder(tiles)) if head else encoder(tiles)
    backbone, readout, images = encoder.network, None, encoder.preprocess(tiles)
    if isinstance(backbone, ClassAndMean | LastStages):
        backbone, readout = backbone.network, backbone.readout
    for recipe in _guesses(backbone, encoder.preprocess.size):
        try:
            network = recipe.build(head.out_features if head and not readout else 0).eval()
            weights = deepcopy(dict(backbone.state_dict()))
            place = network.pretrained_cfg.get("classifier")
            state = weights | (head.state_dict(prefix=f"{place}.") if head else {})
            if readout:
                network.load_state_dict(weights)
                features = joined(network, readout)(images)
                outputs = head(features) if head else features
            else:
                network.load_state_dict(state)
                outputs = network(images)
        except (RuntimeError, TypeError, AssertionError):
            continue
        if outputs.shape == wanted.shape and (outputs - wanted).norm() <= TOLERANCE * wanted.norm():
            return InTimm(recipe, network, readout, state)
    return None


def _guesses(network: Any, size: int) -> Iterator[TimmRecipe]:
    if name := getattr(network, "pretrained_cfg", {}).get("architecture"):
        yield TimmRecipe(architecture=name)
        yield TimmRecipe(architecture=name, model_args=ModelArguments(img_size=size))
    if isinstance(network, VisionTransformer):
        vit: Any = network
        arguments = ModelArguments(
            img_size=size,
            patch_size=vit.patch_embed.patch_size[0],
            embed_dim=vit.embed_dim,
            depth=len(vit.blocks),
            num_heads=vit.blocks[0].attn.num_heads,
        )
        yield TimmRecipe(architecture="vit_base_patch16_224", model_args=arguments)
    if isinstance(network, ResNet):
        stages: list[Any] = [getattr(network, f"layer{number}") for number in (1, 2, 3, 4)]
        arguments = ModelArguments(
            layers=tuple(map(len, stages)),
            channels=tuple(stage[0].conv1.out_channels for stage in stages),
            stem_type="deep" if isinstance(network.conv1, nn.Sequential) else "",
            stem_width=stages[0][0].conv1.in_channels // 2,
        )
        bottleneck = isinstance(stages[0][0], Bottleneck)
        yield TimmRecipe(architecture="resnet50" if bottleneck else "resnet18", model_args=arguments)


def timm_config(
    recipe: TimmRecipe, network: Any, preprocess: Preprocess, classes: tuple[str, ...]
) -> dict[str, Any]:
    """The keys of a `config.json` that timm reads."""
    resized = preprocess.size + sum(preprocess.margins) + (0.01 if any(preprocess.margins) else 0)
    about = {
        "input_size": [3, preprocess.size, preprocess.size],
        "interpolation": preprocess.mode,
        "crop_pct": preprocess.size / resized,
        "crop_mode": "center",
        "mean": preprocess.mean.flatten().tolist(),
        "std": preprocess.std.flatten().tolist(),
        "num_classes": len(classes),
    }
    about |= {key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
    # Without this, timm builds every ViT for 224 px, and resamples the position embeddings to that.
    about["fixed_input_size"] = network.pretrained_cfg.get("fixed_input_size", False)
    config = recipe.model_dump(exclude_none=True) | {"num_classes": len(classes), "pretrained_cfg": about}
    if classes:
        config["label_names"] = list(classes)
    return config
