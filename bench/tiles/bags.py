"""Slides as bags of tiles, with one label each and a size that does not tell it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bench.cache import digest
from bench.errors import Skipped
from bench.tiles.custom.tables import SLIDE_LABEL
from bench.tiles.manifest import UNLABELLED, Manifest, Rows, members_of


def labelled_by_slide(tiles: Manifest, name: str) -> Manifest:
    """The tiles of the labelled slides, each with its slide's label."""
    if not tiles.is_grouped:
        raise Skipped(f"{name} has no slide or patient ids, and so no bags of tiles.")
    if tiles.has_column(SLIDE_LABEL):
        values = tiles.column(SLIDE_LABEL)
        classes = np.unique(values[values != ""])
        labels = np.where(values == "", UNLABELLED, np.searchsorted(classes, values))
        tiles = replace(tiles, classes=tuple(classes.tolist()), labels=labels)
    if (of_slides := tiles.label_of_each(tiles.slide_numbers)) is None:
        raise Skipped(
            f"A slide of {name} has tiles of several classes. Give each slide's own label in a column "
            f"{SLIDE_LABEL}, or in the table of --patients."
        )
    labels = of_slides[tiles.slide_numbers]
    if len(np.unique(labels[labels != UNLABELLED])) < 2:
        raise Skipped(f"The slides of {name} are not of two or more classes.")
    return replace(tiles, labels=labels).take(labels != UNLABELLED)


def without_shared_copies(tiles: Manifest) -> Manifest:
    """A picture stays with one patient, so that a slide which is filed twice counts once."""
    owners = np.full(tiles.copies.max() + 1, len(tiles))
    np.minimum.at(owners, tiles.copies, tiles.group_numbers)
    return tiles.take(owners[tiles.copies] == tiles.group_numbers)


def bags_of(tiles: Manifest) -> tuple[Manifest, list[Rows]]:
    """A manifest with a row for each slide, which is that of its first tile, and the rows of its bag.

    Tiles stand in the order of their hashes, so the first of a slide are a random draw.
    """
    slides = sorted(members_of(tiles.slide_numbers), key=lambda rows: rows[0])
    first = tiles.take(np.array([rows[0] for rows in slides]))
    sizes = matched_sizes(np.array(list(map(len, slides))), first.labels)
    bags = [rows[:size] for rows, size in zip(slides, sizes, strict=True)]
    contents = np.array([digest(tiles.pixels[rows].tolist()) for rows in bags])
    return replace(first, pixels=contents, sketches=None), bags


def matched_sizes(sizes: NDArray[np.int64], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each bag is cut to the least that any class has at its quantile, which gives all the same sizes.

    Both a mean and an attention can tell how many tiles they were given. Cutting every bag to the smallest
    would hide that too, and would let one tiny biopsy throw a cohort's tiles away.
    """
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    matched = sizes.copy()
    for members in classes:
        ranked = members[np.argsort(sizes[members], kind="stable")]
        quantiles = (np.arange(len(ranked)) + 0.5) / len(ranked)
        of_classes = [np.quantile(sizes[others], quantiles, method="inverted_cdf") for others in classes]
        matched[ranked] = np.min(of_classes, axis=0)
    return matched
