"""Decoding samples."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from bench.errors import BenchError, some
from bench.interfaces.dataset import Sample
from bench.progress import progress

T = TypeVar("T")
CHUNK = 512
TWELVE_BITS = "16-bit file whose values fit in 12 bits; save it with 8 bits"


def load(sample: Sample) -> Image.Image:
    """As 8-bit RGB."""
    with Image.open(sample.image) if isinstance(sample.image, Path) else sample.image() as image:
        if image.mode.startswith("I;16"):  # `convert` would clip it to white
            values = np.asarray(image)
            if 0 < values.max() < 2**12:
                raise ValueError(TWELVE_BITS)
            return Image.fromarray((values >> 8).astype(np.uint8)).convert("RGB")
        if image.mode in ("I", "F"):
            raise ValueError("32-bit values of unknown range; save it with 8 bits")
        if (
            _has_deep_channels(image) and 0 < np.asarray(image.convert("RGB")).max() < 2**4
        ):  # Pillow keeps 8 of 16 bits
            raise ValueError(TWELVE_BITS)
        if image.has_transparency_data:
            glass = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(glass, image.convert("RGBA")).convert("RGB")
        return image.convert("RGB")


def _has_deep_channels(image: Image.Image) -> bool:
    return any(re.search(r"RGB.?;16", str(part[3])) for part in getattr(image, "tile", ()))


def pixel_hash(image: Image.Image) -> str:
    """The same for the same picture, whatever the file's name or lossless format."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]


def decode_all(title: str, samples: Sequence[Sample], use: Callable[[Image.Image], T]) -> Iterator[T]:
    """`use` of each sample's picture, in order. Unreadable ones are named together, at the end."""
    unreadable = []

    def decode(sample: Sample) -> list[T]:
        try:
            return [use(load(sample))]
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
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
