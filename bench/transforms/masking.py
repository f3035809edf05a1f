"""Masks of whole blocks of patches, for a batch at once."""

import math

import torch
from torch import Tensor

SMALLEST_BLOCK, LONGEST_ASPECT, BLOCKS = 4, 1 / 0.3, 32


def random_block_order(counts: Tensor, grid: int) -> Tensor:
    """(B, grid²): each image's patches in an order whose first `count` form blocks. The last may be cut.

    lightly's masks draw from Python's generator, which a resumed run would not repeat, and need a large grid.
    """
    area, aspect, top, left = torch.rand(4, len(counts), BLOCKS, 1, device=counts.device)
    area = SMALLEST_BLOCK + area * (counts[:, None, None] - SMALLEST_BLOCK).clamp(min=0)
    aspect = ((2 * aspect - 1) * math.log(LONGEST_ASPECT)).exp()
    lines = torch.arange(grid, device=counts.device)

    def covered(place: Tensor, length: Tensor) -> Tensor:
        length = length.round().clamp(1, grid)
        start = (place * (grid - length + 1)).floor()
        return (lines >= start) & (lines < start + length)  # (B, blocks, grid)

    rows, columns = covered(top, (area * aspect).sqrt()), covered(left, (area / aspect).sqrt())
    inside = (rows[..., :, None] & columns[..., None, :]).flatten(2)
    numbers = torch.arange(BLOCKS, device=counts.device)[:, None]
    return torch.where(inside, numbers, BLOCKS).amin(dim=1).argsort(dim=1, stable=True)
