"""Noise, on a scale of 0 to 1. Each pixel and channel has its own draw unless stated."""

import torch
from torch import Tensor

from bench.transforms.perturbation import BITS, Chance, Perturbation


class Gaussian(Perturbation):
    """x + n, where n is normal with the standard deviation `amount`."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        return images + self.amount * chance.normal(*images.shape[1:])


class Speckle(Perturbation):
    """x·(1 + n), where n is normal with the standard deviation `amount`."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        return images * (1 + self.amount * chance.normal(*images.shape[1:]))


class Uniform(Perturbation):
    """x + u, where u is uniform within ± `amount`."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        return images + self.amount * (2 * chance.uniform(*images.shape[1:]) - 1)


class SaltAndPepper(Perturbation):
    """The fraction `amount` of whole pixels turns black or white, half each."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        draw = chance.uniform(1, *images.shape[2:])
        return torch.where(draw < self.amount, (draw < self.amount / 2).float(), images)


class Poisson(Perturbation):
    """A count of photons with the mean x·`amount`, divided by `amount`: fewer photons, more noise."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        counts = torch.arange(int(self.amount + 8 * self.amount**0.5 + 8), dtype=torch.float64)
        means = torch.arange(256, dtype=torch.float64)[:, None] / 255 * self.amount
        cumulative = torch.special.gammaincc(counts + 1, means)  # (pixel values, counts)
        # Their distribution functions, stacked into one rising table that a single search inverts.
        table = ((cumulative + torch.arange(256)[:, None]) * 2**BITS).round().long().flatten()
        pixel_values = (images * 255).round().long()
        draws = pixel_values * 2**BITS + chance.integers(*images.shape[1:])
        places = torch.searchsorted(table.to(images.device), draws.contiguous(), right=True)
        return (places - pixel_values * len(counts)) / self.amount
