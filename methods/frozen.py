"""What all encoders that were trained elsewhere have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from bench import BenchError, Encoder, Method, Settings
from bench.transforms.preprocess import Preprocess

Pooling = Literal["own", "cls", "mean", "cls+mean"]
Interpolation = Literal["bilinear", "bicubic"]
Unit = Annotated[float, Field(ge=0, le=1)]
PositiveUnit = Annotated[float, Field(gt=0, le=1)]
NEEDED = {"input_size": "PIXELS", "mean": "R,G,B", "std": "R,G,B"}


class Frozen(Method):
    """A subclass lists its files in `downloads`, and builds `network` and `preprocess` from them."""

    class Config(Settings):
        folder: Path | None = None
        """A copy of the model's files, to use instead of the hub."""

    config: Config
    stages = ()
    network: nn.Module
    preprocess: Preprocess

    def encoder(self) -> Encoder:
        return Encoder(self.network, self.preprocess)

    def notes(self) -> Sequence[str]:
        size, resized = self.preprocess.size, self.preprocess.resized
        if size == resized:
            return [f"it resizes tiles to {size} px"]
        return [f"it resizes tiles to {resized} px and sees the central {size} px"]


class Family(Frozen):
    """Models that the user names. Once one is built, its `config` holds the values that it runs with."""

    class Config(Frozen.Config):
        """Each defaults to the model's own."""

        input_size: PositiveInt | None = None
        mean: tuple[Unit, Unit, Unit] | None = None
        std: tuple[PositiveUnit, PositiveUnit, PositiveUnit] | None = None
        crop: PositiveUnit | None = None
        """The central fraction of the side that the network sees, as timm's `crop_pct`."""
        interpolation: Interpolation | None = None
        pooling: Pooling | None = None
        """The class token, the mean of the patch tokens, or both joined. Unset, a model whose own is the
        class token follows the suite's `readout`."""

    config: Config
    outside_data = "unknown data"

    def complete(self, stated: Mapping[str, Any], why_unknown: str = "") -> dict[str, Any]:
        """Fills what the user left unset with what the model's authors state, and returns it all."""
        keys = Family.Config.model_fields.keys() - {"folder"}
        given = {key: value for key, value in self.config if key in keys and value not in (None, "own")}
        used = {"crop": 1.0, "interpolation": "bilinear", "pooling": "own", **stated, **given}
        if self.config.pooling is None and used["pooling"] == "cls":
            used["pooling"] = self.setup.readout.vit
        if lacking := [key for key in NEEDED if key not in used]:
            flags = " ".join(f"--set {self.name}.{key}={NEEDED[key]}" for key in lacking)
            raise BenchError(
                f"The preprocessing of {self.name} is unknown: {why_unknown}. "
                f"Look it up on the model's page and add {flags}."
            )
        self.config = self.config.model_copy(update=used)
        return used

    def encoder(self) -> Encoder:
        """Its `pooling` has taken the suite's readout into account."""
        return Encoder(self.network, self.preprocess, own_output=True)

    @torch.no_grad()
    def require_fit(self, patch_size: object) -> None:
        """A ViT would drop the pixels beyond its last whole patch."""
        size = self.preprocess.size
        hint = f"Choose another with --set {self.name}.input_size=PIXELS."
        if isinstance(patch_size, int) and size % patch_size:
            raise BenchError(f"The {patch_size} px patches of {self.name} do not divide {size} px. {hint}")
        try:
            self.network.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, ValueError, AssertionError) as error:
            raise BenchError(f"{self.name} cannot take an input of {size} px: {error} {hint}") from error

    def notes(self) -> Sequence[str]:
        if self.config.pooling == "own":
            return super().notes()
        return [*super().notes(), f"its pooling is {self.config.pooling}"]


def preprocess_for(settings: Mapping[str, Any], *, round_down: bool = False) -> Preprocess:
    """Of an odd margin, torchvision rounds the first half to even, and transformers rounds it down."""
    size = settings["input_size"]
    spare = int(size / settings["crop"] + 1e-6) - size
    before = spare // 2 if round_down else round(spare / 2)
    margins = before, spare - before
    return Preprocess(
        size, settings["mean"], settings["std"], margins=margins, mode=settings["interpolation"]
    )


def pool(cls_token: Tensor | None, patches: Tensor, pooling: Pooling) -> Tensor:
    """From (B, D) and (B, patches, D)."""
    if pooling == "mean":
        return patches.mean(dim=1)
    if cls_token is None:
        raise BenchError("This model has no class token. Set its pooling to own or mean.")
    return cls_token if pooling == "cls" else torch.cat([cls_token, patches.mean(dim=1)], dim=1)
