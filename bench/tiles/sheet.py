"""A contact sheet: a row of tiles for each class."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from bench.errors import BenchError
from bench.interfaces.dataset import Dataset
from bench.registry import DATASETS
from bench.storage import replacing
from bench.tiles.catalogue import open_dataset
from bench.tiles.images import load
from bench.tiles.manifest import UNLABELLED

SIDE, GAP, CAPTION = 112, 4, 22
COLUMNS, MOST_CLASSES, POOL_ROWS = 10, 100, 5


def write_contact_sheet(name: str | type[Dataset], path: str | os.PathLike[str]) -> Path:
    """Shows the first tiles in the order of their pixel hashes, which is as good as a random draw."""
    file, holding = Path(path), open_dataset(DATASETS.get(name))
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise BenchError(f"A contact sheet is a picture. Give {file} the ending .png or .jpg.")
    if not holding.samples:
        raise BenchError(
            f"The images of {holding.dataset.name} are no longer in {holding.root}. Add it again."
        )
    manifest, by_origin = holding.manifest, {sample.origin: sample for sample in holding.samples}
    strips = []
    for number, label in [*enumerate(manifest.classes[:MOST_CLASSES]), (UNLABELLED, "No label")]:
        origins = manifest.origins[manifest.labels == number]
        shown = origins[: COLUMNS * (1 if manifest.classes else POOL_ROWS)]
        if len(shown):
            strips.append(_strip(f"{label}: {len(origins):,}", [load(by_origin[origin]) for origin in shown]))
    with replacing(file) as temporary:
        Image.fromarray(np.vstack(strips)).save(temporary, Image.registered_extensions()[file.suffix.lower()])
    return file


def _strip(caption: str, images: list[Image.Image]) -> NDArray[np.uint8]:
    step, rows = SIDE + GAP, -(-len(images) // COLUMNS)
    strip = Image.new("RGB", (GAP + COLUMNS * step, CAPTION + rows * step), "white")
    ImageDraw.Draw(strip).text((GAP, 3), caption, fill="black", font_size=14)
    for place, image in enumerate(images):
        row, column = divmod(place, COLUMNS)
        strip.paste(ImageOps.contain(image, (SIDE, SIDE)), (GAP + column * step, CAPTION + row * step))
    return np.asarray(strip)
