"""A target as slides: their bags of tiles, the features of those, and an evaluator of bags."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Self, overload

import numpy as np
import torch
from torch import Tensor

from bench.engine.step import Context, Node, Step
from bench.evaluation.features import extract_features
from bench.interfaces.evaluator import BagTask
from bench.steps.data import Select, Selection
from bench.steps.evaluate import Evaluate
from bench.tiles.bags import bags_of, labelled_by_slide, without_shared_copies
from bench.tiles.store import decoded_tiles
from bench.training.spread import feature_spread
from bench.transforms.normalisation import NORMALISERS

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from bench.steps.pretrain import Weights
    from bench.tiles.manifest import Manifest, Rows
    from bench.tiles.splits import Split

TILES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class SlideSelection(Selection):
    """Its `manifest` has a row for each slide, so that splits and scores treat a slide as they do a tile."""

    unit = "slide"

    tiles: Manifest
    """Bag after bag."""
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class SelectSlides(Select):
    """It has the test part of the dataset's tiles, and none of the suite's caps."""

    @classmethod
    def of(cls, tiles: Select) -> Self:
        return cls(**{one.name: getattr(tiles, one.name) for one in fields(tiles)})

    def compute(self, context: Context) -> SlideSelection:
        base = context.get(self.of_tiles)
        labelled = labelled_by_slide(base.whole, str(self))
        tiles, notes = without_shared_copies(labelled), list(base.opened.caveats)
        if copies := len(labelled) - len(tiles):
            notes.append(f"{self}: {copies:,} tiles are copies of another patient's, and are in no bag.")
        slides, bags = bags_of(tiles)
        sizes = tuple(map(len, bags))
        text = f"{self}: {len(bags):,} slides, with {min(sizes):,} to {max(sizes):,} tiles in a bag."
        if sum(sizes) < len(tiles):
            text += (
                f" So that its size does not tell its class, a bag is cut to the sizes of the other classes, "
                f"which leaves {sum(sizes):,} of {len(tiles):,} tiles."
            )
        bagged = tiles.take(np.concatenate(bags))
        return SlideSelection(base.opened, base.whole, slides, (*notes, text), bagged, sizes)

    def bags(self, context: Context) -> SlideSelection:
        selection = context.get(self)
        assert isinstance(selection, SlideSelection)
        return selection


@dataclass(frozen=True, eq=False)
class Bags(Sequence[Tensor]):
    """Each slide's (tiles, D) features, read when they are asked for. A mapped file would stay in memory."""

    file: Path
    starts: Rows
    width: int
    side: int
    """Of the tiles."""
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.starts) - 1

    @overload
    def __getitem__(self, slide: int) -> Tensor: ...
    @overload
    def __getitem__(self, slide: slice) -> list[Tensor]: ...
    def __getitem__(self, slide: int | slice) -> Tensor | list[Tensor]:
        if isinstance(number := range(len(self))[slide], range):
            return [self[one] for one in number]
        start, stop = (self.width * self.starts[number : number + 2]).tolist()
        values = np.fromfile(self.file, "<f4", stop - start, offset=4 * start)
        return torch.from_numpy(values).view(-1, self.width)


@dataclass(frozen=True)
class BagFeatures(Step[Bags]):
    """Straight from the images, in fp32: a store of a cohort's tiles would take far more disk than these."""

    kind, verb = "bags", "features"

    model: Node[Weights]
    slides: SelectSlides
    size: int | Node[int]
    stain: str | None

    def precision(self, context: Context) -> str:
        return "fp32"

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return {"device": context.hardware.device}

    def run(self, context: Context, folder: Path) -> None:
        selection, encoder = self.slides.bags(context), context.get(self.model).encoder()
        side = context.get(self.size) if isinstance(self.size, Node) else self.size
        decoded = decoded_tiles(selection.opened, selection.tiles, side, context.title(self, "Features of"))

        def normalised(batch: Tensor, rows: Rows) -> Tensor:
            return NORMALISERS[self.stain](batch).tiles if self.stain else batch

        torch.manual_seed(0)
        with (folder / "features.f32").open("wb") as file:
            while chunk := bytearray().join(islice(decoded, TILES_AT_ONCE)):
                tiles = np.frombuffer(chunk, np.uint8).reshape(-1, 3, side, side)
                values = extract_features(encoder, tiles, context.hardware.device, None, change=normalised)
                file.write(values.astype("<f4").tobytes())
        (folder / "bags.json").write_text(json.dumps({"width": values.shape[1], "side": side}))

    def load(self, context: Context, folder: Path) -> Bags:
        starts = np.cumsum([0, *self.slides.bags(context).sizes])
        return Bags(folder / "features.f32", starts, **json.loads((folder / "bags.json").read_bytes()))

    def __str__(self) -> str:
        return f"{self.model} for the slides of {self.slides}"


@dataclass(frozen=True)
class EvaluateBags(Evaluate):
    features: BagFeatures  # type: ignore[assignment]

    def inputs_of(self, context: Context) -> Bags:
        return context.get(self.features)

    def placed(self, bags: Bags, device: str) -> Bags:
        return bags

    def task(self, bags: Bags, labels: NDArray[np.int64], classes: int, split: Split, seed: int) -> BagTask:
        return BagTask(bags, labels, classes, split, seed)

    def spread(self, bags: Bags, rows: Rows) -> float:
        return feature_spread(torch.stack([bags[row][0] for row in rows.tolist()]))
