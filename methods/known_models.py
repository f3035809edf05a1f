"""Public pathology encoders, as their authors run them. Their files on the hub omit or misstate this."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench import BenchError, register
from bench.transforms.preprocess import IMAGENET

from .frozen import Family
from .hub_model import Card, HubModel
from .timm_network import SWIGLU

HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)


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


LAYER_SCALE: dict[str, Any] = {"img_size": 224, "init_values": 1e-5}
VIRCHOW = LAYER_SCALE | SWIGLU | {"mlp_ratio": 5.3375}
GIANT = LAYER_SCALE | {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334}
UNI2_H = GIANT | SWIGLU | {"patch_size": 14, "depth": 24, "reg_tokens": 8, "no_embed_class": True}
GIGAPATH = GIANT | {"patch_size": 16, "depth": 40}
KAIKO = "kaiko_ai_towards_large_pathology_fms"

OWN_PACKAGES = {"mahmoodlab/conch": "conch"}
"""Models that neither timm nor transformers can build."""
ORIGINS = {
    "facebook/dinov2-": ("LVD-142M", "Apache-2.0"),
    "google/vit-base-patch16-224": ("ImageNet-21k", "Apache-2.0"),
    "microsoft/resnet-": ("ImageNet-1k", "Apache-2.0"),
}
"""The training data and licence of general encoders, by the start of their names."""


class Known(HubModel):
    on_request = True


@register("uni")
class UNI(Known):
    """UNI, a ViT-L/16. Gated: ask for access at MahmoodLab/UNI, then `hf auth login`."""

    repository = "MahmoodLab/UNI"
    outside_data, licence = "Mass-100K", "CC BY-NC-ND 4.0"
    card = Card(IMAGENET, "bilinear", timm_args=LAYER_SCALE)


@register("uni2-h")
class UNI2(Known):
    """UNI2-h, a ViT-H/14. Gated: ask for access at MahmoodLab/UNI2-h, then `hf auth login`."""

    repository = "MahmoodLab/UNI2-h"
    outside_data, licence = "Mass General Brigham slides", "CC BY-NC-ND 4.0"
    card = Card(IMAGENET, "bilinear", timm_args=UNI2_H)


@register("virchow")
class Virchow(Known):
    """Virchow, a ViT-H/14. Gated: ask for access at paige-ai/Virchow, then `hf auth login`."""

    repository = "paige-ai/Virchow"
    outside_data, licence = "MSKCC slides", "Apache-2.0"
    card = Card(IMAGENET, "bicubic", "cls+mean", timm_args=VIRCHOW)


@register("virchow2")
class Virchow2(Known):
    """Virchow2, a ViT-H/14. Gated: ask for access at paige-ai/Virchow2, then `hf auth login`."""

    repository = "paige-ai/Virchow2"
    outside_data, licence = "MSKCC slides", "CC BY-NC-ND 4.0"
    card = Card(IMAGENET, "bicubic", "cls+mean", timm_args=VIRCHOW | {"reg_tokens": 4})


@register("phikon")
class Phikon(Known):
    """Phikon, a ViT-B/16."""

    repository = "owkin/phikon"
    outside_data, licence = "TCGA", "Owkin non-commercial"
    card = Card(IMAGENET, "bilinear")


@register("phikon-v2")
class Phikon2(Known):
    """Phikon-v2, a ViT-L/16."""

    repository = "owkin/phikon-v2"
    outside_data, licence = "TCGA, CPTAC, GTEx and more", "Owkin non-commercial"
    card = Card(IMAGENET)


@register("h-optimus-0")
class HOptimus(Known):
    """A ViT-g/14. Gated: ask for access at bioptimus/H-optimus-0, then `hf auth login`."""

    repository = "bioptimus/H-optimus-0"
    outside_data, licence = "private slides", "Apache-2.0"
    card = Card(OPTIMUS, timm_args=LAYER_SCALE)


@register("gigapath")
class GigaPath(Known):
    """A ViT-g/16. Gated: ask for access at prov-gigapath/prov-gigapath, then `hf auth login`."""

    repository = "prov-gigapath/prov-gigapath"
    outside_data, licence = "Providence slides", "Apache-2.0, with conditions"
    card = Card(IMAGENET, "bicubic", crop=224 / 256, timm_args=GIGAPATH)


@register("hibou-b")
class HibouB(Known):
    """Hibou-B, a ViT-B/14. Gated: ask for access at histai/hibou-b, then `hf auth login`."""

    repository = "histai/hibou-b"
    outside_data, licence = "HistAI slides", "Apache-2.0"
    card = Card(HIBOU, "bicubic", model_type="dinov2_with_registers")


@register("hibou-l")
class HibouL(Known):
    """Hibou-L, a ViT-L/14. Gated: ask for access at histai/hibou-L, then `hf auth login`."""

    repository = "histai/hibou-L"
    outside_data, licence = "HistAI slides", "Apache-2.0"
    card = Card(HIBOU, "bicubic", model_type="dinov2_with_registers")


@register("midnight")
class Midnight(Known):
    """Midnight-12k, a ViT-g/14."""

    repository = "kaiko-ai/midnight"
    outside_data, licence = "TCGA", "MIT"
    card = Card(HALF, "bilinear", "cls+mean")


@register("kaiko-s16")
class KaikoS16(Known):
    """kaiko's ViT-S/16, in a third party's copy."""

    repository = f"1aurent/vit_small_patch16_224.{KAIKO}"
    outside_data, licence = "TCGA", "kaiko non-commercial"
    card = Card(HALF, "bilinear")


@register("kaiko-s8")
class KaikoS8(Known):
    """kaiko's ViT-S/8, in a third party's copy."""

    repository = f"1aurent/vit_small_patch8_224.{KAIKO}"
    outside_data, licence = "TCGA", "kaiko non-commercial"
    card = Card(HALF, "bilinear")


@register("kaiko-b16")
class KaikoB16(Known):
    """kaiko's ViT-B/16, in a third party's copy."""

    repository = f"1aurent/vit_base_patch16_224.{KAIKO}"
    outside_data, licence = "TCGA", "kaiko non-commercial"
    card = Card(HALF, "bilinear")


@register("kaiko-b8")
class KaikoB8(Known):
    """kaiko's ViT-B/8, in a third party's copy."""

    repository = f"1aurent/vit_base_patch8_224.{KAIKO}"
    outside_data, licence = "TCGA", "kaiko non-commercial"
    card = Card(HALF, "bilinear")


@register("kaiko-l14")
class KaikoL14(Known):
    """kaiko's ViT-L/14, in a third party's copy."""

    repository = f"1aurent/vit_large_patch14_reg4_224.{KAIKO}"
    outside_data, licence = "TCGA", "kaiko non-commercial"
    card = Card(HALF, "bilinear", timm_args={"img_size": 518})


@register("lunit-s16")
class LunitS16(Known):
    """Lunit's DINO ViT-S/16, in a third party's copy."""

    repository = "1aurent/vit_small_patch16_224.lunit_dino"
    outside_data, licence = "TCGA", "Lunit non-commercial"
    card = Card(LUNIT)


@register("lunit-s8")
class LunitS8(Known):
    """Lunit's DINO ViT-S/8, in a third party's copy."""

    repository = "1aurent/vit_small_patch8_224.lunit_dino"
    outside_data, licence = "TCGA", "Lunit non-commercial"
    card = Card(LUNIT)


@register("transpath-moco-v3")
class TransPathMoCo(Known):
    """The ViT-S/16 that TransPath's authors trained by MoCo v3, in a third party's copy."""

    repository = "1aurent/vit_small_patch16_224.transpath_mocov3"
    outside_data, licence = "TCGA and PAIP", "GPL-3.0"
    card = Card(IMAGENET, timm_args={"num_heads": 12})


@register("ctranspath")
class CTransPath(Known):
    """CTransPath, a Swin-T, in a third party's copy."""

    repository = "1aurent/swin_tiny_patch4_window7_224.CTransPath"
    outside_data, licence = "TCGA and PAIP", "GPL-3.0, non-commercial"
    card = Card(IMAGENET, "bilinear", "mean", timm_args={"embed_layer": ConvStem})


KNOWN = {model.repository.lower(): model for model in Known.__subclasses__()}  # the hub ignores case


@register("hf:REPO")
class AnyHubModel(HubModel):
    """Any timm or transformers encoder on the Hugging Face hub, frozen: hf:facebook/dinov2-small."""

    def __init_subclass__(cls) -> None:
        cls.repository, name = cls.argument(), cls.argument().lower()
        if known := KNOWN.get(name):
            cls.card, cls.outside_data, cls.licence = known.card, known.outside_data, known.licence
        for start, origin in ORIGINS.items():
            if name.startswith(start):
                cls.outside_data, cls.licence = origin

    @classmethod
    def downloads(cls, config: Family.Config) -> Sequence[Path]:
        if package := OWN_PACKAGES.get(cls.repository.lower()):
            raise BenchError(
                f"{cls.repository} loads only through its authors' package, {package}. "
                "Call that from an adapter: see `bench new method`."
            )
        return super().downloads(config)
