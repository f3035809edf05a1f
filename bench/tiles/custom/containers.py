"""Files that hold their images: Parquet as Hugging Face writes it, NumPy's files and HDF5."""

import math
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import limits
from bench.errors import BenchError, Undecided, some
from bench.progress import note
from bench.tiles.custom.arrays import ARRAY_SUFFIXES, Array, read_arrays
from bench.tiles.custom.labels import ARRAY, MOST_FLAGS
from bench.tiles.custom.listing import Listing, Packed, joined, template_fields
from bench.tiles.custom.locating import image_stem
from bench.tiles.custom.masks import NAMED
from bench.tiles.custom.packed import Unpacked
from bench.tiles.custom.splits import split_in, split_of
from bench.tiles.custom.tables import LABELS, read_columns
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
    return file.suffix.lower() in (*ARRAY_SUFFIXES, *TABLE_SUFFIXES) and file.suffix.lower() not in (
        ".txt",
        ".json",
    )


def beside(file: Path) -> list[Path]:
    """Files that may hold the labels of its arrays, as `train_y.h5` does for `train_x.h5`."""
    subject, found = set(_words(file.stem)) - IMAGE_WORDS, []
    for other in filter(may_join, entries(file.parent)):
        words = set(_words(other.stem))
        is_alike = words <= LABEL_WORDS or (subject <= words and _part(other.stem) == _part(file.stem))
        if is_alike and other != file and not holds_images(other):
            found.append(other)
    return found


def read_containers(root: Path, files: Sequence[Path], template: str | None) -> Listing:
    """`files` may also have tables with a row for each image. `template` chooses a column or array."""
    chosen = (template_fields(template) or [heading(template)])[0] if template else None
    folder = root if root.is_dir() else root.parent
    parquet = [file for file in files if file.suffix.lower() in PARQUET_SUFFIXES and is_container(file)]
    stacks = [_of_parquet(file, folder, chosen) for file in parquet]
    _require_one_configuration(root, stacks)
    if not stacks:
        stacks = _of_arrays(root, folder, files, chosen)
    for table in (file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file not in parquet):
        _join(table, _name(table, folder), stacks)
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
            names = [(path or "").replace("\\", "/").lstrip("./") for path in paths]
        size = sum(about.row_group(number).total_byte_size for number in range(about.num_row_groups))
    limits.PACKED_BYTES.check(size, file)

    def read() -> Iterator[bytes]:
        with open_parquet(file) as opened, reading_as("Parquet", file):
            for batch in opened.iter_batches(ROWS_AT_ONCE, columns=[columns[column]], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    told = {heading(name): cells for name, cells in parquet_columns(file).items()}
    name = SHARD.sub("", _name(file, folder)) or "data"
    return Stack(name, _part(name), Unpacked(file, column, size, read), told, names)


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

    def owners(file: Path, name: str, length: int) -> list[Array]:
        neighbours = [stack for stack in subjects if stack.file == file]
        stacks = neighbours or list(subjects)
        closest = [stacks[place] for place in _closest(name, [names[stack] for stack in stacks])]
        if closest or _part(name):
            return closest
        return [stack for stack in stacks if stack.shape[0] == length and (neighbours or len(stacks) == 1)]

    told: dict[Array, dict[str, list[str]]] = {
        stack: {} for stack in subjects if not chosen or heading(stack.key or stack.file.stem) == chosen
    }
    if not told:
        raise _which(root, [stack.key or stack.file.stem for stack in subjects])
    for stack in told:
        limits.TABLE_ROWS.check(stack.shape[0], stack.name)
        limits.IMAGE_PIXELS.check(math.prod(stack.shape[1:]) // 3, f"Each image of {stack.name}")
        limits.PACKED_BYTES.check(stack.size, stack.name)
    has_x = {array.file for array in arrays if array.key == "x" and array not in subjects}
    for array in (array for array in arrays if array not in subjects):
        if len(told) == 1 and _lists_a_part(array, *told):
            [(stack, columns)] = told.items()
            _mark_part(array, columns.setdefault("split", [""] * stack.shape[0]))
            continue
        if not (found := owners(array.file, names[array], array.shape[0])):
            _require_no_labels(array.name, names[array])
        its = [stack for stack in found if stack in told]
        if len(its) > 1:  # they show the same tissue, and would lie on both sides of a split
            raise _which(root, [stack.key or stack.file.stem for stack in its])
        for stack in its:
            own = _words(array.key if array.file == stack.file else names[array])
            title = [word for word in dict.fromkeys(own) if word not in subjects[stack]] or own
            is_label = set(title) <= LABEL_WORDS and not (title == ["y"] and array.file in has_x)
            told[stack] |= _columns(array, stack, "label" if is_label else "_".join(title))
    if len(told) > 1 and len({stack.file for stack in told}) == 1 and not any(told.values()):
        told = {stack: {ARRAY: [_part(stack.key) or stack.key] * stack.shape[0]} for stack in told}
    return [
        Stack(
            names[stack],
            _part(stack.key) or _part(_name(stack.file, folder)),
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


def _lists_a_part(array: Array, stack: Array) -> bool:
    """As `train_idx` does."""
    name = array.key or array.file.stem
    is_index = {"idx", "index", "indices", "indexes", "ind", "inds"} & {*_words(name)}
    return bool(is_index and _part(name)) and array.dtype.kind in "iu" and array.size <= 8 * stack.shape[0]


def _mark_part(array: Array, parts: list[str]) -> None:
    for row in np.concatenate(list(array.blocks())).ravel().tolist():
        if not 0 <= row < len(parts) or parts[row]:
            raise BenchError(
                f"{array.name} lists the row {row}, which is in another part or is none. Mend it."
            )
        parts[row] = _part(array.key or array.file.stem)


def _closest(name: str, stacks: Sequence[str]) -> list[int]:
    """The places of those whose names it shares most fully."""
    subjects = [set(_words(stack)) - IMAGE_WORDS for stack in stacks]
    found = [place for place, words in enumerate(subjects) if words <= set(_words(name))]
    return [place for place in found if not any(subjects[place] < subjects[other] for other in found)]


def _join(table: Path, name: str, stacks: Sequence[Stack]) -> None:
    """By an id that both have, or else row by row."""
    cells = read_columns(table).columns
    length, is_used = max(map(len, cells.values()), default=0), False
    owners = [0] if len(stacks) == 1 else _closest(name, [stack.name for stack in stacks])
    for place, stack in enumerate(stacks):
        rows = _rows_by_id(table, cells, stack) if place in owners or not owners else None
        if rows is None and owners == [place] and length == len(stack.files):
            _require_same_order(table, cells)
            rows = list(range(length))
        if rows is not None:
            stack.columns.update(
                {title: [its[row] for row in rows] for title, its in cells.items()} | stack.columns
            )
            is_used = True
    if not is_used:
        if not any("label" in stack.columns for stack in stacks):
            _require_no_labels(table.name, " ".join([name, *(title for title in cells if title in LABELS)]))
        note(f"{table.name} is not read: it has no row for each image.")


def _rows_by_id(table: Path, cells: Mapping[str, list[str]], stack: Stack) -> list[int] | None:
    def key(name: str) -> str:
        return image_stem(posixpath.basename(name.replace("\\", "/")))

    for title, column in cells.items():
        rows = {key(cell): row for row, cell in enumerate(column)}
        for own in (stack.files, stack.columns.get(title, [])):
            ids = list(map(key, own))
            if (
                len(rows) < len(column)
                or len(set(ids)) < max(2, len(ids))
                or 2 * len(rows.keys() & ids) <= len(ids)
            ):
                continue
            if missing := [name for name in ids if name not in rows]:
                raise BenchError(f"{table} has no row for the {title} {some(missing)}. Give each image one.")
            return [rows[name] for name in ids]
    return None


def _require_same_order(table: Path, cells: Mapping[str, list[str]]) -> None:
    """Such numbers may give each image's row, or be left from before both were shuffled."""
    for title, column in cells.items():
        if re.fullmatch(r"id|idx|index|row|i|n", title) and all(map(str.isdecimal, column)):
            numbers = list(map(int, column))
            is_whole = len(set(numbers)) == len(numbers) == max(numbers) - min(numbers) + 1
            if is_whole and numbers != sorted(numbers):
                raise BenchError(
                    f"{table} numbers its rows out of order, in the column {title}. If that gives each "
                    "image's place, sort by it. If the rows are in the images' order, delete it."
                )


def _require_no_labels(subject: str, name: str) -> None:
    if {*_words(name)} & (LABEL_WORDS | {"class"}):
        raise BenchError(
            f"{subject} seems to hold labels, and fits no one set of images by its name and length. "
            "Name them alike, as train_images and train_labels, or move it away."
        )


def _require_one_configuration(root: Path, stacks: Sequence[Stack]) -> None:
    """A Hugging Face dataset has a folder for each, and they may be different tasks."""
    trained = {
        posixpath.dirname(stack.name)
        for stack in stacks
        if split_in(posixpath.basename(stack.name)) == "train"
    }
    if len(trained) > 1:
        choices = {shlex.quote(str(root / folder)): "for these images" for folder in sorted(trained)}
        raise Undecided(f"{root} holds several datasets.", choices)


def _which(root: Path, names: Sequence[str]) -> Undecided:
    choices = {f"--path '{{{heading(name)}}}'": "for these images" for name in names}
    return Undecided(f"{root} has images in {some(names)}.", choices)


def _name(file: Path, folder: Path) -> str:
    return file.relative_to(folder).with_suffix("").as_posix()


def _words(name: str) -> list[str]:
    """`trainX`, `xtrain` and `X_training` have the same."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    spaced = re.sub(r"(?i)(?<![a-z])([xy]?)(train|test|valid|val)([xy]?)(?![a-z])", r"\1_\2_\3", spaced)
    return [split_of(word) or word for word in heading(spaced).split("_")]


def _part(name: str) -> str:
    return split_in(" ".join(_words(name)))
