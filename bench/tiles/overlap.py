"""Finding tiles that must not be trained on."""

import numpy as np
from numpy.typing import NDArray

from bench.tiles.copies import find_copies
from bench.tiles.ids import patient_in, shared_ids
from bench.tiles.manifest import Manifest


def copies_of_test(manifest: Manifest) -> NDArray[np.bool_]:
    """Training tiles that are copies of one of the same dataset's test tiles."""
    if not manifest.is_test.any():
        return manifest.is_test
    return ~manifest.is_test & np.isin(manifest.copies, manifest.copies[manifest.is_test])


def tested_part(target: Manifest) -> Manifest:
    """Without a fixed test part, any tile of the target may be tested on."""
    return target.take(target.is_test) if target.is_test.any() else target


def copies_among(ours: Manifest, theirs: Manifest) -> NDArray[np.bool_]:
    """Those of `ours` that are copies of one of `theirs`."""
    if ours.sketches is None or theirs.sketches is None:
        return np.isin(ours.pixels, theirs.pixels)
    copies = find_copies(np.concatenate([ours.sketches, theirs.sketches]))
    return np.isin(copies[: len(ours)], copies[len(ours) :])


def touches_test(source: Manifest, target: Manifest, *, same_cohort: bool) -> NDArray[np.bool_]:
    """Source tiles that are copies of a test tile of the target, or of its patients or slides."""
    tested = tested_part(target)
    touching = copies_among(source, tested)
    if source.is_grouped and target.is_grouped:
        theirs = {*tested.groups, *tested.slides}
        if not same_cohort:  # a barcode means the same everywhere
            theirs = set(filter(patient_in, theirs))
        shared = list(shared_ids({*source.groups, *source.slides}, theirs))
        groups = source.group_numbers[np.isin(source.groups, shared) | np.isin(source.slides, shared)]
        touching |= np.isin(source.group_numbers, groups)
    return touching
