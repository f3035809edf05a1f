"""One row per tile: where it came from, its label, group, split and pixel hash."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.cache import digest
from bench.errors import BenchError, some, unknown
from bench.interfaces.dataset import Dataset, Part, Sample
from bench.tiles.copies import SKETCH_BYTES, Sketches, find_copies, sketch
from bench.tiles.custom.tables import kind_of
from bench.tiles.hospitals import HOSPITAL, barcode_sites, hospital_column, hospital_key
from bench.tiles.ids import group_key, id_key, usual_spellings, value_key
from bench.tiles.images import decode_all, pixel_hash
from bench.tiles.tables import FAILED_FORMULA, MISSING, heading, tidy

Rows = NDArray[np.int64]
UNLABELLED = -1
STORED = ("origins", "labels", "groups", "splits", "pixels", "slides")


@dataclass(frozen=True, eq=False)
class Manifest:
    """An unknown group, split, slide or value of a column is the empty string."""

    classes: tuple[str, ...]
    origins: NDArray[np.str_]
    labels: NDArray[np.int64]
    groups: NDArray[np.str_]
    splits: NDArray[np.str_]
    pixels: NDArray[np.str_]
    slides: NDArray[np.str_]
    sizes: NDArray[np.int64] | None = None
    """(N, 2): each image's width and height."""
    sketches: Sketches | None = None
    """Tile stores and registrations of version 1 hold neither."""
    columns: Mapping[str, NDArray[np.str_]] = field(default_factory=dict)
    """What else the samples say, by heading. It is never stored, and joins no fingerprint."""

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, rows: Rows | NDArray[np.bool_]) -> Self:
        arrays = {name: getattr(self, name) for name in (*STORED, "sizes", "sketches")}
        taken = {name: values[rows] for name, values in arrays.items() if values is not None}
        return replace(self, **taken, columns={name: values[rows] for name, values in self.columns.items()})

    def column(self, name: str) -> NDArray[np.str_]:
        """One of `columns`, or `group` or `slide`. Known ids hide a column of the same name."""
        key = heading(name)
        if key == "group" and (self.is_grouped or key not in self.columns):
            return _spelt_alike(self.groups.tolist(), group_key)
        if key == "slide" and ((self.slides != "").any() or key not in self.columns):
            return _spelt_alike(self.slides.tolist(), id_key)
        if key not in self.columns:
            raise unknown("column", name, {*self.columns, "group", "slide"})
        return self.columns[key]

    def has_column(self, name: str) -> bool:
        return heading(name) in (*self.columns, "group", "slide") and bool((self.column(name) != "").any())

    def with_columns(self, samples: Sequence[Sample], group_kind: str) -> Self:
        """With the columns of the samples that it was made from, and the hospital wherever it is told."""
        given = {sample.origin: sample.columns for sample in samples}
        rows = [given[origin] for origin in self.origins.tolist()]
        columns = {"slide": self.column("group")} if group_kind == "slide" and self.is_grouped else {}
        for name in dict.fromkeys(name for row in given.values() for name in row):
            columns[heading(name)] = _column(heading(name), [_text(row.get(name)) for row in rows])
        sites = barcode_sites(self.groups.tolist())
        if found := hospital_column(columns, has_barcodes=sites is not None):
            columns[HOSPITAL] = _spelt_alike(columns[found].tolist(), hospital_key)
        elif sites:
            columns[HOSPITAL] = np.array(sites)
        return replace(self, columns=columns)

    @property
    def is_test(self) -> NDArray[np.bool_]:
        return np.asarray(self.splits == "test")

    @property
    def is_grouped(self) -> bool:
        return bool((self.groups != "").all())

    @property
    def side(self) -> int | None:
        """The median short side of the images."""
        return None if self.sizes is None else int(np.median(self.sizes.min(axis=1)))

    @cached_property
    def copies(self) -> Rows:
        """A number for each tile, equal for copies of one picture."""
        if self.sketches is None:
            return np.unique(self.pixels, return_inverse=True)[1]
        return find_copies(self.sketches)

    @cached_property
    def group_numbers(self) -> Rows:
        """From 0 up, in the order of the ids, and equal for all spellings of one id."""
        names, places = np.unique(self.groups, return_inverse=True)
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(group_key(name), len(numbers)) for name in names], int)[places]

    @cached_property
    def slide_numbers(self) -> Rows:
        """From 0 up. Where slides are not known, each group counts as one."""
        slides = np.unique(self.column("slide"), return_inverse=True)[1]
        return np.unique(self.group_numbers * len(self) + slides, return_inverse=True)[1]

    def label_of_each(self, numbers: Rows) -> NDArray[np.int64] | None:
        """By number, the one label of the rows that have it. `None` if some rows of one number disagree."""
        labels, known = np.full(numbers.max() + 1, UNLABELLED), self.labels != UNLABELLED
        labels[numbers[known]] = self.labels[known]
        return labels if np.array_equal(labels[numbers[known]], self.labels[known]) else None

    @cached_property
    def fingerprint(self) -> str:
        """Of all that can move a score, which names of files and slides cannot."""
        table = self.to_json()
        facts: dict[str, object] = {name: table[name] for name in table.keys() - {"origins", "slides"}}
        if self.sizes is not None and (self.sizes[:, 0] != self.sizes[:, 1]).any():
            facts["shape"] = "central square"  # older stores and records squashed such images
        return digest(facts)

    def to_json(self, *, measured: bool = False) -> dict[str, Any]:
        table = {"classes": list(self.classes)} | {name: getattr(self, name).tolist() for name in STORED}
        if not measured or self.sizes is None or self.sketches is None:
            return table
        return table | {"sizes": self.sizes.tolist(), "sketches": b64encode(self.sketches.tobytes()).decode()}

    @classmethod
    def from_json(cls, table: Mapping[str, Any]) -> Self:
        arrays: dict[str, Any] = {name: np.array(table[name]) for name in STORED}
        manifest = cls(tuple(table["classes"]), **arrays)
        if "sketches" not in table:
            return manifest
        sketches = np.frombuffer(b64decode(table["sketches"]), np.uint8).reshape(len(manifest), SKETCH_BYTES)
        return replace(manifest, sizes=np.array(table["sizes"]), sketches=sketches)


@dataclass(frozen=True, eq=False)
class Subset:
    """Some rows of a store."""

    manifest: Manifest
    rows: Rows
    notes: tuple[str, ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        return self.manifest.take(self.rows).fingerprint


def members_of(numbers: Rows) -> list[Rows]:
    """For each number that occurs, in their order, the rows that have it."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def scan(dataset: type[Dataset], samples: Sequence[Sample]) -> Manifest:
    """Decodes every sample. Rows are ordered by content, so no score depends on how files are named."""
    _check(dataset, samples)
    hashes, sizes, sketches = zip(*decode_all(f"Checking {dataset.name}", samples, _measured), strict=True)
    numbers = {name: number for number, name in enumerate(dataset.info.classes)}
    manifest = Manifest(
        classes=dataset.info.classes,
        origins=np.array([sample.origin for sample in samples]),
        labels=np.array(
            [UNLABELLED if sample.label is None else numbers[sample.label] for sample in samples]
        ),
        groups=np.array([_text(sample.group) for sample in samples]),
        splits=np.array(_splits(samples)),
        pixels=np.array(hashes),
        slides=np.array([_text(sample.slide) for sample in samples]),
        sizes=np.array(sizes),
        sketches=np.frombuffer(b"".join(sketches), np.uint8).reshape(-1, SKETCH_BYTES),
    )
    return manifest.take(np.lexsort((manifest.labels, manifest.groups, manifest.splits, manifest.pixels)))


def _column(name: str, cells: list[str]) -> NDArray[np.str_]:
    missing = {cell for cell in set(cells) if MISSING.fullmatch(tidy(cell)) or FAILED_FORMULA.fullmatch(cell)}
    key = {"patient": group_key, "slide": id_key}.get(kind_of(name) or "", value_key)
    return _spelt_alike(["" if cell in missing else cell for cell in cells], key)


def _spelt_alike(values: list[str], key: Callable[[str], Hashable]) -> NDArray[np.str_]:
    spelling = usual_spellings(values, key)
    return np.array([spelling[value] for value in values], str)


def _measured(image: Image.Image) -> tuple[str, tuple[int, int], bytes]:
    return pixel_hash(image), image.size, sketch(image)


def _splits(samples: Sequence[Sample]) -> list[str]:
    return with_test_part([_text(sample.split) for sample in samples])


def with_test_part(splits: list[str]) -> list[str]:
    """A split into train and val alone is kept too: val is then the test part."""
    if "train" in splits and "test" not in splits:
        return ["test" if split == "val" else split for split in splits]
    return splits


def _text(value: str | None) -> str:
    return "" if value is None else str(value)


def _check(dataset: type[Dataset], samples: Sequence[Sample]) -> None:
    name, kind = dataset.name, dataset.info.group_kind
    if repeated := [origin for origin, n in Counter(sample.origin for sample in samples).items() if n > 1]:
        raise BenchError(f"{name} lists {some(repeated)} more than once. Give each sample its own origin.")
    if strange := {sample.label for sample in samples} - {None, *dataset.info.classes}:
        raise BenchError(
            f"{name} has the labels {some(sorted(map(repr, strange)))}. Add them to its classes."
        )
    if splits := {sample.split for sample in samples} - {None, *get_args(Part)}:
        raise BenchError(f"{name} has the splits {some(sorted(map(repr, splits)))}. Use train, val or test.")
    ungrouped = [sample.origin for sample in samples if not _text(sample.group)]
    if 0 < len(ungrouped) < len(samples):
        raise BenchError(
            f"{name} gives no {kind} for {some(ungrouped)}. Give one for all samples or for none."
        )
    placed = {(_text(sample.group), split) for sample, split in zip(samples, _splits(samples), strict=True)}
    trained = {group_key(group) for group, split in placed if group and split != "test"}
    if leaking := {group for group, split in placed if split == "test" and group_key(group) in trained}:
        raise BenchError(
            f"{name} has tiles of {kind} {some(sorted(leaking))} in both its test and its training part. "
            f"Put each {kind} on one side. For data of your own, --split none makes random splits instead, "
            "and --group says where the true ids are."
        )
