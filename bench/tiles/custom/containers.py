"""Files that hold their images: Parquet as Hugging Face writes it, NumPy's files and HDF5."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import limits
from bench.errors import BenchError, Undecided, some
from bench.progress import note
from bench.tiles.custom.arrays import ARRAY_SUFFIXES, Array, read_arrays
from bench.tiles.custom.labels import MOST_FLAGS
from bench.tiles.custom.listing import Listing, Packed, joined, template_fields
from bench.tiles.custom.masks import NAMED
from bench.tiles.custom.packed import Unpacked
from bench.tiles.custom.splits import split_in
from bench.tiles.custom.tables import read_columns
from bench.tiles.folders import entries
from bench.tiles.sheets import (
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    as_text,
    open_parquet,
    parquet_columns,
    reading_as,
)
from bench.tiles.tables import heading

IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "patches", "tiles", "rgb", "arr"}
BYTES_WORDS = {*IMAGE_WORDS, "bytes", "png", "jpg", "jpeg", "tile", "patch"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
SHARD = re.compile(r"([-_.]\d+[-_]of[-_]\d+.*|(^|[-_./])\d{4,5})$")
ROWS_AT_ONCE, MOST_VALUES = 32, 16


class Stack(NamedTuple):
    """Images of one array or file, with what is known of each."""

    name: str
    part: str
    """Of a split, if its name tells."""
    images: Unpacked
    columns: dict[str, list[str]]
    files: list[str]
    """Each image's name before it was packed, or nothing."""


def is_container(file: Path) -> bool:
    if file.suffix.lower() in PARQUET_SUFFIXES:
        with open_parquet(file) as opened:
            return bool(_image_columns(opened.schema_arrow))
    return file.suffix.lower() in ARRAY_SUFFIXES


def holds_images(file: Path) -> bool:
    if file.suffix.lower() in ARRAY_SUFFIXES:
        return any(map(_is_stack, read_arrays(file)))
    return is_container(file)


def may_join(file: Path) -> bool:
    """Whether it may hold images, or something that is known of an array's."""
    return file.suffix.lower() in (*ARRAY_SUFFIXES, *TABLE_SUFFIXES) and file.suffix.lower() != ".txt"


def beside(file: Path) -> list[Path]:
    """Files that may hold the labels of its arrays, as `train_y.h5` does for `train_x.h5`."""
    words = set(_words(file.stem))
    if file.suffix.lower() not in ARRAY_SUFFIXES or not words & IMAGE_WORDS:
        return []
    alike = (
        other
        for other in filter(may_join, entries(file.parent))
        if words - IMAGE_WORDS <= {*_words(other.stem)}
    )
    return [
        other for other in alike if split_in(other.stem) == split_in(file.stem) and not holds_images(other)
    ]


def read_containers(root: Path, files: Sequence[Path], template: str | None) -> Listing:
    """`files` may also have tables with a row for each image. `template` chooses a column or array."""
    chosen = (template_fields(template) or [heading(template)])[0] if template else None
    folder = root if root.is_dir() else root.parent
    parquet = [file for file in files if file.suffix.lower() in PARQUET_SUFFIXES and is_container(file)]
    stacks = [_of_parquet(file, folder, chosen) for file in parquet]
    if not stacks:
        stacks = _of_arrays(root, folder, files, chosen)
    lengths = [len(stack.files) for stack in stacks]
    limits.TABLE_ROWS.check(sum(lengths), root)
    if len({stack.part for stack in stacks}) > 1:
        for stack in stacks:
            stack.columns.setdefault("split", [stack.part or stack.name] * len(stack.files))
    origins, packed, counts = list[str](), [], Counter[str]()
    for stack in stacks:
        for row, file in enumerate(stack.files):
            # A number that recurs in each part would look like an id that tiles share.
            origins.append(
                f"{stack.name}/{len(origins)}/{file}" if file else f"{stack.name}/{counts[stack.name]}"
            )
            counts[stack.name] += 1
            packed.append(Packed(stack.images.container, partial(stack.images.image, row)))
    columns = joined([stack.columns for stack in stacks], lengths)
    return Listing(root, origins, columns, list(range(len(origins))), packed=packed)


def _image_columns(schema: Any) -> dict[str, str]:
    """For each, the path of its bytes."""
    found = {}
    for column in schema:
        if str(column.type).startswith("struct") and column.type.get_field_index("bytes") >= 0:
            found[column.name] = f"{column.name}.bytes"
        elif str(column.type) in ("binary", "large_binary") and BYTES_WORDS & {*_words(column.name)}:
            found[column.name] = column.name
    return found


def _of_parquet(file: Path, folder: Path, chosen: str | None) -> Stack:
    with open_parquet(file) as opened, reading_as("Parquet", file):
        columns, about = _image_columns(opened.schema_arrow), opened.metadata
        wanted = [name for name in columns if heading(name) == chosen or not (chosen or NAMED.search(name))]
        if len(wanted) != 1:
            raise _which(file, list(columns))
        [column] = wanted
        names = [""] * about.num_rows
        if f"{column}.path" in (about.schema.column(number).path for number in range(about.num_columns)):
            paths = opened.read([f"{column}.path"]).flatten().column(0).to_pylist()
            names = [posixpath.basename((path or "").replace("\\", "/")) for path in paths]
        size = sum(about.row_group(number).total_byte_size for number in range(about.num_row_groups))
    limits.PACKED_BYTES.check(size, file)

    def read() -> Iterator[bytes]:
        with open_parquet(file) as opened, reading_as("Parquet", file):
            for batch in opened.iter_batches(ROWS_AT_ONCE, columns=[columns[column]], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    told = {heading(name): cells for name, cells in parquet_columns(file).items()}
    name = SHARD.sub("", _name(file, folder)) or "data"
    return Stack(name, split_in(name), Unpacked(file, column, size, read), told, names)


def _of_arrays(root: Path, folder: Path, files: Sequence[Path], chosen: str | None) -> list[Stack]:
    """An array is about the images whose name it shares: `train_labels` is about `train_images`."""
    arrays = [array for file in files if file.suffix.lower() in ARRAY_SUFFIXES for array in read_arrays(file)]
    names = {array: posixpath.join(_name(array.file, folder), array.key).rstrip("/") for array in arrays}
    subjects = {array: set(_words(names[array])) - IMAGE_WORDS for array in filter(_is_stack, arrays)}
    if not subjects:
        shapes = some((f"{array.name} {array.shape}" for array in arrays), 10) or "nothing"
        raise BenchError(
            f"{root} holds no array of colour images, of the shape (N, height, width, 3). It has {shapes}."
        )

    def owners(file: Path, name: str, length: int | None) -> list[Array]:
        neighbours = [stack for stack in subjects if stack.file == file]
        found = [stack for stack in neighbours or subjects if subjects[stack] <= set(_words(name))]
        closest = [one for one in found if not any(subjects[one] < subjects[other] for other in found)]
        return closest or [stack for stack in neighbours if stack.shape[0] == length]

    told: dict[Array, dict[str, list[str]]] = {
        stack: {} for stack in subjects if not chosen or heading(stack.key or stack.file.stem) == chosen
    }
    if not told:
        raise _which(root, [stack.key or stack.file.stem for stack in subjects])
    for stack in told:
        limits.TABLE_ROWS.check(stack.shape[0], stack.name)
        limits.IMAGE_PIXELS.check(math.prod(stack.shape[1:]) // 3, f"Each image of {stack.name}")
        limits.PACKED_BYTES.check(stack.size, stack.name)
    for table in (file for file in files if file.suffix.lower() in TABLE_SUFFIXES):
        for stack in told.keys() & owners(table, _name(table, folder), None):
            told[stack] |= _of_table(table, stack)
    has_x = {array.file for array in arrays if array.key == "x" and array not in subjects}
    for array in (array for array in arrays if array not in subjects):
        its = [stack for stack in owners(array.file, names[array], array.shape[0]) if stack in told]
        if len(its) > 1:  # they show the same tissue, and would lie on both sides of a split
            raise _which(root, [stack.key or stack.file.stem for stack in its])
        for stack in its:
            own = _words(array.key if array.file == stack.file else names[array])
            title = [word for word in dict.fromkeys(own) if word not in subjects[stack]] or own
            is_label = set(title) <= LABEL_WORDS and not (title == ["y"] and array.file in has_x)
            told[stack] |= _columns(array, stack, "label" if is_label else "_".join(title))
    return [
        Stack(
            names[stack],
            split_in(stack.key) or split_in(_name(stack.file, folder)),
            Unpacked(stack.file, stack.key, math.prod(stack.shape), stack.images),
            columns,
            [""] * stack.shape[0],
        )
        for stack, columns in told.items()
    ]


def _is_stack(array: Array) -> bool:
    return array.colour_axis is not None and not {"mask", "masks"} & {*_words(array.key or array.file.stem)}


def _columns(array: Array, stack: Array, title: str) -> dict[str, list[str]]:
    """None if it has other than a few values for each image."""
    length, width = array.shape[0], math.prod(array.shape[1:])
    if length != stack.shape[0] and title == "label":
        raise BenchError(
            f"{array.name} has {length:,} labels for the {stack.shape[0]:,} images of {stack.name}. "
            "Give each image one."
        )
    is_list = sum(side > 1 for side in array.shape[1:]) <= 1
    if length != stack.shape[0] or not is_list or width > (MOST_FLAGS if title == "label" else MOST_VALUES):
        return {}
    limits.TABLE_CELLS.check(length * width, array.name)
    limits.TABLE_BYTES.check(array.size, array.name)
    columns = np.concatenate(list(array.blocks())).reshape(length, width).T.tolist()
    titles = [title] if width == 1 else [f"{title}_{number}" for number in range(width)]
    return {name: list(map(as_text, cells)) for name, cells in zip(titles, columns, strict=True)}


def _of_table(table: Path, stack: Array) -> dict[str, list[str]]:
    listing = read_columns(table)
    assert listing.lines
    if len(listing.lines) != stack.shape[0]:
        note(f"{table.name} is not read: it has no row for each image of {stack.name}.")
        return {}
    return listing.columns


def _which(root: Path, names: Sequence[str]) -> Undecided:
    choices = {f"--path '{{{heading(name)}}}'": "for these images" for name in names}
    return Undecided(f"{root} has images in {some(names)}.", choices)


def _name(file: Path, folder: Path) -> str:
    return file.relative_to(folder).with_suffix("").as_posix()


def _words(name: str) -> list[str]:
    return heading(name).split("_")
