"""Describing a network so that timm alone can build it."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.interfaces.encoder import Encoder
from bench.interfaces.network import ModelArguments, Standardising, TimmRecipe
from bench.interfaces.settings import Readout
from bench.readout import ClassAndMean, LastStages, joined
from bench.training.layers import STAGES
from bench.transforms.preprocess import Preprocess

TOLERANCE = 1e-3


class InTimm(NamedTuple):
    recipe: TimmRecipe
    network: Any
    preprocess: Standardising
    readout: Readout | None
    """Set if the features join more than the network's own output."""
    state: dict[str, Tensor]
    """With the head under timm's name for it. A head on joined features is wider than timm's own, so timm
    refuses it, and never gives anything but the classifier's logits."""


def pattern(side: int) -> Tensor:
    """(2, 3, side, side): fixed waves in the colours of H&E."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, side, dtype=torch.float64)] * 2, indexing="ij")
    waves = torch.stack([(40 * x * y).sin(), (23 * x + 9 * y).cos(), (31 * y * y).sin(), (17 * x).cos()])
    stains = torch.tensor([[0.3, 0.4, 0.2], [0.05, 0.3, 0.2]])
    density = (waves.view(2, 2, 1, side, side) + 1) * stains[..., None, None]
    return (255 * (-density.sum(dim=1)).exp()).to(torch.uint8)


def alike(found: Tensor, wanted: Tensor, tolerance: float = TOLERANCE) -> bool:
    return found.shape == wanted.shape and bool((found - wanted).norm() <= tolerance * wanted.norm())


def standardising(encoder: Encoder) -> Standardising | None:
    """`None` if the encoder does anything else to its tiles."""
    steps = encoder.preprocess
    if type(encoder) is not Encoder or type(steps) is not Preprocess:
        return None
    values = {name: getattr(steps, name) for name in ("size", "margins", "mode")}
    statistics = {name: getattr(steps, name).flatten().expand(3).tolist() for name in ("mean", "std")}
    return Standardising.model_validate(values | statistics)


@torch.no_grad()
def in_timm(encoder: Encoder, head: nn.Linear | None, tiles: Tensor) -> InTimm | None:
    """A network of timm with these weights, if one is found that gives the same outputs.

    A network of another library may offer its likeness in timm as `as_timm()`.
    """
    if (preprocess := standardising(encoder)) is None:
        return None
    wanted = head(encoder(tiles)) if head else encoder(tiles)
    backbone, readout, images = encoder.network, None, encoder.preprocess(tiles)
    if as_timm := getattr(backbone, "as_timm", None):
        backbone = as_timm() or backbone
    if isinstance(backbone, ClassAndMean | LastStages):
        backbone, readout = backbone.network, backbone.readout
    for recipe in _guesses(backbone, preprocess.size):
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
        except (RuntimeError, TypeError, AssertionError, AttributeError):
            continue
        if alike(outputs, wanted):
            return InTimm(recipe, network, preprocess, readout, state)
    return None


def _guesses(network: Any, size: int) -> Iterator[TimmRecipe]:
    from timm.models import VisionTransformer

    name = getattr(network, "pretrained_cfg", {}).get("architecture")
    if isinstance(network, VisionTransformer):  # first, since its name may stand for a far larger network
        with suppress(AttributeError):  # a hybrid, or blocks of another kind
            recipe = _vit_recipe(network, size)
            if name:
                yield recipe.model_copy(update={"architecture": name})
            yield recipe
    if name:
        yield TimmRecipe(architecture=name)
        yield TimmRecipe(architecture=name, model_args=ModelArguments(img_size=size))
    if all(isinstance(getattr(network, stage, None), nn.Sequential) for stage in STAGES):
        with suppress(AttributeError):  # the name of a ResNet's stages, and other blocks
            yield _resnet_recipe(network)


def _vit_recipe(vit: Any, size: int) -> TimmRecipe:
    from timm.layers import GluMlp

    block, width = vit.blocks[0], vit.embed_dim
    arguments = {
        "img_size": size,
        "patch_size": vit.patch_embed.patch_size[0],
        "embed_dim": width,
        "depth": len(vit.blocks),
        "num_heads": block.attn.num_heads,
    }
    # No argument that JSON can hold asks timm for a gated MLP, so those start from an architecture with one.
    is_gated, tensors = isinstance(block.mlp, GluMlp), block.state_dict()
    hidden = len(tensors["mlp.fc1.weight"]) if "mlp.fc1.weight" in tensors else 4 * width
    if is_gated or hidden != 4 * width:
        arguments["mlp_ratio"] = (hidden + 0.5) / width  # timm rounds down
    if is_gated or "ls1.gamma" in tensors:
        arguments["init_values"] = 1e-5 if "ls1.gamma" in tensors else 0
    if "attn.qkv.bias" not in tensors:
        arguments["qkv_bias"] = False
    if vit.num_reg_tokens:
        arguments["reg_tokens"] = vit.num_reg_tokens
    if vit.no_embed_class:
        arguments["no_embed_class"] = True
    if not isinstance(vit.norm_pre, nn.Identity):
        arguments["pre_norm"] = True
    if vit.global_pool == "avg":
        arguments |= {"global_pool": "avg", "fc_norm": not isinstance(vit.fc_norm, nn.Identity)}
    architecture = "vit_giant_patch14_dinov2" if is_gated else "vit_base_patch16_224"
    return TimmRecipe(architecture=architecture, model_args=ModelArguments(**arguments))


def _resnet_recipe(resnet: Any) -> TimmRecipe:
    """Of timm's or torchvision's."""
    stages = [getattr(resnet, stage) for stage in STAGES]
    arguments = ModelArguments(
        layers=tuple(map(len, stages)),
        channels=tuple(stage[0].conv1.out_channels for stage in stages),
        stem_type="deep" if isinstance(resnet.conv1, nn.Sequential) else "",
        stem_width=stages[0][0].conv1.in_channels // 2,
    )
    is_bottleneck = hasattr(stages[0][0], "conv3")
    return TimmRecipe(architecture="resnet50" if is_bottleneck else "resnet18", model_args=arguments)


def timm_config(
    recipe: TimmRecipe, network: Any, preprocess: Standardising, classes: tuple[str, ...]
) -> dict[str, Any]:
    """The keys of a `config.json` that timm reads."""
    resized = preprocess.size + sum(preprocess.margins) + (0.01 if any(preprocess.margins) else 0)
    about = {
        "input_size": [3, preprocess.size, preprocess.size],
        "interpolation": preprocess.mode,
        "crop_pct": preprocess.size / resized,
        "crop_mode": "center",
        "mean": list(preprocess.mean),
        "std": list(preprocess.std),
        "num_classes": len(classes),
    }
    about |= {key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
    # Without this, timm builds every ViT for 224 px, and resamples the position embeddings to that.
    about["fixed_input_size"] = network.pretrained_cfg.get("fixed_input_size", False)
    config = recipe.model_dump(exclude_none=True) | {"num_classes": len(classes), "pretrained_cfg": about}
    if classes:
        config["label_names"] = list(classes)
    return config
