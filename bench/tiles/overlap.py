"""Finding tiles that must not be trained on."""

import numpy as np
from numpy.typing import NDArray

from bench.tiles.manifest import Manifest
from bench.tiles.tables import tidy


def copies_of_test(manifest: Manifest) -> NDArray[np.bool_]:
    """Training tiles that have the pixels of one of the same dataset's test tiles."""
    return ~manifest.is_test & np.isin(manifest.pixels, manifest.pixels[manifest.is_test])


def touches_test(source: Manifest, target: Manifest, *, same_cohort: bool) -> NDArray[np.bool_]:
    """Source tiles that share their pixels, or within a cohort an id, with a test tile of the target.

    Without a fixed test part, any tile of the target may be drawn for testing.
    """
    tested = target.take(target.is_test) if target.is_test.any() else target
    touching = np.isin(source.pixels, tested.pixels)
    if same_cohort and source.is_grouped and target.is_grouped:
        theirs = {tidy(name).casefold() for name in {*tested.groups, *tested.slides}} - {""}
        shared = [name for name in {*source.groups, *source.slides} if tidy(name).casefold() in theirs]
        groups = source.groups[np.isin(source.groups, shared) | np.isin(source.slides, shared)]
        touching |= np.isin(source.groups, groups)
    return touching
