"""The um/px of images, and how a model is shown them at its own."""

from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median

from PIL import Image

from bench.deployment.bundle import Scale
from bench.errors import BenchError
from bench.registry import DATASETS
from bench.slides.folder import TileFolder
from bench.tiles.catalogue import OpenedDataset
from bench.tiles.folders import is_tile_folder
from bench.tiles.images import load
from bench.tiles.registrations import image_files, registrations
from bench.tiles.scale import MOST_SCALE_RATIO, alike, stated_mpp

IMAGES_FOR_SCALE = 15
MOST_CROPS_ACROSS = 4


class KnownMpp:
    """From `bench tile`, else from an added dataset, else as `given`, else as the file states."""

    def __init__(self, given: float | None = None) -> None:
        self._given = given
        self._folders: dict[Path, float] = {}
        self._files: dict[Path, float] = {}
        self._resolved, self._of_folder = cache(Path.resolve), cache(self._folder_mpp)
        for name, saved in registrations():
            with suppress(BenchError):  # a plug-in that is not installed
                if not (mpp := DATASETS.get(name).info.microns_per_pixel):
                    continue
                if saved.root.is_dir():
                    self._folders[saved.root.resolve()] = mpp
                else:
                    self._files |= {self._resolved(f.parent) / f.name: mpp for f in image_files(saved)}

    def of(self, file: Path) -> float | None:
        folder = self._resolved(file.parent)
        return (
            self._of_folder(folder) or self._files.get(folder / file.name) or self._given or stated_mpp(file)
        )

    def _folder_mpp(self, folder: Path) -> float | None:
        above = [folder, *folder.parents]
        for slide in above:
            if slide.parent.name == "tiles" and is_tile_folder(root := slide.parent.parent):
                return TileFolder(root).mpp(slide.name)
        return next((self._folders[place] for place in above if place in self._folders), None)


def scale_of(opened: OpenedDataset) -> Scale:
    """Of a dataset that a model is fitted on."""
    spaced = opened.samples[:: 1 + len(opened.samples) // IMAGES_FOR_SCALE]
    images, mpp = list(map(load, spaced)), opened.dataset.info.microns_per_pixel
    if mpp is None and images:
        known = KnownMpp()
        with suppress(BenchError):  # pixels that are not square have no one scale
            found = [known.of(sample.image) if isinstance(sample.image, Path) else None for sample in spaced]
            if all(found) and alike(min(values := list(filter(None, found))), max(values)):
                mpp = median(values)
    sizes = opened.manifest.sizes
    sides = [min(image.size) for image in images] if sizes is None else sizes.min(axis=1).tolist()
    if not sides:
        return Scale(mpp=mpp)
    return Scale(size=round(median(sides)), mpp=mpp, size_range=(min(sides), max(sides)))


def crops(image: Image.Image, mpp: float, scale: Scale, tile_size: int) -> list[Image.Image]:
    """Squares that cover the image's central square, each with as much tissue as a tile of `scale`."""
    assert scale.size
    assert scale.mpp
    short, field = min(image.size), scale.size * scale.mpp  # in px, and in um
    if mpp > MOST_SCALE_RATIO * max(scale.mpp, field / tile_size):
        raise OutOfScale("is too coarse for")
    if alike(short * mpp, field):
        return [image]
    side = round(field / mpp)
    if side > short:
        raise OutOfScale("shows less tissue than")
    if (across := round(short / side)) > MOST_CROPS_ACROSS:
        raise OutOfScale("shows far more tissue than")
    step = min(side, (short - side) // max(1, across - 1))
    lefts, tops = (
        [(length - side - step * (across - 1)) // 2 + step * n for n in range(across)]
        for length in image.size
    )
    return [image.crop((left, top, left + side, top + side)) for top, left in product(tops, lefts)]


class OutOfScale(Exception):
    """Its text stands between an image and the model's tiles."""
