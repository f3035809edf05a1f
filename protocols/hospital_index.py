"""PathoROB's robustness index (Kömen et al., arXiv:2507.17845), for data of any balance."""

from collections.abc import Iterable, Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from bench.evaluation.estimate import Effects, Estimate
from bench.results.record import Robustness
from bench.tiles.manifest import Rows, members_of

MOST_BLOCKS, MOST_IN_A_CELL = 1000, 5000
QUERIES_AT_ONCE = 512


class Tiles(NamedTuple):
    """Numbers for each. An unknown hospital is -1."""

    labels: Rows
    hospitals: Rows
    patients: Rows


class Neighbours(NamedTuple):
    """Each query's k nearest tiles of other patients. The first three have a column for each neighbour."""

    places: Rows
    same_class: NDArray[np.bool_]
    """PathoROB's SO: the same class in another hospital."""
    same_hospital: NDArray[np.bool_]
    """OS: another class in the same hospital."""
    same_class_by_chance: NDArray[np.float64]
    same_hospital_by_chance: NDArray[np.float64]
    voted_right: NDArray[np.float64]


def robustness(
    tiles: Tiles, rows: Rows, views: Iterable[tuple[Tensor, Rows]], k: int, seed: int
) -> Robustness | None:
    """Of `rows`. Each view has features of all tiles, and the rows that are queries in them."""
    if not (drawn := list(blocks(tiles, rows, k, seed))):
        return None
    hits, pairs = np.zeros((2, tiles.patients.max() + 1))
    by_class, by_hospital, votes = 0.0, 0.0, []
    for features, queries in views:
        for block in drawn:
            asked = np.flatnonzero(np.isin(block, queries))
            within = Tiles(*(numbers[block] for numbers in tiles))
            for start in range(0, len(asked), QUERIES_AT_ONCE):
                chunk = asked[start : start + QUERIES_AT_ONCE]
                found = neighbours(features[block], within, chunk, k)
                # A pair counts for both of its patients, since other patients would be other neighbours too.
                for ends in np.broadcast_arrays(chunk[:, None], found.places):
                    np.add.at(hits, within.patients[ends], found.same_class)
                    np.add.at(pairs, within.patients[ends], found.same_class | found.same_hospital)
                by_class += found.same_class_by_chance.sum()
                by_hospital += found.same_hospital_by_chance.sum()
                votes.append(found.voted_right)
    estimate = _jackknife(hits, pairs)
    return Robustness(
        index=hits.sum() / pairs.sum() if pairs.any() else None,
        margin=estimate.margin if estimate else None,
        freedom=estimate.freedom if estimate else None,
        chance=by_class / (by_class + by_hospital),
        knn=np.concatenate(votes).mean(),
        k=k,
        blocks=len(drawn),
    )


def blocks(tiles: Tiles, rows: Rows, k: int, seed: int) -> Iterator[Rows]:
    """Two classes in two hospitals, with as many tiles in each of the four cells.

    Without that balance the index would measure how the classes lie in the hospitals, and not the encoder.
    A cell needs k tiles, and two patients.
    """
    random, cells = np.random.default_rng(seed), {}
    rows = random.permutation(rows[tiles.hospitals[rows] >= 0])
    for members in members_of(tiles.hospitals[rows] * (tiles.labels.max() + 1) + tiles.labels[rows]):
        cell = rows[members]
        if len(cell) >= k and len(np.unique(tiles.patients[cell])) > 1:
            cells[tiles.hospitals[cell[0]], tiles.labels[cell[0]]] = _in_turn(cell, tiles.patients[cell])
    hospitals, labels = (sorted({cell[part] for cell in cells}) for part in (0, 1))
    crossed = (
        list(product(*pairs)) for pairs in product(combinations(hospitals, 2), combinations(labels, 2))
    )
    whole = [four for four in crossed if all(cell in cells for cell in four)]
    for number in random.permutation(len(whole))[:MOST_BLOCKS]:
        size = min(MOST_IN_A_CELL, *(len(cells[cell]) for cell in whole[number]))
        yield random.permutation(np.concatenate([cells[cell][:size] for cell in whole[number]]))


def neighbours(features: Tensor, tiles: Tiles, queries: Rows, k: int) -> Neighbours:
    unit = F.normalize(
        features.double(), dim=1
    )  # not centred, so an untrained network's cosines are all near 1
    same_class, same_hospital, same_patient = (torch.from_numpy(n[queries, None] == n) for n in tiles)
    cosines = (unit[queries] @ unit.T).masked_fill(same_patient, -torch.inf)
    places = cosines.topk(min(k, len(unit))).indices
    is_near = ~same_patient.gather(1, places)
    count, kinds = is_near.sum(dim=1), (same_class & ~same_hospital, same_hospital & ~same_class)
    found = [kind.gather(1, places) & is_near for kind in kinds]
    expected = [count * (kind & ~same_patient).sum(dim=1) / (~same_patient).sum(dim=1) for kind in kinds]
    lead = 2 * (same_class.gather(1, places) & is_near).sum(dim=1) - count
    each = (part.double() for part in (*expected, (lead.sign() + 1) / 2))
    return Neighbours(*(part.numpy() for part in (places, *found, *each)))


def _in_turn(rows: Rows, patients: Rows) -> Rows:
    """Each patient's first tile, then each one's second, so that any start has them evenly."""
    turn = np.zeros(len(rows), np.int64)
    for members in members_of(patients):
        turn[members] = np.arange(len(members))
    return rows[np.argsort(turn, kind="stable")]


def _jackknife(hits: NDArray[np.float64], pairs: NDArray[np.float64]) -> Estimate | None:
    """Leaves out each patient with all its pairs. The counts are by patient, and so hold each pair twice.

    `None` if nothing shows how the index varies: all pairs are of one kind, or share a patient.
    """
    hits, pairs = hits[pairs > 0], pairs[pairs > 0]
    all_hits, all_pairs = hits.sum() / 2, pairs.sum() / 2
    if all_hits in (0, all_pairs) or pairs.max() == all_pairs:
        return None
    index, without = all_hits / all_pairs, (all_hits - hits) / (all_pairs - pairs)
    effects = (index - without) * np.sqrt(1 - 1 / len(pairs))
    return Effects(index, {"": effects}, {"": pairs}, {"": np.zeros(1)}).estimate()
