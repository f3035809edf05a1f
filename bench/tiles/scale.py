"""The um/px that an image file states."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import tifffile
from PIL import Image

from bench.errors import BenchError

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
PLAUSIBLE_MPP = 0.11, 5.0
"""Of a value in a file. 80x gives about 0.125, and a converter that drops a digit of 10x gives 0.1."""
MOST_SCALE_RATIO = 1.15
MICRONS_PER_INCH = 25_400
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


def is_plausible(mpp: float) -> bool:
    return PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]


def stated_mpp(file: Path) -> float | None:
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


def alike(one: float, other: float) -> bool:
    return max(one, other) <= MOST_SCALE_RATIO * min(one, other)


def described_mpp(file: Path, image: int = 0) -> tuple[float, float] | None:
    """From the description of an OME-TIFF, which may hold several images, or of an ImageJ TIFF."""
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return None
    # The description is free text, and XML that does not parse is a SyntaxError.
    unusable = (LookupError, TypeError, ValueError, ZeroDivisionError, SyntaxError, tifffile.TiffFileError)
    with suppress(*unusable), tifffile.TiffFile(file) as tiff:
        if xml := tiff.ome_metadata:
            across, down = _of_ome(xml, image)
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


def _of_ome(xml: str, number: int) -> tuple[float, float]:
    image = tifffile.xml2dict(xml)["OME"]["Image"]
    if isinstance(image, list):
        image = image[number]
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
