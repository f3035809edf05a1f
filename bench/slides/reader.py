"""Reading a slide. Positions are level-0 pixels, and a colour profile is not applied."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openslide
from numpy.typing import NDArray
from PIL import Image

from bench.errors import BenchError
from bench.slides.formats import open_slide
from bench.slides.tiff import TiffSlide
from bench.tiles.scale import described_mpp, is_plausible

TOLERANCE = 1.02
"""Scanners write downsamples such as 4.0117 for 4."""
BLOCK = 2048
LEAST_MPP_TIMES_POWER = 2.5
"""Scanners give about 10, and 4.5 where 20x is sampled as finely as 40x."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Thumbnail(NamedTuple):
    """Of the scanned bounds."""

    pixels: NDArray[np.uint8]
    """(H, W, 3). What was not scanned or cannot be read is pure white."""
    unreadable: NDArray[np.bool_]
    scale: int
    """Level-0 pixels to one of these."""


class Slide:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle = open_slide(path)
        self._properties = dict(self._handle.properties)
        image, self.notes = 0, tuple[str, ...]()
        if isinstance(self._handle, TiffSlide):
            image, self.notes = self._handle.image, self._handle.notes
        if described := described_mpp(path, image):  # the resolution tags beside it are often a default
            self._properties |= {
                f"openslide.mpp-{axis}": str(mpp) for axis, mpp in zip("xy", described, strict=True)
            }
        self._downsamples = self._handle.level_downsamples
        self.dimensions: tuple[int, int] = self._handle.dimensions
        whole = Box(0, 0, *self.dimensions)
        self.bounds = Box(
            *(int(self._properties.get(f"openslide.bounds-{key}") or n) for key, n in whole._asdict().items())
        )

    def close(self) -> None:
        self._handle.close()

    @property
    def mpp(self) -> float | None:
        """`None` if the file states none, or one that no scanner has, such as a print resolution."""
        with suppress(KeyError, ValueError):
            across, down = (float(self._properties[f"openslide.mpp-{axis}"]) for axis in "xy")
            power = float(self._properties.get("openslide.objective-power", 0))
            if is_plausible(across) and is_plausible(down) and not 0 < across * power < LEAST_MPP_TIMES_POWER:
                if max(across, down) > TOLERANCE * min(across, down):
                    raise BenchError(
                        f"Its pixels are not square ({across:.3f} by {down:.3f} um). Export it with square "
                        "ones or, if the file is wrong, use --slide-mpp with --override-mpp."
                    )
                return (across + down) / 2
        return None

    @property
    def stated_mpp(self) -> str | None:
        """For a message."""
        stated = self._properties.get("openslide.mpp-x")
        return stated and f"{float(stated):.3g}"

    def read(self, box: Box, size: tuple[int, int]) -> Image.Image | None:
        """The box at `size`, as RGB on white. `None` if the file is corrupt there."""
        wanted = box.width / size[0] * TOLERANCE
        level = max(n for n, downsample in enumerate(self._downsamples) if n == 0 or downsample <= wanted)
        width, height = (max(1, round(side / self._downsamples[level])) for side in box[2:])
        if (region := self._region((box.x, box.y), level, (width, height))) is None:
            return None
        image = Image.new("RGB", region.size, "white")
        image.paste(region, mask=region)
        return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)

    def _region(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image | None:
        """After one error a handle fails every read, also other threads'. So a handle of its own decides."""
        with suppress(openslide.OpenSlideError):
            return self._handle.read_region(corner, level, size)
        if not isinstance(self._handle, openslide.OpenSlide):
            return None
        self._handle = openslide.OpenSlide(self.path)  # the old one closes when no thread holds it
        with openslide.OpenSlide(self.path) as handle, suppress(openslide.OpenSlideError):
            return handle.read_region(corner, level, size)
        return None

    def thumbnail(self, scale: int, advance: Callable[[int], None]) -> Thumbnail:
        """Read in blocks, since a slide need not have a small level. `advance` counts level-0 pixels."""
        width, height = self.bounds.width // scale, self.bounds.height // scale
        pixels, unreadable = np.full((height, width, 3), 255, np.uint8), np.zeros((height, width), bool)
        downsample = max(value for value in self._downsamples if value <= scale * TOLERANCE)
        step = math.ceil(BLOCK * downsample / scale)
        for top, left in product(range(0, height, step), range(0, width, step)):
            size = min(step, width - left), min(step, height - top)
            box = Box(
                self.bounds.x + left * scale, self.bounds.y + top * scale, size[0] * scale, size[1] * scale
            )
            if (block := self.read(box, size)) is None:
                unreadable[top : top + step, left : left + step] = True
            else:
                pixels[top : top + step, left : left + step] = np.asarray(block)
            advance(box.width * box.height)
        return Thumbnail(pixels, unreadable, scale)
