"""TransPath's hybrid of a CNN and a transformer. Modules bear the names of the released checkpoint."""

from collections import OrderedDict

import torch
from timm.layers import StdConv2d, resample_abs_pos_embed
from torch import Tensor, nn
from torch.nn import functional as F

from bench.backbones import LayerNorm, channels_last
from bench.interfaces.settings import ResNetSize, TransformerSize

DROPOUT = 0.1
STRIDE = 16


class Hybrid(nn.Module):
    """Its output is the class token after the last norm."""

    num_prefix_tokens = 1

    def __init__(self, side: int, cnn: ResNetSize, transformer: TransformerSize) -> None:
        super().__init__()
        self.num_features = transformer.width
        self.embeddings = Embeddings(side, cnn, transformer.width)
        blocks = nn.Sequential(*(Block(transformer) for _ in range(transformer.depth)))
        self.encoder = _named(layer=blocks, encoder_norm=LayerNorm(transformer.width))

    def forward_features(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.encoder(self.embeddings(images))
        return tokens

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_features(images)[:, 0]


class Embeddings(nn.Module):
    def __init__(self, side: int, cnn: ResNetSize, width: int) -> None:
        super().__init__()
        self.hybrid_model = channels_last(_cnn(cnn))
        self.patch_embeddings = nn.Conv2d(16 * cnn.width, width, 1)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + (side // STRIDE) ** 2, width))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embeddings(self.hybrid_model(images))
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches.flatten(2).mT], dim=1)
        pos_embed = resample_abs_pos_embed(self.position_embeddings, list(patches.shape[2:]))  # small views
        return F.dropout(tokens + pos_embed, DROPOUT, self.training)


def _cnn(size: ResNetSize) -> nn.Sequential:
    """A ResNet with its last two stages merged: ResNet-50's (3, 4, 6, 3) gives (3, 4, 9)."""
    groups, channels, stages = size.width // 2, size.width, {}
    root = _named(conv=_conv(3, channels, 7, 2), gn=nn.GroupNorm(groups, channels, 1e-6), relu=nn.ReLU())
    for stage, depth in enumerate([*size.depths[:2], sum(size.depths[2:])]):
        units = {}
        for unit in range(depth):
            inner, stride = size.width * 2**stage, 2 if stage and not unit else 1
            units[f"unit{unit + 1}"], channels = Bottleneck(channels, inner, stride, groups), 4 * inner
        stages[f"block{stage + 1}"] = _named(**units)
    return _named(root=root, pool=nn.MaxPool2d(3, stride=2, padding=0), body=_named(**stages))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, inner: int, stride: int, groups: int) -> None:
        super().__init__()
        outer = 4 * inner
        self.conv1, self.gn1 = _conv(channels, inner, 1), nn.GroupNorm(groups, inner, 1e-6)
        self.conv2, self.gn2 = _conv(inner, inner, 3, stride), nn.GroupNorm(groups, inner, 1e-6)
        self.conv3, self.gn3 = _conv(inner, outer, 1), nn.GroupNorm(groups, outer, 1e-6)
        projects = channels != outer
        self.downsample = _conv(channels, outer, 1, stride) if projects else nn.Identity()
        self.gn_proj = nn.GroupNorm(outer, outer) if projects else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.gn2(self.conv2(self.gn1(self.conv1(maps)).relu_())).relu_()
        return F.relu_(self.gn3(self.conv3(inner)) + self.gn_proj(self.downsample(maps)))


class Block(nn.Module):
    def __init__(self, size: TransformerSize) -> None:
        super().__init__()
        self.attention_norm, self.attn = LayerNorm(size.width), Attention(size)
        self.ffn_norm = LayerNorm(size.width)
        self.drop_path: nn.Module = nn.Identity()  # fine-tuning fills it
        self.ffn = _named(
            fc1=nn.Linear(size.width, 4 * size.width),
            gelu=nn.GELU(),
            drop1=nn.Dropout(DROPOUT),
            fc2=nn.Linear(4 * size.width, size.width),
            drop2=nn.Dropout(DROPOUT),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.attention_norm(tokens)))
        return torch.add(tokens, self.drop_path(self.ffn(self.ffn_norm(tokens))))


class Attention(nn.Module):
    def __init__(self, size: TransformerSize) -> None:
        super().__init__()
        self.heads = size.heads
        self.query, self.key, self.value, self.out = (nn.Linear(size.width, size.width) for _ in range(4))
        self.ta_layer = TokenExcitation(size.width, max(1, size.width // 16))

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            part(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)  # (B, heads, N, D / heads)
            for part in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        excited: Tensor = self.ta_layer(self.out(mixed))
        return excited


class TokenExcitation(nn.Module):
    """TAE: every token's channels are scaled by g = sigmoid(W₂·ReLU(W₁·mean of all tokens))."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            nn.Linear(width, hidden, bias=False),
            nn.ReLU(),
            nn.Linear(hidden, width, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mul(self.fc(tokens.mean(dim=1, keepdim=True)))


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    """With each filter's weights standardised."""
    return StdConv2d(inputs, outputs, kernel, stride=stride, padding=kernel // 2, eps=1e-5)


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))
