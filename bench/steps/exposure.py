"""Whether weights from elsewhere have met a target's tiles, their copies or their patients."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bench.engine.step import Context, Node
from bench.interfaces.method import Seen
from bench.steps.data import SHARED_BY_CHANCE, Select, may_have
from bench.steps.splits import HoldOut, Splits
from bench.tiles.custom.dataset import COHORT
from bench.tiles.manifest import Manifest
from bench.tiles.overlap import touches_test
from bench.weights.exposure import HASH_DIGITS


class Met(NamedTuple):
    any_tile: bool
    test_tiles: bool


@dataclass(frozen=True)
class Exposure(Node[Met]):
    """An export holds no ids, so the patients of its tiles are looked up in the datasets of this machine."""

    seen: Seen
    dataset: Select | None
    """The one that `seen` names, if it is here."""
    target: Select
    splits: Node[Splits]

    def compute(self, context: Context) -> Met:
        splits = context.get(self.splits)
        ours, tested = splits.manifest, splits.tested
        if (selection := context.get(self.target)).unit == "slide":  # a bag's row does not show its pictures
            tested = np.flatnonzero(np.isin(selection.whole.groups, ours.groups[tested]))
            ours = selection.whole
        touched, is_found = np.zeros(len(ours), bool), False
        for holder in dict.fromkeys(filter(None, [self.dataset, self.target])):
            if len(theirs := self._seen_in(holder, context)):
                theirs = replace(theirs, splits=np.full(len(theirs), "test"))
                touched |= touches_test(ours, theirs, same_cohort=holder.shares_cohort_with(self.target))
                is_found = True
                if isinstance(held := self.splits, HoldOut):
                    same_cohort = holder.shares_cohort_with(self.target)
                    touched[tested] |= may_have(theirs, held.column, held.values, same_cohort).any()
        cohort = self.target.dataset.info.cohort
        if not is_found and self.seen.cohort == cohort and cohort not in (None, COHORT):
            return Met(any_tile=True, test_tiles=True)  # nothing here can tell which patients they were
        return Met(touched.mean() > SHARED_BY_CHANCE, touched[tested].mean() > SHARED_BY_CHANCE)

    def _seen_in(self, holder: Select, context: Context) -> Manifest:
        whole = context.get(holder).whole
        if self.seen.tiles is not None:
            return whole.take(np.isin(whole.pixels.astype(f"U{HASH_DIGITS}"), self.seen.tiles))
        return whole.take(~whole.is_test & (holder is self.dataset))
