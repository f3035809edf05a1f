"""The Method interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.interfaces.encoder import Encoder
from bench.interfaces.network import Init
from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Architecture, Settings

Losses = TypeVar("Losses", bound=Callable[..., Mapping[str, Tensor]])
LossScope = Literal["per tile", "gathering"]


class Setup(Architecture):
    """What a method is told before it is built: the suite's sizes, and facts of the tiles it will see."""

    tiles: int = 0
    classes: int = 0
    """Zero unless the method is supervised."""
    batch_size: int = 128
    """Of all devices together."""
    steps: int = 0
    """Optimiser steps of the whole run, all stages together."""
    mean: tuple[float, float, float] = (0.6790435, 0.5052883, 0.66902906)
    std: tuple[float, float, float] = (0.19158737, 0.2039779, 0.15648715)
    """Of the pretraining tiles' channels, on a scale of 0 to 1. Without a source: the paper's constants."""
    init: Init | None = None
    """With `--init`. The tile size, statistics, readout and ViT sizes above are then that encoder's."""


class Seen(Settings):
    """Tiles of one dataset that shaped an encoder."""

    dataset: str
    cohort: str | None = None
    labels: bool
    """It learnt from their labels too."""
    tiles: tuple[str, ...] | None = None
    """The start of each one's hash. `None` stands for all but a test part."""
    fixed_test: bool = True
    """Whether the dataset kept the test part that it has as a source."""


class Batch(NamedTuple):
    tiles: Tensor
    """(B, 3, S, S), uint8. With `--init` they keep their own resolution, whatever `Setup.tile_size` is."""
    indices: Tensor
    """(B,): each tile's place among the `Setup.tiles` pretraining tiles, the same in every epoch."""
    labels: Tensor | None = None
    """(B,), for supervised methods only."""


class Reconstruction(NamedTuple):
    hidden: Tensor
    """(B, 1, S, S): true for the pixels that the encoder did not see."""
    images: Tensor
    """(B, 3, S, S), from 0 to 1: the tiles with those pixels predicted."""


@dataclass(frozen=True)
class Stage:
    name: str
    share: float = 1.0
    """Stages divide the suite's steps in proportion to their shares."""


class Method(Plugin, nn.Module):
    """A way to get an encoder. It owns no loop, knows no device, and keeps all its state in `state_dict`."""

    class Config(Settings):
        """Defaults are the paper's.

        A field named `learning_rate` takes part in the suite's search. One named `checkpoint`, once it is
        set, replaces pretraining by `load_checkpoint`. One named `mask_ratio` can be swept.
        """

    stages: ClassVar[tuple[Stage, ...]] = (Stage("pretrain"),)
    """Empty for a method that does not train, which then needs only `encoder`."""
    supervised: ClassVar[bool] = False
    floor: ClassVar[bool] = False
    """A floor joins every run and every board."""
    shares_rate_with: ClassVar[str | None] = None
    """A method whose search, at its default settings, also decides this one's learning rate."""
    outside_data: str | None = None
    """What its starting weights were trained on, if they come from elsewhere. Its rows say so."""
    licence: str | None = None
    """Of those weights."""
    always_shown: ClassVar[tuple[str, ...]] = ()
    """Settings that label its rows even at their defaults."""
    countable: ClassVar[bool] = False
    """It keeps no tensor outside itself, as a global cache would, so a step may be counted on fake ones."""
    checkpoint_sizes: ClassVar[tuple[Architecture, ...]] = (Architecture(),)
    """Tried in turn for a checkpoint that does not have the suite's sizes."""

    def __init__(self, config: Settings, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.setup = setup

    @classmethod
    def downloads(cls, config: Any) -> Sequence[Path]:
        """Fetches the files that the method starts from. Their content joins the cache key."""
        return ()

    @classmethod
    def seen(cls, config: Any) -> Sequence[Seen]:
        """What those weights are known to have been trained on. They are never tested on its patients."""
        return ()

    def views(self, batch: Batch) -> Sequence[Tensor]:
        """Augmented inputs and whatever else is drawn for each tile, such as a mask, in full precision.

        Draw from torch's global generator, which the loop seeds.
        """
        raise NotImplementedError(f"{type(self).__name__} trains, so it needs views()")

    def losses(self, views: Sequence[Tensor], batch: Batch) -> Mapping[str, Tensor]:
        """Named, weighted scalars. The loop minimises their sum."""
        raise NotImplementedError(f"{type(self).__name__} trains, so it needs losses()")

    def optimiser(self) -> Optimizer:
        """At its peak learning rate. Asked for at the start of each stage."""
        raise NotImplementedError(f"{type(self).__name__} trains, so it needs optimiser()")

    def schedule(self, progress: float) -> float:
        """The fraction of the peak lr to use when `progress` (0 to 1) of the stage is done."""
        return 1.0

    def start_stage(self, stage: Stage) -> None:
        """Called before the stage's optimiser is asked for."""

    def before_step(self, optimiser: Optimizer, progress: float) -> None:
        """Called with the true gradients in place: the place for clipping them, or for other schedules."""

    def after_step(self, progress: float) -> None:
        """Called without gradients after each optimiser step: the place for banks and momentum copies."""

    def encoder(self) -> Encoder:
        raise NotImplementedError(f"{type(self).__name__} needs encoder()")

    def reconstruct(self, tiles: Tensor) -> Reconstruction | None:
        """For pictures, if the method rebuilds masked tiles."""
        return None

    def load_checkpoint(self, tensors: Mapping[str, Tensor]) -> None:
        """Fills the encoder from the tensors of `config.checkpoint`."""
        raise NotImplementedError(f"{type(self).__name__} has a checkpoint, so it needs load_checkpoint()")

    def chance(self) -> float | None:
        """The sum of the losses when it can only guess. A record says so if a run ends no lower."""
        return None

    def notes(self) -> Sequence[str]:
        """Asked for after training: what its records and tables should say, such as a scaled recipe."""
        return ()

    def forward(self, batch: Batch, views: Sequence[Tensor] | None = None) -> Mapping[str, Tensor]:
        if views is None:
            with torch.no_grad(), torch.autocast(batch.tiles.device.type, enabled=False):
                views = self.views(batch)
        return self.losses(views, batch)


def per_tile(losses: Losses) -> Losses:
    """Marks `losses` as means over tiles that meet only in BatchNorm.

    Processes may then share a batch, and without BatchNorm it may also be split into micro-batches.
    """
    vars(losses)["scope"] = "per tile"
    return losses


def gathering(losses: Losses) -> Losses:
    """Marks `losses` that fetch what they need of other tiles, so that processes may share a batch."""
    vars(losses)["scope"] = "gathering"
    return losses


def loss_scope(method: type[Method]) -> LossScope | None:
    """The mark is on the function, so a subclass with losses of its own does not inherit it."""
    return getattr(method.losses, "scope", None)
