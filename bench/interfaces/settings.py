"""Typed, frozen settings, and the model sizes that a suite fixes."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from bench.storage import content_hash

ProperFraction = Annotated[float, Field(ge=0, lt=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class Settings(BaseModel):
    """A `Path` among them is an input: cache keys and records hold its name and content, never its place."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _in_any_case(cls, value: object, about: ValidationInfo) -> object:
        kind = cls.model_fields[str(about.field_name)].annotation
        if isinstance(value, str) and get_origin(kind) is Literal and value.lower() in get_args(kind):
            return value.lower()
        return value

    @field_validator("*")
    @classmethod
    def _existing(cls, value: object) -> object:
        return _on_paths(value, _found) if _has_paths(value) else value

    @field_serializer("*", mode="wrap", when_used="json")
    def _by_content(self, value: object, serialise: SerializerFunctionWrapHandler) -> object:
        return _on_paths(value, _stamp) if _has_paths(value) else serialise(value)


def _has_paths(value: object) -> bool:
    if isinstance(value, dict | tuple | list):
        return any(map(_has_paths, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Path)


def _on_paths(value: object, change: Callable[[Path], object]) -> object:
    if isinstance(value, dict):
        return {key: _on_paths(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_on_paths(item, change) for item in value)
    return change(value) if isinstance(value, Path) else value


def _found(path: Path) -> Path:
    if not path.expanduser().exists():
        raise ValueError("There is no such file or folder. Check the path")
    return path.expanduser().absolute()


def _stamp(path: Path) -> str:
    return f"{path.name}@{content_hash(path)[:12]}"


class TransformerSize(Settings):
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.width % self.heads or self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4 and of heads ({self.heads})")
        return self


class VitSize(TransformerSize):
    patch: PositiveInt


class ResNetSize(Settings):
    block: Literal["basic", "bottleneck"]
    depths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    width: Annotated[int, Field(gt=0, multiple_of=8)]
    """Of the first stage. Each later one doubles it."""


class Readout(Settings):
    """Which features a backbone gives to the evaluations, the same for a method and for its floor."""

    vit: Literal["cls", "cls+mean"] = "cls"
    """The class token, or that joined to the mean of the patch tokens."""
    resnet_stages: Annotated[int, Field(ge=1, le=4)] = 1
    """So many of the last stages, each pooled, side by side."""


class RecipeSettings(Settings):
    """They fit a method's views and optimiser to small tiles and short runs. The defaults change nothing."""

    symmetries: bool = False
    """The square's eight turns and mirror images, in place of flips."""
    hed_scale: ProperFraction = 0
    hed_shift: NonNegativeFloat = 0
    """With either, HED jitter takes the place of the method's own colour changes and blur."""
    smallest_crop: ProperFraction = 0
    """No view but a local crop shows less of the tile's area."""
    optimiser: Literal["own", "adamw"] = "own"
    """With "adamw", warm-up and a cosine replace the method's schedule, and the rate is that of batch 256."""
    learning_rate: NonNegativeFloat | None = None
    warmup: ProperFraction | None = None
    weight_decay: NonNegativeFloat | None = None
    """A suite's values for these three hold only under "adamw"."""


class Continued(Settings):
    """Pretraining from a finished encoder. The defaults spare its weights."""

    backbone_rate: NonNegativeFloat = 0.03
    """Its learning rate, as a fraction of the method's. The heads are new, and get all of that."""
    layer_decay: PositiveFraction = 0.7
    """Each layer learns at this fraction of the rate of the layer above it."""
    heads_first: ProperFraction = 0.05
    """For this fraction of a stage, only the heads learn."""
    view_fraction: PositiveFraction = 0.5
    """The side of a two-view method's views over that of the encoder's input, unless it has a `view_size`."""


class Architecture(Settings):
    """The defaults are the paper's: ViT-B/16 with an 8-block decoder, and ResNet-50, at 224 px."""

    tile_size: PositiveInt = 224
    vit: VitSize = VitSize(patch=16, width=768, depth=12, heads=12)
    decoder: TransformerSize = TransformerSize(width=512, depth=8, heads=16)
    resnet: ResNetSize = ResNetSize(block="bottleneck", depths=(3, 4, 6, 3), width=64)
    readout: Readout = Readout()

    @model_validator(mode="after")
    def _tiles_into_patches(self) -> Self:
        if self.tile_size % self.vit.patch or self.tile_size == self.vit.patch:
            raise ValueError(
                f"tile_size {self.tile_size} must be 2 or more times vit.patch ({self.vit.patch})"
            )
        return self
