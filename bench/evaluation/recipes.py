"""The settings of the evaluations. A suite holds these recipes, so that all protocols share them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from bench.interfaces.settings import PositiveFraction, ProperFraction, Settings


class ProbeRecipe(Settings):
    cs: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
    """Inverse penalties, of which inner folds pick one."""


class KnnRecipe(Settings):
    ks: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5, 20, 50, 200)
    """Numbers of neighbours, of which inner folds pick one."""
    temperature: PositiveFloat = 0.07


class FineTuneRecipe(Settings):
    """The defaults are those of the GCMAE code."""

    start: Literal["random", "probe"] = "random"
    """Of the head. From the probe, BatchNorm's statistics stay fixed, and the probe competes as epoch 0."""
    epochs: PositiveInt = 50
    least_steps: PositiveInt = 100
    """With few tiles, the epochs are raised until there are so many steps."""
    repeats: PositiveInt | None = None
    """Only the first so many of the suite's."""
    learning_rate: NonNegativeFloat = 1e-3  # at batch 256; scaled linearly
    lowest_rate: NonNegativeFloat = 1e-6
    warmup: ProperFraction = 0.1
    weight_decay: NonNegativeFloat = 0.05
    layer_decay: PositiveFraction = 0.75
    drop_path: ProperFraction = 0.1
    label_smoothing: ProperFraction = 0.1
    smallest_crop: PositiveFraction = 0.08
    symmetries: bool = False
    """The square's eight, in place of a flip."""
    magnitude: Annotated[float, Field(ge=0, le=10)] | None = 9
    """Of RandAugment. `None`, or "none" in a suite, turns it off."""
    erasing: ProperFraction = 0.25

    @field_validator("magnitude", mode="before")
    @classmethod
    def _none_in_toml(cls, value: object) -> object:
        return None if isinstance(value, str) and value.lower() == "none" else value


class FewShotRecipe(Settings):
    shots: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 4, 16)
    """Labelled tiles of each class. Each number gets a record."""
    episodes: PositiveInt = 1000
    """In each fold."""


class MilRecipe(Settings):
    poolings: Annotated[tuple[Literal["mean", "attention"], ...], Field(min_length=1)] = ("mean", "attention")
    """Each gets a record."""
    cs: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = ProbeRecipe().cs
    """Of mean pooling. The other keys are of attention."""
    epochs: PositiveInt = 20
    least_steps: PositiveInt = 200
    """With few slides, the epochs are raised until there are so many steps."""
    batch_size: PositiveInt = 8
    tiles: PositiveInt = 1000
    """At most so many of a bag are drawn for a step. A test takes them all."""
    learning_rate: PositiveFloat = 1e-3
