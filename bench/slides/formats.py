"""Which library opens a slide: OpenSlide for a scanner's file, else tifffile, else Pillow."""

import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import openslide
import tifffile
from PIL import Image

from bench import limits
from bench.errors import BenchError
from bench.slides.tiff import TiffSlide
from bench.tiles.folders import IMAGE_SUFFIXES
from bench.tiles.scale import TIFF_SUFFIXES, resolution_mpp

GENERIC = "generic-tiff"
CURE = "Check that it is whole, or convert it to a tiled TIFF."


class Picture(openslide.ImageSlide):
    """A PNG or a JPEG, which is decoded whole."""

    def __init__(self, path: Path) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(path)
        except Image.DecompressionBombError as error:  # Pillow's own limit lies just above ours
            raise BenchError(f"It has {limits.SLIDE_PIXELS.excess(limits.SLIDE_PIXELS.most + 1)}.") from error
        with image:
            limits.SLIDE_PIXELS.check(image.width * image.height, "It")
            if image.mode not in ("RGB", "RGBA", "P", "CMYK"):
                raise BenchError(f"It is no colour image, but of the mode {image.mode}. Export it as RGB.")
            image.load()
        super().__init__(image)
        self._mpp = resolution_mpp(path) or ()

    @property
    def properties(self) -> dict[str, str]:
        return {f"openslide.mpp-{axis}": str(mpp) for axis, mpp in zip("xy", self._mpp, strict=False)}


Handle = openslide.OpenSlide | TiffSlide | Picture


def open_slide(path: Path) -> Handle:
    vendor, suffix = openslide.OpenSlide.detect_format(path), path.suffix.lower()
    try:
        if vendor not in (None, GENERIC):
            return openslide.OpenSlide(path)
        if vendor and _is_plain_rgb(path):
            with suppress(openslide.OpenSlideError):  # it lacks some codecs
                return openslide.OpenSlide(path)
        if vendor or suffix in TIFF_SUFFIXES:
            return TiffSlide(path)
        return Picture(path) if suffix in IMAGE_SUFFIXES else openslide.OpenSlide(path)
    except (
        openslide.OpenSlideError,
        tifffile.TiffFileError,
        OSError,
        ValueError,
        LookupError,
        SyntaxError,
    ) as error:
        raise BenchError(f"It cannot be opened as a slide ({error}). {CURE}") from error


def require_no_crash(path: Path) -> None:
    """For a slide that this process will read: a scanner's damaged file can crash OpenSlide itself."""
    if openslide.OpenSlide.detect_format(path) in (None, GENERIC):
        return
    script = "import openslide, sys; openslide.OpenSlide(sys.argv[1])"
    if subprocess.run(
        [sys.executable, "-P", "-c", script, path], capture_output=True, check=False
    ).returncode not in (0, 1):
        raise BenchError(f"It crashes OpenSlide. {CURE}")


def _is_plain_rgb(path: Path) -> bool:
    """OpenSlide reads one grey page of three, and not the smaller levels of an OME-TIFF or 12 bits in 16."""
    with tifffile.TiffFile(path) as file:
        first = file.pages.first
        return first.samplesperpixel >= 3 and first.bitspersample == 8 and not file.is_ome
