"""Views and an optimiser that follow the suite's recipe."""

from collections.abc import Callable

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.interfaces.settings import RecipeSettings
from bench.training.optim import adamw
from bench.transforms.colour import random_hed_jitter
from bench.transforms.geometry import random_horizontal_flip, random_resized_crop, random_symmetry


class Recipe(RecipeSettings):
    """A method's Config that extends it takes the suite's `[recipe]`."""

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
