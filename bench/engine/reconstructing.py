"""The picture of masked and rebuilt tiles."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from bench.engine.data import Source
from bench.engine.recording import Pretrained
from bench.results.figures import new_figure, plain, save_figure
from bench.tiles.splits import stratified_order
from bench.training.hardware import Hardware
from bench.transforms.preprocess import to_float

TILES = 5
MASK_GREY = 0.5


@torch.no_grad()
def draw_reconstructions(
    path: Path, title: str, source: Source, models: Mapping[str, Pretrained], hardware: Hardware
) -> Path | None:
    """Of test tiles, if the source has any. `None` if the method rebuilds none."""
    manifest = source.store.manifest
    unseen = manifest.is_test.any()
    candidates = np.flatnonzero(manifest.is_test) if unseen else source.rows
    rows = stratified_order(manifest, candidates, np.random.default_rng(0))[:TILES]
    tiles = torch.from_numpy(source.store.tiles[rows])
    whole = to_float(tiles)
    pairs: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {"original": (whole, None)}
    for caption, model in models.items():
        with hardware.private_randomness():
            method = model.weights.load().eval()
            torch.manual_seed(0)
            if (rebuilt := method.reconstruct(tiles)) is None:
                return None
        pairs[caption] = whole.masked_fill(rebuilt.hidden, MASK_GREY), rebuilt.images

    heading = f"{title}: {'test' if unseen else 'training'} tiles, masked and rebuilt"
    figure = new_figure(heading, 2.2 * len(rows) + 0.5, 1.1 * len(pairs) + 0.7, source.info.synthetic)
    grid = figure.subplots(len(pairs), 2 * len(rows), squeeze=False)
    for line, (caption, pair) in zip(grid, pairs.items(), strict=True):
        line[0].set_ylabel(plain(caption))
        for place, axes in enumerate(line):
            axes.set(xticks=[], yticks=[], frame_on=False)
            if (images := pair[place % 2]) is not None:
                axes.imshow(images[place // 2].permute(1, 2, 0).numpy(), interpolation="nearest")
    figure.supxlabel(
        "A method that predicts standardised patches is lent each one's true mean and deviation.", fontsize=9
    )
    return save_figure(figure, path)
