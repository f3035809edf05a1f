"""The encoder of `--init`, and the methods that can start from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import gcd
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.backbones import Misfit, backbones_of, resnet, vit
from bench.engine.step import Context, Node
from bench.errors import BenchError
from bench.interfaces.method import Method, Setup
from bench.interfaces.network import Init
from bench.interfaces.settings import Continued, Readout, ResNetSize, Settings, TransformerSize, VitSize
from bench.readout import read_out
from bench.steps.origin import Origin
from bench.training.continued import built
from bench.weights.plain_timm import alike, in_timm, pattern, standardising

if TYPE_CHECKING:
    from bench.steps.pretrain import Initialise

SMALL = Setup(
    tile_size=32,
    vit=VitSize(patch=8, width=16, depth=1, heads=1),
    decoder=TransformerSize(width=16, depth=1, heads=1),
    resnet=ResNetSize(block="basic", depths=(1, 1, 1, 1), width=8),
    tiles=16,
    classes=2,
    batch_size=8,
)


@dataclass(frozen=True, eq=False)
class StartingPoint:
    origin: Origin
    replaces: dict[str, Any]
    """What it changes of a method's Setup."""
    state: dict[str, Tensor]
    """Of its network in timm."""
    features: Tensor
    """Of `pattern()`."""

    @property
    def size(self) -> int:
        return int(self.replaces["tile_size"])

    @torch.no_grad()
    def build(self, method: type[Method], config: Settings, setup: Setup) -> Method:
        """Every backbone of the method gets the weights, its teacher's too."""
        model = built(method, config, setup.model_copy(update=self.replaces))
        if not _has_only(model, self.state):
            raise Misfit("it trains a network of its own")
        for backbone in backbones_of(model):
            backbone.load_state_dict(self.state)
        if not alike(read_out(model.encoder(), model.setup)(pattern(self.size)), self.features):
            raise Misfit("its encoder is more than the backbone behind the method's own Preprocess")
        return model.train()

    def fitting(self, specs: Iterable[tuple[type[Method], Settings]]) -> Iterator[str]:
        """The methods that train its kind of backbone. A small one tells, however large the encoder is."""
        state = (vit if self.replaces["init"].kind == "ViT" else resnet)(SMALL).state_dict()
        for method, config in specs:
            with suppress(Exception):  # a plug-in that cannot be built so is not named
                if _has_only(method(config, SMALL), state):
                    yield method.name


def _has_only(model: Method, state: Mapping[str, Tensor]) -> bool:
    """Whether it has backbones, and these tensors would fill each."""
    wanted = {name: value.shape for name, value in state.items()}
    found = [{name: value.shape for name, value in one.state_dict().items()} for one in backbones_of(model)]
    return bool(found) and all(shapes == wanted for shapes in found)


@dataclass(frozen=True)
class Start(Node[StartingPoint]):
    """It builds the encoder anew and reads no cache, so that a dry run can tell a misfit too."""

    model: Initialise
    continued: Continued

    @torch.no_grad()
    def compute(self, context: Context) -> StartingPoint:
        with torch.random.fork_rng(devices=[]):
            model = self.model.build()
            encoder = read_out(model.encoder(), model.setup)
            preprocess = standardising(encoder)
            found = preprocess and in_timm(encoder, None, pattern(preprocess.size))
        if not (preprocess and found and (kind := _kind(found.network, preprocess.size))):
            raise BenchError(
                f"No method can start from {self.model.method.name}: it is no ViT with a class token and no "
                "ResNet of timm, behind plain resizing and normalising. Score it frozen, with --method."
            )
        network, suite_vit = found.network, self.model.sizes.vit
        if kind == "ViT":
            patch, heads = network.patch_embed.patch_size[0], network.blocks[0].attn.num_heads
            size = VitSize(patch=patch, width=network.embed_dim, depth=len(network.blocks), heads=heads)
        else:  # unused, but a Setup's patches must divide its tiles
            size = suite_vit.model_copy(
                update={"patch": gcd(suite_vit.patch, preprocess.size // 2, preprocess.size)}
            )
        init = Init.model_validate(
            {"kind": kind, "network": found.recipe, "preprocess": preprocess, "continued": self.continued}
        )
        replaces = {
            "init": init,
            "tile_size": preprocess.size,
            "mean": preprocess.mean,
            "std": preprocess.std,
        }
        replaces |= {"vit": size, "readout": found.readout or Readout()}
        return StartingPoint(
            Origin.of(model, self.model.sizes.tile_size),
            replaces,
            found.state,
            encoder(pattern(preprocess.size)),
        )

    def fill_in(self, config: Settings, context: Context) -> Settings:
        """With the side of the views, unless that was given."""
        if getattr(config, "view_size", 0) is not None:
            return config
        return config.model_copy(
            update={"view_size": round(self.continued.view_fraction * context.get(self).size)}
        )


def _kind(network: Any, size: int) -> str | None:
    from timm.models import ResNet, VisionTransformer

    if type(network) is ResNet:
        return "ResNet"
    if type(network) is not VisionTransformer or network.cls_token is None or network.pos_embed is None:
        return None
    is_plain = isinstance(getattr(network.patch_embed, "proj", None), nn.Conv2d)
    has_grid = network.patch_embed.grid_size[0] * network.patch_embed.patch_size[0] == size
    return "ViT" if is_plain and has_grid and not hasattr(network.patch_embed, "backbone") else None
