"""Changes to test tiles that come out the same for every method, in any batch and on any device."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from bench.cache import digest
from bench.interfaces.settings import Settings
from bench.transforms.preprocess import to_float

BITS = 23
"""Of each draw, so that fp32 holds the middle of its step exactly."""


@dataclass(frozen=True)
class Chance:
    """Random numbers that are a hash of a tile's key and their place, so there is no generator to share."""

    keys: Tensor
    """(B,), below 2³²."""

    @classmethod
    def of(cls, seed: int, tiles: Iterable[str], device: torch.device) -> "Chance":
        """`tiles` are pixel hashes."""
        return cls(torch.tensor([int(digest([seed, tile])[:8], 16) for tile in tiles], device=device))

    def integers(self, *shape: int) -> Tensor:
        """(B, *shape), below 2 ** BITS. A second call gives the same numbers."""
        places = _scramble(torch.arange(1, 1 + prod(shape), device=self.keys.device))
        return _scramble(places ^ self.keys[:, None]).bitwise_right_shift_(32 - BITS).view(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        return (self.integers(*shape) + 0.5).div_(2**BITS)

    def normal(self, *shape: int) -> Tensor:
        return (2 * self.uniform(*shape) - 1).erfinv_().mul_(2**0.5)

    def sign(self, *shape: int) -> Tensor:
        return (self.uniform(*shape) - 0.5).sign()


def _scramble(numbers: Tensor) -> Tensor:
    """A 32-bit integer hash from Wellons' hash prospector (public domain)."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        numbers = (numbers ^ (numbers >> shift)).mul_(factor).bitwise_and_(2**32 - 1)
    return numbers ^ (numbers >> 15)


class Perturbation(Settings):
    """A subclass's fields and code are its cache key."""

    amount: float

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        """Of images (B, 3, S, S) from 0 to 1. The result may leave that range."""
        raise NotImplementedError(f"{type(self).__name__} needs change()")

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.amount:g}"

    def __call__(self, tiles: Tensor, chance: Chance) -> Tensor:
        """uint8 to uint8, as a scanner would store it."""
        return (self.change(to_float(tiles), chance) * 255).round_().clamp_(0, 255).to(torch.uint8)
