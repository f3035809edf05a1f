"""The um/px of images, and how a model is shown them at its own."""

from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import tifffile
from PIL import Image

from bench.deployment.bundle import Scale
from bench.errors import BenchError
from bench.registry import DATASETS
from bench.slides.folder import TileFolder
from bench.slides.job import MICRONS_PER_INCH, MOST_SCALE_RATIO, is_plausible
from bench.tiles.catalogue import OpenedDataset
from bench.tiles.folders import is_tile_folder
from bench.tiles.images import load
from bench.tiles.registrations import image_files, registrations

IMAGES_FOR_SCALE = 15
MOST_CROPS_ACROSS = 4
MICRONS_PER_UNIT = {
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-3),
    # ImageJ escapes the micro sign, and others write a Greek mu for it.
    **dict.fromkeys(["um", "\u00b5m", "\u03bcm", "\\u00b5m", "micron", "micrometer", "micrometre"], 1),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 1e4),
    **dict.fromkeys(["m", "meter", "metre"], 1e6),
    **dict.fromkeys(["in", "inch"], MICRONS_PER_INCH),
}
FINEST_PRINT = 20
"""In um/px; 1,200 dpi is 21. Converters copy a print resolution into the description."""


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
        return self._of_folder(folder) or self._files.get(folder / file.name) or self._given or _stated(file)

    def _folder_mpp(self, folder: Path) -> float | None:
        above = [folder, *folder.parents]
        for slide in above:
            if slide.parent.name == "tiles" and is_tile_folder(root := slide.parent.parent):
                return TileFolder(root).mpp(slide.name)
        return next((self._folders[place] for place in above if place in self._folders), None)


def _stated(file: Path) -> float | None:
    """The description comes first, since the resolution tags beside it are often a default."""
    if described := described_mpp(file):
        across, down = described
        if not alike(across, down):
            raise BenchError(
                f"The pixels of {file} are not square ({across:.3f} by {down:.3f} um). Export it with square "
                "ones or, if the file is wrong, give its um/px with --slide-mpp."
            )
        return round(across, 4)
    if resolution := resolution_mpp(file):
        across, down = resolution
        if is_plausible(across) and alike(across, down):
            return round(across, 4)
    return None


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


def alike(one: float, other: float) -> bool:
    return max(one, other) <= MOST_SCALE_RATIO * min(one, other)


def described_mpp(file: Path) -> tuple[float, float] | None:
    """From the description of an OME-TIFF or an ImageJ TIFF."""
    if file.suffix.lower() not in (".tif", ".tiff"):
        return None
    # The description is free text, and XML that does not parse is a SyntaxError.
    unusable = (LookupError, TypeError, ValueError, ZeroDivisionError, SyntaxError, tifffile.TiffFileError)
    with suppress(*unusable), tifffile.TiffFile(file) as tiff:
        if xml := tiff.ome_metadata:
            across, down = _of_ome(xml)
        elif entries := tiff.imagej_metadata:
            across, down = _of_imagej(entries, tiff.pages.first)
        else:
            return None
        if 0 < across < FINEST_PRINT and 0 < down < FINEST_PRINT:
            return across, down
    return None


def resolution_mpp(file: Path) -> tuple[float, float] | None:
    """From the file's header, since a decoded image loses it with its transparency or its 16 bits."""
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError), Image.open(file) as image:
        across, down = (MICRONS_PER_INCH / float(dpi) for dpi in image.info["dpi"])
        return across, down
    return None


def _of_ome(xml: str) -> tuple[float, float]:
    image = tifffile.xml2dict(xml)["OME"]["Image"]
    if isinstance(image, list):  # only the first is decoded
        image = image[0]
    pixels = image["Pixels"]
    across = _microns(pixels["PhysicalSizeX"], pixels.get("PhysicalSizeXUnit", "um"))
    if "PhysicalSizeY" not in pixels:
        return across, across
    return across, _microns(pixels["PhysicalSizeY"], pixels.get("PhysicalSizeYUnit", "um"))


def _of_imagej(entries: dict[str, Any], page: tifffile.TiffPage) -> tuple[float, float]:
    """The tags give pixels per unit, and only the description names the unit."""
    (columns, width), (rows, height) = page.tags["XResolution"].value, page.tags["YResolution"].value
    unit = entries["unit"]
    return _microns(width / columns, unit), _microns(height / rows, entries.get("yunit", unit))


def _microns(length: float | str, unit: str) -> float:
    return float(length) * MICRONS_PER_UNIT[str(unit).lower().removesuffix("s")]
