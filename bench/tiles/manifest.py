"""One row per tile: where it came from, its label, group, split and pixel hash."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from bench.cache import digest
from bench.errors import BenchError, some
from bench.interfaces.dataset import Dataset, Sample, Split
from bench.tiles.images import decode_all, pixel_hash

Rows = NDArray[np.int64]
UNLABELLED = -1
COLUMNS = ("origins", "labels", "groups", "splits", "pixels", "slides")


@dataclass(frozen=True, eq=False)
class Manifest:
    """An unknown group, split or slide is the empty string."""

    classes: tuple[str, ...]
    origins: NDArray[np.str_]
    labels: NDArray[np.int64]
    groups: NDArray[np.str_]
    splits: NDArray[np.str_]
    pixels: NDArray[np.str_]
    slides: NDArray[np.str_]

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, rows: Rows | NDArray[np.bool_]) -> Self:
        return replace(self, **{column: getattr(self, column)[rows] for column in COLUMNS})

    @property
    def is_test(self) -> NDArray[np.bool_]:
        return np.asarray(self.splits == "test")

    @property
    def is_grouped(self) -> bool:
        return bool((self.groups != "").all())

    @cached_property
    def fingerprint(self) -> str:
        """Of all that can move a score, which names of files and slides cannot."""
        table = self.to_json()
        return digest({name: table[name] for name in table.keys() - {"origins", "slides"}})

    def to_json(self) -> dict[str, list[Any]]:
        return {"classes": list(self.classes)} | {name: getattr(self, name).tolist() for name in COLUMNS}

    @classmethod
    def from_json(cls, table: Mapping[str, Sequence[Any]]) -> Self:
        return cls(tuple(table["classes"]), **{name: np.array(table[name]) for name in COLUMNS})


def scan(dataset: type[Dataset], samples: Sequence[Sample]) -> Manifest:
    """Decodes every sample. Rows are ordered by content, so no score depends on how files are named."""
    _check(dataset, samples)
    numbers = {name: number for number, name in enumerate(dataset.info.classes)}
    manifest = Manifest(
        classes=dataset.info.classes,
        origins=np.array([sample.origin for sample in samples]),
        labels=np.array(
            [UNLABELLED if sample.label is None else numbers[sample.label] for sample in samples]
        ),
        groups=np.array([_text(sample.group) for sample in samples]),
        splits=np.array([_text(sample.split) for sample in samples]),
        pixels=np.array(list(decode_all(f"Checking {dataset.name}", samples, pixel_hash))),
        slides=np.array([_text(sample.slide) for sample in samples]),
    )
    return manifest.take(np.lexsort((manifest.labels, manifest.groups, manifest.splits, manifest.pixels)))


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
    if splits := {sample.split for sample in samples} - {None, *get_args(Split)}:
        raise BenchError(f"{name} has the splits {some(sorted(map(repr, splits)))}. Use train, val or test.")
    ungrouped = [sample.origin for sample in samples if not _text(sample.group)]
    if 0 < len(ungrouped) < len(samples):
        raise BenchError(
            f"{name} gives no {kind} for {some(ungrouped)}. Give one for all samples or for none."
        )
    test = {_text(sample.group) for sample in samples if sample.split == "test"}
    if leaking := test & {_text(sample.group) for sample in samples if sample.split != "test"} - {""}:
        raise BenchError(
            f"{name} has tiles of {kind} {some(sorted(leaking))} in both its test and its training part. "
            f"Put each {kind} on one side."
        )
