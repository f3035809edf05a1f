"""Public pathology encoders, as their authors run them. Their files on the hub omit or misstate this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from bench.transforms.preprocess import IMAGENET

from .frozen import Interpolation, Pooling

HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)


@dataclass(frozen=True)
class Card:
    statistics: tuple[tuple[float, float, float], tuple[float, float, float]]
    interpolation: Interpolation | None = None
    """`None` leaves it to the model's files."""
    pooling: Pooling = "cls"
    input_size: int = 224
    crop: float = 1.0
    timm_args: Mapping[str, Any] = field(default_factory=dict)
    model_type: str | None = None
    """The class of transformers that stands in for the repository's own code."""

    @property
    def settings(self) -> dict[str, Any]:
        mean, std = self.statistics
        settings = {"input_size": self.input_size, "mean": mean, "std": std}
        settings |= {"crop": self.crop, "pooling": self.pooling}
        if self.interpolation:
            settings["interpolation"] = self.interpolation
        return settings


class ConvStem(nn.Module):
    """CTransPath's patch embedding, for timm's Swin."""

    def __init__(self, img_size: int | tuple[int, int], embed_dim: int, **_: object) -> None:
        super().__init__()
        height, width = (img_size, img_size) if isinstance(img_size, int) else img_size
        self.grid_size = height // 4, width // 4
        layers: list[nn.Module] = []
        for before, after in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def set_input_size(self, img_size: tuple[int, int], patch_size: None = None) -> None:
        self.grid_size = img_size[0] // 4, img_size[1] // 4

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.norm(self.proj(images).permute(0, 2, 3, 1))  # (B, H/4, W/4, D)
        return tokens


SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
LAYER_SCALE: dict[str, Any] = {"img_size": 224, "init_values": 1e-5}
VIRCHOW = LAYER_SCALE | SWIGLU | {"mlp_ratio": 5.3375}
GIANT = LAYER_SCALE | {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334}
UNI2 = GIANT | SWIGLU | {"patch_size": 14, "depth": 24, "reg_tokens": 8, "no_embed_class": True}
GIGAPATH = GIANT | {"patch_size": 16, "depth": 40}
KAIKO = "kaiko_ai_towards_large_pathology_fms"

CARDS = {
    "MahmoodLab/UNI": Card(IMAGENET, "bilinear", timm_args=LAYER_SCALE),
    "MahmoodLab/UNI2-h": Card(IMAGENET, "bilinear", timm_args=UNI2),
    "paige-ai/Virchow": Card(IMAGENET, "bicubic", "cls+mean", timm_args=VIRCHOW),
    "paige-ai/Virchow2": Card(IMAGENET, "bicubic", "cls+mean", timm_args=VIRCHOW | {"reg_tokens": 4}),
    "owkin/phikon": Card(IMAGENET, "bilinear"),
    "owkin/phikon-v2": Card(IMAGENET),
    "bioptimus/H-optimus-0": Card(OPTIMUS, timm_args=LAYER_SCALE),
    "prov-gigapath/prov-gigapath": Card(IMAGENET, "bicubic", crop=224 / 256, timm_args=GIGAPATH),
    "histai/hibou-b": Card(HIBOU, "bicubic", model_type="dinov2_with_registers"),
    "histai/hibou-L": Card(HIBOU, "bicubic", model_type="dinov2_with_registers"),
    "kaiko-ai/midnight": Card(HALF, "bilinear", "cls+mean"),
    f"1aurent/vit_small_patch16_224.{KAIKO}": Card(HALF, "bilinear"),
    f"1aurent/vit_small_patch8_224.{KAIKO}": Card(HALF, "bilinear"),
    f"1aurent/vit_base_patch16_224.{KAIKO}": Card(HALF, "bilinear"),
    f"1aurent/vit_base_patch8_224.{KAIKO}": Card(HALF, "bilinear"),
    f"1aurent/vit_large_patch14_reg4_224.{KAIKO}": Card(HALF, "bilinear", timm_args={"img_size": 518}),
    "1aurent/vit_small_patch16_224.lunit_dino": Card(LUNIT),
    "1aurent/vit_small_patch8_224.lunit_dino": Card(LUNIT),
    "1aurent/vit_small_patch16_224.transpath_mocov3": Card(IMAGENET, timm_args={"num_heads": 12}),
    "1aurent/swin_tiny_patch4_window7_224.CTransPath": Card(
        IMAGENET, "bilinear", "mean", timm_args={"embed_layer": ConvStem}
    ),
}
OWN_PACKAGES = {"mahmoodlab/conch": "conch"}
"""Models that neither timm nor transformers can build."""


def card_of(repository: str) -> Card | None:
    """The hub ignores case."""
    return {name.lower(): card for name, card in CARDS.items()}.get(repository.lower())
