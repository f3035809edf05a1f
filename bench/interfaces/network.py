"""A network and its input in plain values, from which both can be built again."""

from typing import Any, Literal

from bench.errors import BenchError
from bench.interfaces.settings import Continued, Settings


class ModelArguments(Settings):
    """All that a file may pass to timm, which has other arguments that read files or download."""

    img_size: int | None = None
    patch_size: int | None = None
    embed_dim: int | None = None
    depth: int | None = None
    num_heads: int | None = None
    mlp_ratio: float | None = None
    qkv_bias: bool | None = None
    init_values: float | None = None
    reg_tokens: int | None = None
    no_embed_class: bool | None = None
    pre_norm: bool | None = None
    global_pool: Literal["avg"] | None = None
    fc_norm: bool | None = None
    layers: tuple[int, ...] | None = None
    channels: tuple[int, ...] | None = None
    stem_type: str | None = None
    stem_width: int | None = None


class TimmRecipe(Settings):
    architecture: str
    model_args: ModelArguments = ModelArguments()

    def build(self, classes: int = 0, **options: Any) -> Any:
        import timm

        if not timm.is_model(self.architecture) or ":" in self.architecture:
            raise BenchError(f"timm has no architecture {self.architecture}. Upgrade timm.")
        arguments = self.model_args.model_dump(exclude_none=True) | options
        return timm.create_model(self.architecture, num_classes=classes, **arguments)


class Standardising(Settings):
    """The arguments of `Preprocess`."""

    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    margins: tuple[int, int]
    mode: Literal["bilinear", "bicubic"]


class Init(Settings):
    """The encoder that a continued pretraining starts from, without its weights."""

    kind: Literal["ViT", "ResNet"]
    network: TimmRecipe
    preprocess: Standardising
    continued: Continued
