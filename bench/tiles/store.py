"""The tile store: tiles decoded once, at a suite's size, into a memory-mapped array beside their manifest."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.errors import BenchError
from bench.storage import require_format, require_space
from bench.tiles.catalogue import OpenedDataset
from bench.tiles.images import decode_all, pixel_hash, square
from bench.tiles.manifest import Manifest

FORMAT = 1
"""No code hash keys a store, since it may outlive its images. Raise this with any change to its pixels."""


@dataclass(frozen=True, eq=False)
class TileStore:
    tiles: NDArray[np.uint8]
    """(N, 3, S, S), read-only, row for row with the manifest."""
    manifest: Manifest
    content: str
    """A hash of the array."""
    notes: tuple[str, ...] = ()

    @property
    def side(self) -> int:
        return int(self.tiles.shape[-1])

    @classmethod
    def open(cls, folder: Path) -> Self:
        saved = json.loads((folder / "store.json").read_bytes())
        require_format(folder, saved["format"], FORMAT)
        tiles = np.load(folder / "tiles.npy", mmap_mode="r")
        return cls(tiles, Manifest.from_json(saved["manifest"]), saved["content"])


def decoded_tiles(opened: OpenedDataset, manifest: Manifest, size: int, title: str) -> Iterator[bytes]:
    """Of the rows in `manifest`: the central square of each image, resized to `size` x `size`."""

    def shrink(image: Image.Image) -> tuple[str, bytes]:
        tile = np.asarray(square(image, size))
        return pixel_hash(image), tile.transpose(2, 0, 1).tobytes()

    name = opened.dataset.name
    again = f"Run `bench data add {name} PATH`."
    if not opened.samples:
        raise BenchError(f"The images of {name} are no longer in {opened.root}. {again}")
    by_origin = {sample.origin: sample for sample in opened.samples}
    samples = [by_origin[origin] for origin in manifest.origins]
    for row, (pixels, tile) in enumerate(decode_all(title, samples, shrink)):
        if pixels != manifest.pixels[row]:
            raise BenchError(f"{manifest.origins[row]} has changed since {name} was added. {again}")
        yield tile


def write_store(folder: Path, manifest: Manifest, size: int, tiles: Iterable[bytes]) -> None:
    require_space(folder, len(manifest) * 3 * size**2, "The tile store")
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(manifest), 3, size, size)}
    content = hashlib.sha256()
    # Written, not mapped: a full disk then raises an error instead of killing the process.
    with (folder / "tiles.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in tiles:
            file.write(block)
            content.update(block)
    saved = {"format": FORMAT, "content": content.hexdigest()[:32], "manifest": manifest.to_json()}
    (folder / "store.json").write_text(json.dumps(saved))
