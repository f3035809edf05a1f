"""Images that lie within one file. They are unpacked into the cache once, since few such files can seek."""

import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.cache import cached
from bench.errors import BenchError
from bench.storage import require_space

FORMAT = 1
"""No code hash keys the entry. Raise this with any change to its bytes."""


class Unpacked:
    """`read` gives each image as the bytes of a file, which take about `size` together."""

    def __init__(self, container: Path, key: str, size: int, read: Callable[[], Iterable[bytes]]) -> None:
        self.container, self._key, self._size, self._read = container, key, size, read
        self._lock, self._found = Lock(), list[tuple[Path, NDArray[np.int64]]]()

    def image(self, row: int) -> Image.Image:
        with self._lock:
            if not self._found:
                entry = cached("unpacked", self._inputs(), self._build, subject=self.container.name)
                self._found.append((entry / "images.bin", np.load(entry / "starts.npy")))
        file, starts = self._found[0]
        if row + 1 >= len(starts):
            raise BenchError(
                f"{self.container} ends after {len(starts) - 1:,} images. Check that it is whole."
            )
        with file.open("rb") as images:
            images.seek(starts[row])
            return Image.open(io.BytesIO(images.read(starts[row + 1] - starts[row])))

    def _inputs(self) -> dict[str, object]:
        status = self.container.stat()
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return {"format": FORMAT, "file": os.fspath(self.container), "stamp": stamp, "key": self._key}

    def _build(self, folder: Path) -> None:
        require_space(folder, self._size, f"Unpacking {self.container.name}")
        with (folder / "images.bin").open("wb") as images:
            np.save(folder / "starts.npy", np.cumsum([0, *map(images.write, self._read())]))
