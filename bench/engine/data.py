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
from bench.tiles.catalogue import OpenedDataset, open_dataset, require_added
from bench.tiles.custom.dataset import CustomDataset
from bench.tiles.custom.possible_ids import named_after
from bench.tiles.ids import patient_in, shared_ids
from bench.tiles.manifest import Manifest, Rows
from bench.tiles.overlap import copies_of_test, touches_test
from bench.tiles.splits import Split, capped, monte_carlo, with_fixed_test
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
    splits: tuple[Split, ...]

    @cached_property
    def tested(self) -> Rows:
        """The rows that some repeat tests on."""
        return np.unique(np.concatenate([split.test for split in self.splits]))

    @cached_property
    def fingerprint(self) -> str:
        """Covers the splits, so equal fingerprints mean the same tiles on the same sides."""
        return digest([self.store.manifest.fingerprint, fingerprint_of(self.splits)])


def fingerprint_of(splits: Sequence[Split]) -> str:
    return digest(
        [[rows.tolist() for rows in (split.train, split.validation, split.test)] for split in splits]
    )


def prepare_data(plan: Plan, hardware: Hardware) -> tuple[tuple[Source, ...], tuple[Target, ...]]:
    require_added(dict.fromkeys((*plan.sources, *plan.targets)))
    data = Data(plan, hardware)
    targets = tuple(map(data.target, plan.targets))
    return tuple(map(data.source, plan.sources)), targets


class Data:
    """Opens and stores each dataset once, when it is first needed."""

    def __init__(self, plan: Plan, hardware: Hardware, store: Callable[..., TileStore] = tile_store) -> None:
        self.plan, self.hardware, self.store = plan, hardware, store
        self._holding: Callable[..., OpenedDataset] = cache(open_dataset)
        self._whole: Callable[..., Manifest] = cache(self._split)
        self._tiles: Callable[..., Tiles] = cache(self._store)

    def source(self, dataset: type[Dataset]) -> Source:
        # Overlap is judged before any cap, which must not decide whether a leak is seen.
        tested = {target: self._whole(target) for target in self.plan.targets}
        for target in self.plan.targets:
            _require_comparable_ids(self._holding(dataset), self._holding(target))
        return _source(self._tiles(dataset), tested).stained(self.plan.suite.stain, self.hardware)

    def target(self, dataset: type[Dataset]) -> Target:
        if (opened := self._holding(dataset)).may_leak and opened.manifest.classes:
            raise BenchError(
                f"{dataset.name} is not scored, since its score could be wrong. {opened.question}"
            )
        return _target(self._tiles(dataset), self.plan).stained(self.plan.suite.stain, self.hardware)

    def _split(self, dataset: type[Dataset]) -> Manifest:
        manifest, suite = self._holding(dataset).manifest, self.plan.suite
        return with_fixed_test(manifest, suite.split_seed) if dataset.name in suite.sources else manifest

    def _store(self, dataset: type[Dataset]) -> Tiles:
        return _stored(self._holding(dataset), self._whole(dataset), self.plan, self.store)


def _stored(opened: OpenedDataset, whole: Manifest, plan: Plan, stored: Callable[..., TileStore]) -> Tiles:
    name, suite, notes = opened.dataset.name, plan.suite, list(opened.caveats)
    copies = copies_of_test(whole)
    if copies.any():
        notes.append(f"{name}: {copies.sum():,} training tiles are copies of test tiles and were left out.")
    clean = whole.take(~copies)
    used = capped(clean, suite.max_training_tiles, suite.max_test_tiles, suite.split_seed)
    if len(used) < len(clean):
        notes.append(f"{name}: the suite uses a seeded split of {len(used):,} of its {len(clean):,} tiles.")
    if not len(used):
        raise BenchError(f"{name} has no tiles to use. Add it again from a folder that has some.")
    store_at = cache(partial(stored, opened, used))
    store = store_at(suite.tile_size)
    return Tiles(name, opened.dataset.info, used, store, tuple(notes), plain=store, store_at=store_at)


def _target(tiles: Tiles, plan: Plan) -> Target:
    name, manifest, notes = tiles.name, tiles.store.manifest, list(tiles.notes)
    splits = monte_carlo(name, manifest, plan.suite.repeats, plan.suite.split_seed)
    if manifest.is_test.any():
        notes.append(
            f"{name}: all repeats share one test set of {len(splits[0].test):,} tiles, "
            "so the deviation reflects only the choice of fit and validation tiles."
        )
    if (different := len({split.key for split in splits})) < len(splits):
        notes.append(
            f"{name}: its groups allow only {different} different splits, so some repeats are equal."
        )
    if not manifest.is_grouped:
        notes.append(
            f"{name}: no patient or slide ids are known, so drawn splits are by tile and may share slides."
        )
    for part, rows, consequence in [
        ("test", [split.test for split in splits], "averages over classes leave it out"),
        ("fit", [split.train for split in splits], "it is never predicted"),
    ]:
        for number, label in enumerate(manifest.classes):
            if lacking := sum(number not in manifest.labels[side] for side in rows):
                notes.append(
                    f"{name}: {label} has no {part} tile in {lacking} of {len(splits)} repeats; {consequence}."
                )
    if lacking := sum(not len(split.validation) for split in splits):
        notes.append(
            f"{name}: {lacking} of {len(splits)} repeats can spare no validation part "
            "and use the middle C, the middle k or the last epoch."
        )
    return Target(
        name,
        tiles.info,
        tiles.manifest,
        tiles.store,
        tuple(notes),
        splits,
        plain=tiles.plain,
        store_at=tiles.store_at,
    )


def _require_comparable_ids(source: OpenedDataset, target: OpenedDataset) -> None:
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
                "without ids, only copies of tiles were looked for."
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
