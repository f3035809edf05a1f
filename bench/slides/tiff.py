"""A TIFF that OpenSlide cannot read, or would read wrongly, behind the part of its interface that we use."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from openslide import OpenSlideError
from PIL import Image

from bench import limits
from bench.errors import BenchError
from bench.tiles.scale import MICRONS_PER_UNIT

CACHE_BYTES = 2**28
UNITS = {tifffile.RESUNIT.INCH: "inch", tifffile.RESUNIT.CENTIMETER: "cm"}
PREVIEW = re.compile(r"(?i)label|macro|overview|thumb|preview")
CHANNELS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
COLOURS = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}


class TiffSlide:
    """Its colours may lie in one page, in planes, or in three grey pages; in tiles or in strips."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, tifffile.TiffFile(path)
        try:
            images = self._file.series
            self.image = max(range(len(images)), key=lambda number: images[number].size)
            series = images[self.image]
            order = _channel_order(self._file.ome_metadata)
            self._levels = [Level(path, _colour_pages(level, order)) for level in series.levels]
            self._levels[-1].require_known_white()
        except BaseException:
            self.close()
            raise
        scenes = [one for one in images if one is series or not PREVIEW.search(one.name)]
        self.notes: tuple[str, ...] = ()
        if self._file.is_ome and len(scenes) > 1:
            self.notes += (f"It holds {len(scenes)} images, of which only the largest is read.",)
        if set(series.axes) & set("ZT"):
            self.notes += ("It has several depths or times, of which only the first is read.",)
        self.dimensions = self._levels[0].size
        self.level_downsamples = tuple(self.dimensions[0] / level.size[0] for level in self._levels)
        self.properties: dict[str, str] = {}
        if unit := UNITS.get(tifffile.RESUNIT(series.keyframe.resolutionunit)):
            for axis, pixels in zip("xy", series.keyframe.resolution, strict=True):
                self.properties[f"openslide.mpp-{axis}"] = str(MICRONS_PER_UNIT[unit] / (pixels or math.inf))

    def close(self) -> None:
        self._file.close()

    def read_region(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        left, top = (round(edge / self.level_downsamples[level]) for edge in corner)
        try:
            return Image.fromarray(self._levels[level].read(left, top, *size))
        except (ValueError, RuntimeError, IndexError) as error:  # which codecs raise on damaged bytes
            raise OpenSlideError(str(error)) from error


class Level:
    def __init__(self, path: Path, pages: Sequence[tifffile.TiffPage]) -> None:
        self._path, self._pages, first = path, pages, pages[0].keyframe
        self.size = first.imagewidth, first.imagelength
        self._width = first.tilewidth or first.imagewidth
        self._height = first.tilelength or min(first.rowsperstrip, first.imagelength)
        self._planes, self._samples = first.shaped[0], first.shaped[-1]
        self._has_alpha = any(first.extrasamples[:1])
        self._across, self._down = (
            math.ceil(self.size[0] / self._width),
            math.ceil(self.size[1] / self._height),
        )
        limits.SLIDE_PIXELS.check(self._width * self._height, "It")
        self._decoders = [page.keyframe.decode for page in pages]  # made before threads share the file
        kept = max(3, CACHE_BYTES // (self._width * self._height * self._samples))
        self._segment = lru_cache(kept)(self._decoded)

    def read(self, left: int, top: int, width: int, height: int) -> NDArray[np.uint8]:
        """(height, width, 4), transparent where the file has no pixels."""
        pixels = np.zeros((height, width, 4), np.uint8)
        right, bottom = min(left + width, self.size[0]), min(top + height, self.size[1])
        rows = range(top // self._height, math.ceil(bottom / self._height))
        columns = range(left // self._width, math.ceil(right / self._width))
        for row, column in product(rows, columns):
            x, y = column * self._width, row * self._height
            x0, y0, x1, y1 = (
                max(x, left),
                max(y, top),
                min(x + self._width, right),
                min(y + self._height, bottom),
            )
            parts = [
                self._segment(page, (plane * self._down + row) * self._across + column)
                for page, plane in product(range(len(self._pages)), range(self._planes))
            ]
            if all(part is not None for part in parts):
                within = [part[y0 - y : y1 - y, x0 - x : x1 - x] for part in parts if part is not None]
                colours = np.dstack(within)[..., : 4 if self._has_alpha else 3]
                place = pixels[y0 - top : y1 - top, x0 - left : x1 - left]
                place[..., 3] = 255
                place[..., : colours.shape[2]] = colours
        return pixels

    def require_known_white(self) -> None:
        """Glass is near white, so a few places tell."""
        if self._pages[0].keyframe.bitspersample == 16:
            count = len(self._pages[0].dataoffsets)
            segments = (self._segment(0, index) for index in range(0, count, 1 + count // 16))
            if all(segment is None or segment.max() < 64 for segment in segments):
                raise BenchError(
                    "Its 16-bit values fit in 14 bits, so its white is unknown. Save it with 8 bits."
                )

    def _decoded(self, number: int, index: int) -> NDArray[np.uint8] | None:
        page = self._pages[number]
        if not page.databytecounts[index]:
            return None
        with self._path.open("rb") as file:
            file.seek(page.dataoffsets[index])
            data = file.read(page.databytecounts[index])
        segment = self._decoders[number](data, index, jpegtables=page.jpegtables)[0]
        assert segment is not None
        return np.asarray(segment[0] >> 8 * (segment.itemsize - 1), np.uint8)


def _colour_pages(level: tifffile.TiffPageSeries, order: Sequence[int]) -> list[tifffile.TiffPage]:
    first = level.keyframe
    is_jpeg = first.compression == tifffile.COMPRESSION.JPEG  # whose decoder gives RGB
    is_rgb = first.photometric == tifffile.PHOTOMETRIC.RGB or (is_jpeg and first.samplesperpixel == 3)
    is_grey = first.photometric == tifffile.PHOTOMETRIC.MINISBLACK
    if first.dtype not in (np.uint8, np.uint16) or first.bitspersample not in (8, 16):
        raise BenchError(
            f"Its values have {first.bitspersample} bits of an unknown range. Save it with 8 bits."
        )
    if is_rgb or (is_grey and first.samplesperpixel == 3):
        return [first]
    if is_grey and first.samplesperpixel == 1 and len(level.pages) == 3 and not set(level.axes) & set("ZT"):
        pages = [level.pages[number] for number in order]
        return [page.aspage() for page in pages if page]
    raise BenchError(
        f"It is no colour image: it has the shape {level.shape} ({level.axes}). Export it as RGB, or as "
        "three grey channels."
    )


def _channel_order(ome: str | None) -> list[int]:
    """The channels that are red, green and blue, by their names or colours, or else in that order."""
    channels = ElementTree.fromstring(ome).findall(".//{*}Pixels/{*}Channel")[:3] if ome else []
    words = (re.findall(r"[a-z]+", channel.get("Name", "").lower()) for channel in channels)
    by_name = [next((CHANNELS[word] for word in its if word in CHANNELS), None) for its in words]
    by_colour = [COLOURS.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF) for channel in channels]
    for colours in (by_name, by_colour):
        if set(colours) == {0, 1, 2}:
            return [colours.index(colour) for colour in range(3)]
    return [0, 1, 2]
