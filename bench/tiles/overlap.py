"""Finding tiles that must not be trained on."""

import numpy as np
from numpy.typing import NDArray

from bench.errors import BenchError
from bench.tiles.catalogue import OpenedDataset
from bench.tiles.copies import find_copies
from bench.tiles.custom.dataset import CustomDataset
from bench.tiles.custom.possible_ids import named_after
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


def require_comparable_ids(source: OpenedDataset, target: OpenedDataset) -> None:
    """Or the source could hold other tiles of a test patient, under an id that nothing matches."""
    ours, theirs = source.dataset, target.dataset
    if ours.name == theirs.name or ours.info.cohort is None or ours.info.cohort != theirs.info.cohort:
        return
    risk = f"{ours.name} may hold test patients of {theirs.name}"
    otherwise = "If the two have no patient in common, add one of them with another --cohort."
    for side, other in ((source, target), (target, source)):
        name = side.dataset.name
        if not issubclass(side.dataset, CustomDataset) or not (other.manifest.is_grouped or other.question):
            continue
        if side.question:
            raise BenchError(f"{risk}, and the ids of {name} are unsure. {side.question}\n{otherwise}")
        if not side.manifest.is_grouped and not side.dataset.description.options.group:
            ids = {*other.manifest.groups.tolist(), *other.manifest.slides.tolist()}
            if proposal := named_after(ids, side.manifest.origins.tolist()):
                raise BenchError(
                    f"{risk}: the names in {name} hold ids of {other.dataset.name}. "
                    f"Add {name} again with {proposal}. {otherwise}"
                )
        elif side.manifest.is_grouped and other.manifest.is_grouped and _lacks_patients(side, other):
            raise BenchError(
                f"{risk}: {other.dataset.name} knows its patients, and {name} only its slides. "
                f"Add {name} again with --patients FILE, or a --group that finds them. {otherwise}"
            )


def _lacks_patients(side: OpenedDataset, other: OpenedDataset) -> bool:
    if other.dataset.info.group_kind != "patient" or all(map(patient_in, set(other.manifest.groups))):
        return False  # a slide of theirs would have a barcode
    kind, ids = side.dataset.info.group_kind, set(side.manifest.groups)
    if kind == "group" and not shared_ids(ids, set(other.manifest.groups)):
        return bool(shared_ids(ids, set(other.manifest.slides)))
    return kind in ("slide", "specimen")
