"""What `bench data info` reports."""

from collections import Counter

import numpy as np

from bench.interfaces.dataset import Dataset, DatasetInfo
from bench.interfaces.settings import Settings
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from bench.tiles.manifest import UNLABELLED, Manifest
from bench.tiles.overlap import copies_of_test


class DatasetSummary(Settings):
    name: str
    tiles: int
    classes: dict[str, int]
    unlabelled: int
    splits: dict[str, int]
    classes_by_split: dict[str, dict[str, int]]
    groups: int | None
    columns: dict[str, int]
    """Its other columns, each with the number of different values."""
    duplicates: int
    """Tiles that are copies of another, also flipped, turned or saved again."""
    duplicates_across_splits: int
    """Pictures that occur in more than one split."""
    copies_of_test_tiles: int
    """Training tiles that are copies of a test tile. Runs leave them out."""
    sizes: dict[str, dict[str, int]]
    """By class, with "" for no label: how many images have each WIDTHxHEIGHT, the commonest first."""
    question: str | None
    """What has to be said about its ids before it is scored, or pretrained on beside a related target."""
    fingerprint: str
    caveats: tuple[str, ...]
    info: DatasetInfo


def describe_dataset(name: str | type[Dataset]) -> DatasetSummary:
    opened = open_dataset(DATASETS.get(name))
    manifest = opened.manifest
    parts = {
        split or "unassigned": manifest.labels[manifest.splits == split]
        for split in ("train", "val", "test", "")
        if split in manifest.splits
    }
    numbered = list(enumerate(manifest.classes))
    splits_of_picture = Counter(copy for copy, _ in set(zip(manifest.copies, manifest.splits, strict=True)))
    return DatasetSummary(
        name=opened.dataset.name,
        tiles=len(manifest),
        classes={label: int((manifest.labels == number).sum()) for number, label in numbered},
        unlabelled=int((manifest.labels == UNLABELLED).sum()),
        splits={split: len(labels) for split, labels in parts.items()},
        classes_by_split={
            split: {label: int((labels == number).sum()) for number, label in numbered}
            for split, labels in parts.items()
        },
        groups=len(np.unique(manifest.group_numbers)) if manifest.is_grouped else None,
        columns={name: len(set(manifest.column(name).tolist()) - {""}) for name in manifest.columns},
        duplicates=len(manifest) - len(splits_of_picture),
        duplicates_across_splits=sum(count > 1 for count in splits_of_picture.values()),
        copies_of_test_tiles=int(copies_of_test(manifest).sum()),
        sizes=_sizes(manifest),
        question=opened.question,
        fingerprint=manifest.fingerprint,
        caveats=opened.caveats,
        info=opened.dataset.info,
    )


def _sizes(manifest: Manifest) -> dict[str, dict[str, int]]:
    if manifest.sizes is None:
        return {}
    sizes = {}
    for number in np.unique(manifest.labels):
        counts = Counter(map(tuple, manifest.sizes[manifest.labels == number].tolist()))
        label = "" if number == UNLABELLED else manifest.classes[number]
        sizes[label] = {f"{width}x{height}": count for (width, height), count in counts.most_common()}
    return sizes
