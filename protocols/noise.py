"""The paper's test of robustness to noise."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from bench import Settings, register
from bench.transforms.noise import Gaussian, Poisson, SaltAndPepper, Speckle, Uniform

from .robustness import Robustness

Kind = Literal["gaussian", "poisson", "salt-and-pepper", "speckle", "uniform"]
LEVELS = {
    "gaussian": (Gaussian, "std", (0.04, 0.08, 0.16)),
    "poisson": (Poisson, "photons at white", (250, 60, 15)),
    "salt-and-pepper": (SaltAndPepper, "fraction of pixels", (0.01, 0.04, 0.12)),
    "speckle": (Speckle, "relative std", (0.06, 0.12, 0.24)),
    "uniform": (Uniform, "within ±", (0.07, 0.14, 0.28)),
}


@register("noise")
class Noise(Robustness):
    """Fit the probe on clean tiles, and test it on five noises at three severities."""

    version = 2
    levels = LEVELS

    class Config(Settings):
        kinds: Annotated[tuple[Kind, ...], Field(min_length=1)] = get_args(Kind)

    def notes(self) -> Sequence[str]:
        return [*super().notes(), "The noises are our choice: the paper's text does not name its five."]
