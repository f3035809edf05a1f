"""The tensors of transformers' ViT, DINOv2 and ResNet under timm's names."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

RENAMED: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.(attention\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.(weights_out|down_proj)": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^embedder\.embedder": "layer.0",
    r"^encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
JOINED = {
    ".attn.qkv.": (".attn.q.", ".attn.k.", ".attn.v."),
    ".mlp.fc1.": (".mlp.gate_proj.", ".mlp.up_proj."),
}


def in_timm_layout(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From a file or from a loaded model, whose names differ between versions of transformers."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for whole, (first, *others) in JOINED.items():
        for name in [name for name in renamed if first in name]:
            parts = [name.replace(first, part) for part in (first, *others)]
            if all(part in renamed for part in parts):
                renamed[name.replace(first, whole)] = torch.cat([renamed.pop(part) for part in parts])
    return renamed
