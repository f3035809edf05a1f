"""The picture of masked and rebuilt tiles."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bench.engine.step import Context, Node, Step
from bench.results.figures import new_figure, plain, png
from bench.steps.pretrain import Weights
from bench.tiles.manifest import Subset
from bench.tiles.splits import stratified_order
from bench.tiles.store import TileStore
from bench.transforms.preprocess import to_float

TILES = 5
MASK_GREY = 0.5


@dataclass(frozen=True)
class Reconstruct(Step[bytes | None]):
    """A PNG of test tiles, if the source has any. `None` if the method rebuilds none."""

    kind = "pictures"

    models: tuple[tuple[str, Node[Weights]], ...]
    """Each with its caption."""
    store: Node[TileStore]
    training: Node[Subset]
    title: str
    synthetic: bool

    @torch.no_grad()
    def run(self, context: Context, folder: Path) -> None:
        store = context.get(self.store)
        unseen = store.manifest.is_test.any()
        candidates = np.flatnonzero(store.manifest.is_test) if unseen else context.get(self.training).rows
        rows = stratified_order(store.manifest, candidates, np.random.default_rng(0))[:TILES]
        tiles = torch.from_numpy(store.tiles[rows])
        whole = to_float(tiles)
        pairs: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {"original": (whole, None)}
        for caption, model in self.models:
            method = context.get(model).load().eval()
            torch.manual_seed(0)
            if (rebuilt := method.reconstruct(tiles)) is None:
                return
            pairs[caption] = whole.masked_fill(rebuilt.hidden, MASK_GREY), rebuilt.images

        heading = f"{self.title}: {'test' if unseen else 'training'} tiles, masked and rebuilt"
        figure = new_figure(heading, 2.2 * len(rows) + 0.5, 1.1 * len(pairs) + 0.7, self.synthetic)
        grid = figure.subplots(len(pairs), 2 * len(rows), squeeze=False)
        for line, (caption, pair) in zip(grid, pairs.items(), strict=True):
            line[0].set_ylabel(plain(caption))
            for place, axes in enumerate(line):
                axes.set(xticks=[], yticks=[], frame_on=False)
                if (images := pair[place % 2]) is not None:
                    axes.imshow(images[place // 2].permute(1, 2, 0).numpy(), interpolation="nearest")
        figure.supxlabel(
            "A method that predicts standardised patches is lent each one's true mean and std.", fontsize=9
        )
        (folder / "picture.png").write_bytes(png(figure))

    def load(self, context: Context, folder: Path) -> bytes | None:
        return file.read_bytes() if (file := folder / "picture.png").exists() else None
