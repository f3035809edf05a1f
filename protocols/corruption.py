"""Beyond the paper: robustness to what varies between labs."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from bench import Settings, register
from bench.transforms.corruptions import Brightness, Defocus, Jpeg, Scale, StainShift

from .robustness import Robustness

Kind = Literal["stain-shift", "defocus", "jpeg", "brightness", "scale"]
LEVELS = {
    "stain-shift": (StainShift, "each stain times 1 ±", (0.1, 0.2, 0.4)),
    "defocus": (Defocus, "std in 224ths of the side", (1.5, 3, 6)),
    "jpeg": (Jpeg, "quality", (60, 30, 10)),
    "brightness": (Brightness, "times 1 ±", (0.05, 0.1, 0.2)),
    "scale": (Scale, "in or out by", (1.1, 1.25, 1.5)),
}


@register("corruption")
class Corruption(Robustness):
    """Fit the probe on clean tiles, and test it on shifted stain, defocus, JPEG, brightness and scale."""

    version = 2
    levels = LEVELS

    class Config(Settings):
        kinds: Annotated[tuple[Kind, ...], Field(min_length=1)] = get_args(Kind)

    def notes(self) -> Sequence[str]:
        if "stain-shift" not in self.config.kinds:
            return super().notes()
        return [*super().notes(), "A method that trains with HED jitter has met changes like stain-shift."]
