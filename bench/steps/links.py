"""What ties a target's tiles to the patients or slides of its cohort, without naming any."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bench.engine.step import Context, Node
from bench.errors import BenchError
from bench.steps.data import Select
from bench.tiles.ids import group_key
from bench.tiles.manifest import Manifest, Rows


@dataclass(frozen=True)
class Links(Node[dict[str, Rows]]):
    """By the fingerprint of its dataset and of each relative: the group there of each tile, or -1.

    Fingerprints and numbers are those of the whole dataset, which no suite and no test design changes.
    """

    tiles: Select
    relatives: tuple[Select, ...]

    def compute(self, context: Context) -> dict[str, Rows]:
        selection, links = context.get(self.tiles), {}
        ours, whole = selection.manifest, selection.opened.manifest
        for relative in self.relatives:
            with suppress(BenchError):  # one that does not open knows no more than one that is absent
                theirs = context.get(relative).opened.manifest
                links[theirs.fingerprint] = _groups_in(theirs, ours)
        links[whole.fingerprint] = _numbers(whole)[selection.rows_in_dataset]
        return {dataset: groups for dataset, groups in sorted(links.items()) if (groups >= 0).any()}


def _numbers(manifest: Manifest) -> Rows:
    return manifest.group_numbers if manifest.is_grouped else np.arange(len(manifest))


def _groups_in(theirs: Manifest, ours: Manifest) -> Rows:
    """The group with the same id, else that of the same pixels."""
    numbers, found = _numbers(theirs).tolist(), np.full(len(ours), -1)
    # A picture that occurs twice, such as a blank one, could be of any slide.
    by_pixels = {pixels: numbers[row] for pixels, row in _single_pictures(theirs).items()}
    for pixels, row in _single_pictures(ours).items():
        found[row] = by_pixels.get(pixels, -1)
    if not (ours.is_grouped and theirs.is_grouped):
        return found
    named = dict(zip(theirs.groups.tolist(), numbers, strict=True))
    by_id = {group_key(name): number for name, number in named.items()}
    names, places = np.unique(ours.groups, return_inverse=True)
    same = np.array([by_id.get(group_key(name), -1) for name in names.tolist()])[places]
    return np.where(same >= 0, same, found)


def _single_pictures(manifest: Manifest) -> dict[str, int]:
    """The row of each that occurs once."""
    pixels, rows, counts = np.unique(manifest.pixels, return_index=True, return_counts=True)
    return dict(zip(pixels[counts == 1].tolist(), rows[counts == 1].tolist(), strict=True))
