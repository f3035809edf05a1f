"""A run's sources and targets: split, capped, stored, and cleared of overlap."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, cached_property, partial
from typing import Self

import numpy as np

from bench.cache import digest
from bench.engine.plan import Plan
from bench.engine.staining import normalised
from bench.errors import BenchError
from bench.interfaces.dataset import Dataset, DatasetInfo
from bench.tiles.catalogue import Holding, open_dataset, require_added
from bench.tiles.manifest import Manifest, Rows
from bench.tiles.overlap import copies_of_test, touches_test
from bench.tiles.splits import Draw, capped, monte_carlo, with_fixed_test
from bench.tiles.store import TileStore, tile_store
from bench.training.hardware import Hardware


@dataclass(frozen=True, eq=False)
class Tiles:
    """A dataset as the suite uses it."""

    name: str
    info: DatasetInfo
    manifest: Manifest
    store: TileStore
    notes: tuple[str, ...]
    """What a reader of scores on it should know."""
    _: KW_ONLY
    plain: TileStore
    """`store` without stain normalisation."""
    store_at: Callable[[int], TileStore]
    """The plain store at another size."""
    stain: str | None = None
    stain_notes: tuple[str, ...] = ()

    def resized(self, side: int, hardware: Hardware) -> Self:
        """The same tiles, read again from their images."""
        return replace(self, plain=self.store_at(side)).stained(self.stain, hardware)

    def stained(self, stain: str | None, hardware: Hardware) -> Self:
        if stain is None:
            return replace(self, store=self.plain, stain=None, stain_notes=())
        store, unchanged = normalised(self.plain, stain, hardware, self.name)
        store = replace(store, manifest=self.manifest)  # copies are found before normalisation
        told = (
            f"{self.name}: stain-normalised ({stain}), but for {unchanged:,} tiles too empty or flat for it."
        )
        return replace(self, store=store, stain=stain, stain_notes=(told,))


@dataclass(frozen=True, eq=False)
class Source(Tiles):
    rows: Rows
    """The pretraining tiles."""

    @cached_property
    def fingerprint(self) -> str:
        return self.store.manifest.take(self.rows).fingerprint


@dataclass(frozen=True, eq=False)
class Target(Tiles):
    draws: tuple[Draw, ...]

    @cached_property
    def tested(self) -> Rows:
        """The rows that some repeat tests on."""
        return np.unique(np.concatenate([draw.test for draw in self.draws]))

    @cached_property
    def fingerprint(self) -> str:
        """Covers the draws, so equal fingerprints mean the same tiles on the same sides."""
        return digest([self.store.manifest.fingerprint, fingerprint_of(self.draws)])


def fingerprint_of(draws: Sequence[Draw]) -> str:
    return digest([[rows.tolist() for rows in (draw.fit, draw.validation, draw.test)] for draw in draws])


def prepare_data(plan: Plan, hardware: Hardware) -> tuple[tuple[Source, ...], tuple[Target, ...]]:
    require_added(dict.fromkeys((*plan.sources, *plan.targets)))
    data = Data(plan, hardware)
    targets = tuple(map(data.target, plan.targets))
    return tuple(map(data.source, plan.sources)), targets


class Data:
    """Opens and stores each dataset once, when it is first needed."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        self.plan, self.hardware = plan, hardware
        self._holding: Callable[..., Holding] = cache(open_dataset)
        self._whole: Callable[..., Manifest] = cache(self._split)
        self._tiles: Callable[..., Tiles] = cache(self._store)

    def source(self, dataset: type[Dataset]) -> Source:
        # Overlap is judged before any cap, which must not decide whether a leak is seen.
        tested = {target: self._whole(target) for target in self.plan.targets}
        return _source(self._tiles(dataset), tested).stained(self.plan.suite.stain, self.hardware)

    def target(self, dataset: type[Dataset]) -> Target:
        return _target(self._tiles(dataset), self.plan).stained(self.plan.suite.stain, self.hardware)

    def _split(self, dataset: type[Dataset]) -> Manifest:
        manifest, suite = self._holding(dataset).manifest, self.plan.suite
        return with_fixed_test(manifest, suite.split_seed) if dataset.name in suite.sources else manifest

    def _store(self, dataset: type[Dataset]) -> Tiles:
        return _stored(self._holding(dataset), self._whole(dataset), self.plan)


def _stored(holding: Holding, whole: Manifest, plan: Plan) -> Tiles:
    name, suite, notes = holding.dataset.name, plan.suite, list(holding.caveats)
    copies = copies_of_test(whole)
    if copies.any():
        notes.append(f"{name}: {copies.sum():,} training tiles are copies of test tiles and were left out.")
    clean = whole.take(~copies)
    used = capped(clean, suite.max_training_tiles, suite.max_test_tiles, suite.split_seed)
    if len(used) < len(clean):
        notes.append(f"{name}: the suite uses a seeded draw of {len(used):,} of its {len(clean):,} tiles.")
    if not len(used):
        raise BenchError(f"{name} has no tiles to use. Add it again from a folder that has some.")
    store_at = cache(partial(tile_store, holding, used))
    store = store_at(suite.tile_size)
    return Tiles(name, holding.dataset.info, used, store, tuple(notes), plain=store, store_at=store_at)


def _target(tiles: Tiles, plan: Plan) -> Target:
    name, manifest, notes = tiles.name, tiles.store.manifest, list(tiles.notes)
    draws = monte_carlo(name, manifest, plan.suite.repeats, plan.suite.split_seed)
    if manifest.is_test.any():
        notes.append(
            f"{name}: all repeats share one test set of {len(draws[0].test):,} tiles, "
            "so the deviation reflects only the choice of fit and validation tiles."
        )
    if (different := len({draw.key for draw in draws})) < len(draws):
        notes.append(
            f"{name}: its groups allow only {different} different splits, so some repeats are equal."
        )
    if not manifest.is_grouped:
        notes.append(
            f"{name}: no patient or slide ids are known, so drawn splits are by tile and may share slides."
        )
    for part, rows, consequence in [
        ("test", [draw.test for draw in draws], "averages over classes leave it out"),
        ("fit", [draw.fit for draw in draws], "it is never predicted"),
    ]:
        for number, label in enumerate(manifest.classes):
            if lacking := sum(number not in manifest.labels[side] for side in rows):
                notes.append(
                    f"{name}: {label} has no {part} tile in {lacking} of {len(draws)} repeats; {consequence}."
                )
    if lacking := sum(not len(draw.validation) for draw in draws):
        notes.append(
            f"{name}: {lacking} of {len(draws)} repeats can spare no validation part "
            "and use the middle C, the middle k or the last epoch."
        )
    return Target(
        name,
        tiles.info,
        tiles.manifest,
        tiles.store,
        tuple(notes),
        draws,
        plain=tiles.plain,
        store_at=tiles.store_at,
    )


def _source(tiles: Tiles, tested: dict[type[Dataset], Manifest]) -> Source:
    name, manifest, notes = tiles.name, tiles.manifest, list(tiles.notes)
    usable = ~manifest.is_test
    for target, theirs in tested.items():
        if target.name == name:
            continue  # its own test part is set aside, with the copies of it
        same_cohort = tiles.info.cohort is not None and tiles.info.cohort == target.info.cohort
        touching = usable & touches_test(manifest, theirs, same_cohort=same_cohort)
        if touching.any():
            notes.append(
                f"{name}: {touching.sum():,} tiles overlap test tiles of {target.name} "
                "and were not pretrained on."
            )
        if same_cohort and not (manifest.is_grouped and theirs.is_grouped):
            notes.append(
                f"{name} and {target.name} may share patients or slides; "
                "without ids, only pixels were compared."
            )
        elif same_cohort and tiles.info.group_kind != target.info.group_kind:
            notes.append(
                f"{name} is grouped by {tiles.info.group_kind} and {target.name} by "
                f"{target.info.group_kind}. Only equal ids were matched, so other slides of a test patient "
                "may have been pretrained on."
            )
        usable &= ~touching
    if usable.sum() < 2:
        names = ", ".join(dict.fromkeys([name, *(target.name for target in tested)]))
        raise BenchError(
            f"{name} cannot be a source: {usable.sum()} of its tiles remain once the test tiles of "
            f"{names} and their patients or slides are set aside. Any tile of a target may be tested on, "
            "unless it has a test split or is also a --source. Give it one, or choose another source."
        )
    return Source(
        name,
        tiles.info,
        manifest,
        tiles.store,
        tuple(notes),
        np.flatnonzero(usable),
        plain=tiles.plain,
        store_at=tiles.store_at,
    )
