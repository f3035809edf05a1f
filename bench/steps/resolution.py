"""Which encoders get tiles at their own resolution, and not at the suite's size."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from bench.engine.step import Context, Node
from bench.errors import BenchError
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Method
from bench.transforms.preprocess import Preprocess

if TYPE_CHECKING:
    from bench.steps.data import Select
    from bench.steps.pretrain import Initialise
    from bench.tiles.manifest import Manifest

LARGEST = 512
"""Larger images are stored at this side, unless the encoder's input is larger still."""


def own_input_size(model: Method, suite_size: int) -> int | None:
    """The input side of a model that the suite did not train. `None` if it keeps the suite's tiles."""
    sides = None if model.floor else _input_sides(model.encoder(), (suite_size, 2 * suite_size + 1))
    if sides is None:
        return None
    resizes_up = sides[0] == sides[1] > suite_size
    return sides[0] if resizes_up or model.outside_data else None


@dataclass(frozen=True)
class NativeSize(Node[int]):
    """The side at which a model that the suite did not train gets a target's tiles."""

    model: Initialise
    tiles: Select

    def compute(self, context: Context) -> int:
        suite_size = self.model.sizes.tile_size
        if (input_size := context.get(self.model).outcome.input_size) is None:
            return suite_size
        return native_side(str(self.tiles), context.get(self.tiles).manifest, input_size, suite_size)


def native_side(name: str, manifest: Manifest, input_size: int, suite_size: int) -> int:
    if manifest.side is not None:
        return min(manifest.side, max(LARGEST, input_size))
    if input_size <= suite_size:
        return suite_size
    raise BenchError(
        f"An encoder for {input_size} px needs the images of {name}, which are gone. "
        f"Run `bench data add {name} PATH`."
    )


@torch.no_grad()
def _input_sides(encoder: Encoder, tile_sides: Sequence[int]) -> list[int] | None:
    """What reaches the network from tiles of each side. `None` if it cannot take them all."""
    if type(encoder) is Encoder and isinstance(encoder.preprocess, Preprocess):
        return [encoder.preprocess.resized for _ in tile_sides]
    seen: list[int] = []
    try:
        copy, found = deepcopy(encoder).eval(), []
        # An adapter may resize inside its network, before the first convolution.
        first = next((m for m in copy.network.modules() if isinstance(m, nn.Conv2d)), copy.network)
        first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-1]))
        for side in tile_sides:
            seen.clear()
            copy(torch.linspace(40, 220, side).to(torch.uint8).repeat(2, 3, side, 1))
            found.append(seen[0])
    except Exception:  # a network that was built for the suite's size may raise anything
        return None
    return found
