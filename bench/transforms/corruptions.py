"""What varies between labs. Where a change can go either way, each tile draws its direction."""

import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from bench.transforms.geometry import resized_crop
from bench.transforms.perturbation import Chance, Perturbation
from bench.transforms.stain import REFERENCE


class StainShift(Perturbation):
    """Haematoxylin and eosin, unmixed by the reference vectors, are each scaled by 1 ± `amount`."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        vectors = torch.tensor(REFERENCE)
        onto_stains = vectors.T[:, :, None] * torch.linalg.pinv(vectors)[:, None]  # (2, 3, 3)
        gain = (self.amount * chance.sign(2, 1, 1) * onto_stains.to(images.device)).sum(dim=1)
        density = -images.clamp(min=1 / 255).log()
        return images.mul((gain[..., None, None] * density[:, None]).sum(dim=2).neg().exp())


class Defocus(Perturbation):
    """Gaussian blur. The standard deviation is `amount` pixels at 224 px, and scales with the tile's side."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        side = images.shape[-1]
        # Applied to the cosine spectrum, since a sampled kernel would miss a blur of less than a pixel.
        frequencies = torch.arange(side) * math.pi / side
        waves = F.normalize((frequencies[:, None] * (torch.arange(side) + 0.5)).cos(), dim=1)
        kept = (-0.5 * (frequencies * self.amount * side / 224) ** 2).exp()
        weights = (waves.T * kept @ waves).to(images.device)
        return weights.matmul(images) @ weights


class Jpeg(Perturbation):
    """Compressed at the quality `amount`, with colour at half the resolution."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        def compressed(tile: Tensor) -> Tensor:
            file = io.BytesIO()
            Image.fromarray(tile.numpy()).save(file, "JPEG", quality=round(self.amount), subsampling="4:2:0")
            return torch.from_numpy(np.array(Image.open(file)))

        tiles = (images * 255).round().to("cpu", torch.uint8).permute(0, 2, 3, 1)
        return torch.stack(list(map(compressed, tiles))).permute(0, 3, 1, 2).contiguous().to(images) / 255


class Brightness(Perturbation):
    """Every pixel value is scaled by 1 ± `amount`."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        return images * (1 + self.amount * chance.sign(1, 1, 1))


class Scale(Perturbation):
    """Enlarged or shrunk about the centre by the factor `amount`. The border is filled by mirroring."""

    def change(self, images: Tensor, chance: Chance) -> Tensor:
        side = images.shape[-1]
        margin = math.ceil(side * (self.amount - 1) / 2)
        extent = side * self.amount ** chance.sign(1)
        corner = margin + (side - extent) / 2
        mirrored = F.pad(images, [margin] * 4, mode="reflect")
        return resized_crop(mirrored, torch.cat([corner, corner, extent, extent], dim=1), side)
