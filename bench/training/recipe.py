"""The settings by which a suite fits every method's views and optimiser to its tiles and its length."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.interfaces.settings import ProperFraction, Settings
from bench.training.optim import adamw
from bench.transforms.colour import random_hed_jitter
from bench.transforms.geometry import random_horizontal_flip, random_resized_crop, random_symmetry

OF_ADAMW = ("learning_rate", "warmup", "weight_decay")
"""A suite's values for these suit AdamW alone."""


class Recipe(Settings):
    """A method's Config that extends it takes the suite's `[recipe]`. The defaults change no method."""

    symmetries: bool = False
    """The square's eight turns and mirror images, in place of flips."""
    hed_scale: ProperFraction = 0
    hed_shift: NonNegativeFloat = 0
    """With either, HED jitter takes the place of the method's own colour changes and blur."""
    smallest_crop: ProperFraction = 0
    """No view but a local crop shows less of the tile's area."""
    optimiser: Literal["own", "adamw"] = "own"
    """With "adamw", warm-up and a cosine replace the method's schedule, and the rate is that of batch 256."""
    learning_rate: PositiveFloat | None = None
    warmup: ProperFraction | None = None
    weight_decay: NonNegativeFloat | None = None

    def crop(self, images: Tensor, size: int, smallest: float) -> Tensor:
        return random_resized_crop(images, size, area=(max(smallest, self.smallest_crop), 1))

    def flip(self, images: Tensor, own: Callable[[Tensor], Tensor] = random_horizontal_flip) -> Tensor:
        return random_symmetry(images) if self.symmetries else own(images)

    def recolour(self, images: Tensor, own: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        if self.hed_scale or self.hed_shift:
            return random_hed_jitter(images, self.hed_scale, self.hed_shift)
        return own(images) if own else images

    def adamw(
        self, model: nn.Module, batch_size: int, betas: tuple[float, float] = (0.9, 0.999)
    ) -> Optimizer:
        assert self.learning_rate is not None
        return adamw(model, self.learning_rate * batch_size / 256, self.weight_decay or 0, betas)


class TwoViewRecipe(Recipe):
    view_size: PositiveInt | None = None
    """The side of the views in training. Smaller ones pay for the second. Evaluation sees whole tiles."""


class SuiteRecipe(TwoViewRecipe):
    """Each value that is not at its default replaces the default of every method that has the setting."""

    @model_validator(mode="after")
    def _suits_the_optimiser(self) -> Self:
        if self.optimiser == "adamw" and self.learning_rate is None:
            raise ValueError("AdamW needs a learning_rate, since a method's own may be that of SGD")
        return self
