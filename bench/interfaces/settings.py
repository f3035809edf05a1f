"""Typed, frozen settings, and the model sizes that a suite fixes."""

from typing import Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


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


class Architecture(Settings):
    """The defaults are the paper's: ViT-B/16 at 224 px, with an 8-block decoder."""

    tile_size: PositiveInt = 224
    vit: VitSize = VitSize(patch=16, width=768, depth=12, heads=12)
    decoder: TransformerSize = TransformerSize(width=512, depth=8, heads=16)

    @model_validator(mode="after")
    def _tiles_into_patches(self) -> Self:
        if self.tile_size % self.vit.patch or self.tile_size == self.vit.patch:
            raise ValueError(
                f"tile_size {self.tile_size} must be 2 or more times vit.patch ({self.vit.patch})"
            )
        return self
