"""A contact sheet: a row of tiles for each class."""

from contextlib import suppress
from io import BytesIO
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from bench.errors import BenchError
from bench.interfaces.dataset import Dataset
from bench.outputs import Outputs
from bench.registry import DATASETS
from bench.storage import Place
from bench.tiles.catalogue import open_dataset
from bench.tiles.drawn import MAKER
from bench.tiles.images import load
from bench.tiles.manifest import UNLABELLED
from bench.tiles.protected import dataset_files

SIDE, GAP, CAPTION = 112, 4, 22
COLUMNS, MOST_CLASSES, POOL_ROWS = 10, 100, 5


def write_contact_sheet(name: str | type[Dataset], path: Place, *, overwrite: bool = False) -> Path:
    """Shows the first tiles in the order of their pixel hashes, which is as good as a random sample."""
    file, opened = Path(path).expanduser(), open_dataset(DATASETS.get(name))
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise BenchError(f"A contact sheet is a picture. Give {file} the ending .png or .jpg.")
    if not opened.samples:
        raise BenchError(f"The images of {opened.dataset.name} are no longer in {opened.root}. Add it again.")
    manifest, by_origin = opened.manifest, {sample.origin: sample for sample in opened.samples}
    strips = []
    for number, label in [*enumerate(manifest.classes[:MOST_CLASSES]), (UNLABELLED, "No label")]:
        origins = manifest.origins[manifest.labels == number]
        shown = origins[: COLUMNS * (1 if manifest.classes else POOL_ROWS)]
        if len(shown):
            strips.append(_strip(f"{label}: {len(origins):,}", [load(by_origin[origin]) for origin in shown]))
    sheet, kind = Image.fromarray(np.vstack(strips)), Image.registered_extensions()[file.suffix.lower()]

    def looks_the_same(other: Path) -> bool:
        sheet.save(encoded := BytesIO(), kind)
        with suppress(OSError), Image.open(other) as old, Image.open(encoded) as new:
            return old.size == new.size and old.tobytes() == new.tobytes()
        return False

    outputs = Outputs("data info", opened.dataset.name, overwrite, looks_the_same)
    images = (sample.image for sample in opened.samples if isinstance(sample.image, Path))
    outputs.claim([file], chain(images, dataset_files([file])))
    (tags := PngInfo()).add_text("Software", MAKER)
    with outputs.writing(file) as temporary:
        sheet.save(temporary, kind, pnginfo=tags, comment=MAKER)
    return file


def _strip(caption: str, images: list[Image.Image]) -> NDArray[np.uint8]:
    step, rows = SIDE + GAP, -(-len(images) // COLUMNS)
    strip = Image.new("RGB", (GAP + COLUMNS * step, CAPTION + rows * step), "white")
    ImageDraw.Draw(strip).text((GAP, 3), caption, fill="black", font_size=14)
    for place, image in enumerate(images):
        row, column = divmod(place, COLUMNS)
        strip.paste(ImageOps.contain(image, (SIDE, SIDE)), (GAP + column * step, CAPTION + row * step))
    return np.asarray(strip)
