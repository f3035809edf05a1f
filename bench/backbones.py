"""The networks whose sizes a suite fixes, for any method to build on."""

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.errors import BenchError
from bench.interfaces.method import Setup
from bench.interfaces.settings import Architecture, TransformerSize

if TYPE_CHECKING:  # importing timm takes seconds, which a run that builds no network should not pay
    from timm.models import ResNet, VisionTransformer

M = TypeVar("M", bound=nn.Module)
LayerNorm: Any = partial(nn.LayerNorm, eps=1e-6)
MARK = "is_suite_backbone"


class Misfit(BenchError):
    """A method cannot start from the encoder of `--init`."""


def vit(sizes: Architecture, *, learned_positions: bool = False, **options: Any) -> "VisionTransformer":
    """A plain timm ViT, initialised as in MAE. Its output is the class token after the last norm.

    With `--init` it is that encoder's network, whose weights arrive once the method is built.
    """
    from timm.models.vision_transformer import VisionTransformer

    if (given := _from_init(sizes, "ViT", options)) is not None:
        given.pos_embed.requires_grad_(learned_positions)
        return cast(VisionTransformer, _marked(given))
    network = VisionTransformer(
        img_size=sizes.tile_size,
        patch_size=sizes.vit.patch,
        embed_dim=sizes.vit.width,
        depth=sizes.vit.depth,
        num_heads=sizes.vit.heads,
        norm_layer=LayerNorm,
        num_classes=0,
        weight_init="skip",
        **options,
    )
    assert network.cls_token is not None
    initialise_linear_layers(network)
    nn.init.xavier_uniform_(network.patch_embed.proj.weight.view(sizes.vit.width, -1))
    nn.init.normal_(network.cls_token, std=0.02)
    pos_embed = sincos_pos_embed(sizes.vit.width, sizes.tile_size // sizes.vit.patch)
    network.pos_embed = nn.Parameter(pos_embed, requires_grad=learned_positions)
    return _marked(network)


def resnet(sizes: Architecture, **options: Any) -> "ResNet":
    """A plain timm ResNet, initialised as in torchvision. Its output is the pooled last stage.

    The usual 7x7 stem has 64 channels and would cost a narrow network more than all its blocks, so those
    get the stem of three 3x3 convolutions, at their own width. With `--init` it is that encoder's network.
    """
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    if (given := _from_init(sizes, "ResNet", options)) is not None:
        return cast(ResNet, _marked(channels_last(given)))
    size = sizes.resnet
    network = ResNet(
        BasicBlock if size.block == "basic" else Bottleneck,  # type: ignore[arg-type]
        size.depths,
        channels=tuple(size.width * 2**stage for stage in range(4)),
        stem_type="" if size.width == 64 else "deep",
        stem_width=size.width // 2,
        zero_init_last=False,
        num_classes=0,
        **options,
    )
    return _marked(channels_last(network))


def _from_init(sizes: Architecture, kind: str, options: dict[str, Any]) -> Any:
    if not isinstance(sizes, Setup) or sizes.init is None:
        return None
    if sizes.init.kind != kind:
        raise Misfit(f"it trains a {kind}, and that encoder is a {sizes.init.kind}")
    return sizes.init.network.build(**options)


def backbones_of(model: nn.Module) -> list[nn.Module]:
    return list(filter(is_backbone, model.modules()))


def is_backbone(network: nn.Module) -> bool:
    """Whether `vit` or `resnet` built it, or the network that it is a copy of."""
    return MARK in vars(network)


def _marked(network: M) -> M:
    """In place of a subclass: folding BatchNorm relies on timm's exact class."""
    vars(network)[MARK] = True
    return network


def transformer_blocks(size: TransformerSize) -> nn.Sequential:
    """timm's, as in a ViT."""
    from timm.models.vision_transformer import Block

    blocks = (Block(size.width, size.heads, qkv_bias=True, norm_layer=LayerNorm) for _ in range(size.depth))
    return nn.Sequential(*blocks)


def last_outputs(blocks: nn.Sequential, tokens: Tensor, wanted: slice) -> Tensor:
    """`blocks(tokens)[:, wanted]`. In the last block, the other tokens serve only as keys and values."""
    from timm.models.vision_transformer import Attention, Block

    *earlier, last = blocks
    for block in earlier:
        tokens = block(tokens)
    attention: Any = getattr(last, "attn", None)
    if type(last) is not Block or type(attention) is not Attention or _has_extras(attention):
        outputs: Tensor = last(tokens)[:, wanted]
        return outputs
    parts = attention.qkv(last.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
    query, key, value = parts.permute(2, 0, 3, 1, 4)  # (B, heads, N, D / heads) each
    mixed = F.scaled_dot_product_attention(
        attention.q_norm(query[:, :, wanted]), attention.k_norm(key), value
    )
    kept = tokens[:, wanted] + last.drop_path1(last.ls1(attention.proj(mixed.transpose(1, 2).flatten(2))))
    return torch.add(kept, last.drop_path2(last.ls2(last.mlp(last.norm2(kept)))))


def _has_extras(attention: Any) -> bool:
    layers = (getattr(attention, name, None) for name in ("norm", "gate"))
    has_layers = any(layer is not None and not isinstance(layer, nn.Identity) for layer in layers)
    return has_layers or bool(attention.attn_drop.p or attention.proj_drop.p)


def output_of(backbone: Any, images: Tensor) -> Tensor:
    """`backbone(images)`, without the work of a ViT's last block that its class token does not need."""
    from timm.models.vision_transformer import VisionTransformer

    if type(backbone) is not VisionTransformer or backbone.global_pool != "token":
        outputs: Tensor = backbone(images)
        return outputs
    tokens = backbone.norm_pre(backbone.patch_drop(backbone._pos_embed(backbone.patch_embed(images))))
    return backbone.forward_head(backbone.norm(last_outputs(backbone.blocks, tokens, slice(1))))


def channels_last(network: M) -> M:
    """The memory layout in which convolutions are fastest."""
    return network.to(memory_format=torch.channels_last)


def initialise_linear_layers(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)


def sincos_pos_embed(width: int, grid: int) -> Tensor:
    """(1, 1 + grid², width): zeros for the class token, then for each patch its column and its row."""
    frequencies = 10000 ** (-torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    patches = torch.arange(grid * grid)[:, None]
    column, row = patches % grid * frequencies, patches // grid * frequencies
    table = torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1).float()
    return torch.cat([torch.zeros(1, width), table])[None]
