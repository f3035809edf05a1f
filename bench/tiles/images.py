"""Decoding samples."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

from bench import limits
from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.progress import progress

T = TypeVar("T")
CHUNK = 512
# A scanner's colour profile may take 15 MB, and Pillow refuses a PNG whose profile has more than one.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def load(sample: Sample) -> Image.Image:
    """As 8-bit RGB."""
    with _opened(sample) as image:
        if excess := limits.IMAGE_PIXELS.excess(image.width * image.height):
            raise ValueError(excess)
        if image.format == "TIFF" and getattr(image, "is_animated", False) and len(image.getbands()) == 1:
            raise ValueError("several grey pages, which may be channels; save it as one RGB picture")
        if image.mode in ("I", "F"):
            raise ValueError("32-bit values of unknown range; save it with 8 bits")
        if _is_16_bit(image):
            if getattr(image, "tag_v2", {}).get(PLANAR_CONFIGURATION) == 2:  # Pillow mixes up their bytes
                raise ValueError("16-bit file with a plane for each colour; save it with 8 bits")
            # `convert` would clip it. Of colour, Pillow reads 8 bits itself.
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if np.asarray(image.convert("RGB")).max() < 2**6:
                raise ValueError("16-bit file whose values fit in 14 bits; save it with 8 bits")
        if image.has_transparency_data:
            glass = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(glass, image.convert("RGBA")).convert("RGB")
        return image.convert("RGB")


def _opened(sample: Sample) -> Image.Image:
    try:
        return Image.open(sample.image) if isinstance(sample.image, Path) else sample.image()
    except Image.DecompressionBombError as error:  # Pillow's own limit lies above ours
        raise ValueError(limits.IMAGE_PIXELS.excess(limits.IMAGE_PIXELS.most + 1)) from error


def _is_16_bit(image: Image.Image) -> bool:
    layouts = [image.mode, *(str(part[3]) for part in getattr(image, "tile", ()))]
    bits = getattr(image, "tag_v2", {}).get(BITSPERSAMPLE, ())
    return 16 in bits or (image.format != "BMP" and any(";16" in layout for layout in layouts))


def square(image: Image.Image, side: int) -> Image.Image:
    """The central square, resized. Squashing or padding would let a classifier read the image's shape."""
    short = min(image.size)
    left, top = (image.width - short) // 2, (image.height - short) // 2
    return image.crop((left, top, left + short, top + short)).resize((side, side), Image.Resampling.BILINEAR)


def pixel_hash(image: Image.Image) -> str:
    """The same for the same picture, whatever the file's name or lossless format."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]


def decode_all(title: str, samples: Sequence[Sample], use: Callable[[Image.Image], T]) -> Iterator[T]:
    """`use` of each sample's picture, in order. Unreadable ones are named together, at the end."""
    return decode_samples(title, samples, lambda image, sample: use(image))


def decode_samples(
    title: str, samples: Sequence[Sample], use: Callable[[Image.Image, Sample], T]
) -> Iterator[T]:
    unreadable = []

    def decode(sample: Sample) -> list[T]:
        try:
            return [use(load(sample), sample)]
        except (OSError, ValueError, SyntaxError) as error:
            unreadable.append(f"{sample.origin} ({error})")
            return []

    with ThreadPoolExecutor() as pool, progress(title, len(samples)) as advance:
        for start in range(0, len(samples), CHUNK):
            for decoded in pool.map(decode, samples[start : start + CHUNK]):
                if not unreadable:
                    yield from decoded
                advance()
        if unreadable:
            raise BenchError(f"Cannot read {some(sorted(unreadable))}. Replace or remove these images.")
