"""The arrays of a NumPy or HDF5 file, read in blocks and never unpickled."""

import io
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench import limits
from bench.errors import BenchError
from bench.tiles.sheets import reading_as

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
ARRAY_SUFFIXES = (".npz", ".npy", *HDF5_SUFFIXES)
BLOCK_BYTES = 2**27
SMALLEST_SIDE = 8
Blocks = Callable[[int], Iterator[NDArray[Any]]]


@dataclass(frozen=True, eq=False)
class Array:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Blocks
    """Of at most so many rows."""

    @property
    def name(self) -> str:
        return f"{self.file.name}/{self.key}" if self.key else self.file.name

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def colour_axis(self) -> int | None:
        """Of one image, if it holds colour images."""
        if len(self.shape) != 4 or self.dtype.kind not in "uif":
            return None
        for axis, others in ((2, self.shape[1:3]), (0, self.shape[2:])):
            if self.shape[axis + 1] in (3, 4) and min(others) >= SMALLEST_SIDE:
                return axis
        return None

    def blocks(self) -> Iterator[NDArray[Any]]:
        with reading_as("arrays", self.file):
            yield from self.read(max(1, BLOCK_BYTES * self.shape[0] // max(1, self.size)))

    def images(self) -> Iterator[bytes]:
        """As files without compression."""
        scale = self._scale()
        for block in self.blocks():
            for pixels in block:
                if pixels.dtype != np.uint8:
                    pixels = np.rint(pixels.astype(np.float32) * scale).astype(np.uint8)
                image = Image.fromarray(np.moveaxis(pixels, self.colour_axis or 0, 2))
                image.save(file := io.BytesIO(), "PPM" if image.mode == "RGB" else "PNG")
                yield file.getvalue()

    def _scale(self) -> float:
        """To 8 bits. The range of all the images tells, since one may be dark."""
        if self.dtype == np.uint8:
            return 1
        ranges = np.array([(block.min(), block.max()) for block in self.blocks()], float)
        low, high = ranges.min(), ranges.max()
        if low >= 0 and self.dtype.kind == "f" and high <= 1:
            return 255
        if low >= 0 and 2**6 <= high <= 255:
            return 1
        if low >= 0 and self.dtype.kind != "f" and 2**14 <= high < 2**16:
            return 255 / 65535
        raise BenchError(
            f"{self.name} has values from {low:g} to {high:g}, whose white is unknown. "
            "Save them from 0 to 255."
        )


def read_arrays(file: Path) -> list[Array]:
    """Their headers alone are read."""
    with reading_as("arrays", file):
        if file.suffix.lower() in HDF5_SUFFIXES:
            found = _of_hdf5(file)
        elif zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                members = [name for name in archive.namelist() if name.endswith(".npy")]
            limits.ARRAYS.check(len(members), file)
            found = [_of_npy(file, name[:-4], partial(_member, file, name)) for name in members]
        else:
            found = [_of_npy(file, "", lambda: file.open("rb"))]
    return [array for array in found if array.shape and array.shape[0]]


@contextmanager
def _member(file: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(file) as archive, archive.open(name) as member:
        yield member


def _of_npy(file: Path, key: str, opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Array:
    with opened() as stream:
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        (shape, is_fortran, dtype), start = header(stream), stream.tell()

    def read(rows: int) -> Iterator[NDArray[Any]]:
        if dtype.hasobject:
            raise BenchError(
                f"{file} holds {key or 'its array'} as pickled objects, which are never read. "
                "Save it as numbers or text, with .astype(str)."
            )
        with opened() as stream:
            if is_fortran:  # its rows are not stored one after the other
                limits.TABLE_BYTES.check(math.prod(shape) * dtype.itemsize, f"{file}, in Fortran's order,")
                yield np.lib.format.read_array(stream, allow_pickle=False)
                return
            stream.seek(start)
            for first in range(0, shape[0], rows):
                block = (min(rows, shape[0] - first), *shape[1:])
                yield np.frombuffer(stream.read(math.prod(block) * dtype.itemsize), dtype).reshape(block)

    return Array(file, key, shape, dtype, read)


def _of_hdf5(file: Path) -> list[Array]:
    import h5py

    def read(key: str, rows: int) -> Iterator[NDArray[Any]]:
        with h5py.File(file, "r", locking=False) as opened:
            array = opened[key]
            if array.chunks and rows > array.chunks[0]:  # or chunks would be decompressed twice
                rows -= rows % array.chunks[0]
            for first in range(0, len(array), rows):
                yield array[first : first + rows]

    def visit(key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            found.append(Array(file, key, node.shape or (), node.dtype, partial(read, key)))
            limits.ARRAYS.check(len(found), file)

    found: list[Array] = []
    with h5py.File(file, "r", locking=False) as opened:
        opened.visititems(visit)
    return found
