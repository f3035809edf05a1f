"""Which test tiles are of one patient or slide, within a target and across targets."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from bench.evaluation.predictions import Predictions

MOST_ALONE = 0.1
"""If more of a target's tiles have no known group, its interval counts as one over tiles."""
T = TypeVar("T", str, tuple[str, int])


@dataclass(frozen=True, eq=False)
class Groups:
    cohort: str
    """Equal for targets that share a group. They number their groups alike."""
    count: int
    """Of the whole cohort."""
    numbers: NDArray[np.int64]
    """A tile without a known group is a group of its own."""
    are_tiles: bool


class Grouping:
    """All that some predictions know of their groups. What one of them knows holds for the others too."""

    def __init__(self, tested: Iterable[tuple[str, Predictions]]) -> None:
        """Each with its target's fingerprint."""
        self._tested = list(tested)

    def of(self, target: str, predictions: Predictions) -> Groups:
        """With a number for each prediction."""
        own, groups = self._targets[target]
        return replace(groups, numbers=groups.numbers[np.searchsorted(own, _own_groups(predictions))])

    @cached_property
    def _targets(self) -> dict[str, tuple[NDArray[np.int64], Groups]]:
        """For each, its own groups and what they are in its cohort."""
        own: dict[str, set[int]] = {}
        groups, seen = _Sets[tuple[str, int]](), set()
        for target, predictions in self._tested:
            tiles, first = np.unique(predictions.tile, return_index=True)
            if (known := (target, tiles.tobytes(), *predictions.links)) in seen:
                continue
            seen.add(known)
            ours = _own_groups(predictions)[first].tolist()
            own.setdefault(target, set()).update(ours)
            for dataset, theirs in predictions.links.items():
                for our, their in set(zip(ours, theirs.tolist(), strict=True)):
                    if their >= 0:
                        groups.join((target, our), (dataset, their))

        roots = {target: {our: groups.find((target, our)) for our in sorted(own[target])} for target in own}
        cohorts, holder = _Sets[str](), dict[tuple[str, int], str]()
        for target in roots:
            for root in roots[target].values():
                cohorts.join(target, holder.setdefault(root, target))
        counts, numbers = Counter[str](), {}
        for root, target in sorted(holder.items()):
            numbers[root] = counts[cohort := cohorts.find(target)]
            counts[cohort] += 1

        found, ungrouped = {}, {target for target, said in self._tested if (said.group < 0).any()}
        for target, its in roots.items():
            cohort, shared = (
                cohorts.find(target),
                np.array([numbers[root] for root in its.values()], np.int64),
            )
            alone = int((np.bincount(shared) == 1).sum())
            are_tiles = target in ungrouped and alone > MOST_ALONE * len(shared)
            found[target] = np.array(list(its)), Groups(cohort, counts[cohort], shared, are_tiles)
        return found


def _own_groups(predictions: Predictions) -> NDArray[np.int64]:
    return predictions.tile if (predictions.group < 0).any() else predictions.group


class _Sets(Generic[T]):
    """Union-find. The least member stands for a set, in whichever order it was joined."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, member: T) -> T:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def join(self, a: T, b: T) -> None:
        least, other = sorted([self.find(a), self.find(b)])
        self._parents[other] = least
