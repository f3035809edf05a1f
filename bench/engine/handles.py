"""What a protocol holds while it plans. Each handle names steps, and none has run yet."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from bench.engine.step import Context, Node
from bench.errors import BenchError
from bench.interfaces.dataset import DatasetInfo
from bench.interfaces.evaluator import Evaluator
from bench.interfaces.protocol import Value
from bench.steps.bags import Bags, SelectSlides
from bench.steps.cost import CountFlops
from bench.steps.data import Select, Store, TrainingTiles
from bench.steps.evaluate import Outputs
from bench.steps.pretrain import Initialise, Pretrain, Snapshot, Weights
from bench.steps.resolution import NativeSize
from bench.steps.score import Score
from bench.steps.search import LrSearch
from bench.steps.splits import HoldOut, Splits, SuiteSplits
from bench.steps.stain import Normalise
from bench.steps.start import Start
from bench.suites.suite import Suite
from bench.tiles.manifest import Rows
from bench.tiles.splits import deal
from bench.tiles.store import TileStore


class NotComputed(BenchError, AttributeError):
    pass


class Handle:
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise NotComputed(
                f"A protocol's {type(self).__name__.lower()} has no {name}, since `run` only plans: nothing "
                "has been computed yet. Read the records after the run, or compute in a bench.Step."
            )


@dataclass(frozen=True)
class Tiles:
    """A dataset as the suite uses it."""

    tiles: Select
    suite: Suite = field(repr=False)
    stain: str | None

    @property
    def name(self) -> str:
        return self.tiles.dataset.name

    @property
    def info(self) -> DatasetInfo:
        return self.tiles.dataset.info

    @property
    def store(self) -> Store | Normalise:
        return self._store(self.suite.tile_size)

    def _store(self, size: int | Node[int]) -> Store | Normalise:
        plain = Store(self.tiles, size)
        return Normalise(plain, self.stain) if self.stain else plain


@dataclass(frozen=True)
class Source(Tiles):
    training: TrainingTiles
    size: Node[int] | None = None
    """In place of the suite's."""

    @property
    def store(self) -> Store | Normalise:
        return self._store(self.size or self.suite.tile_size)


@dataclass(frozen=True)
class Target(Tiles):
    folds: tuple[Node[Splits], ...]
    """In each repeat, their predictions are joined and scored once."""
    _context: Context = field(compare=False, repr=False)
    relatives: tuple[Select, ...] = ()
    """The other targets of the run and of the suite that are of its cohort, and on this machine."""
    fixed_for: frozenset[str] = frozenset()
    """The sources in whose cells it keeps one test part."""

    def tested_from(self, source: str) -> Self:
        """With the test design of the cell that has this source."""
        [splits, *_], settled = self.folds, replace(self, fixed_for=frozenset())
        if source in self.fixed_for and isinstance(splits, SuiteSplits):
            return replace(settled, folds=(replace(splits, fixed=True),))
        return settled

    def values(self, column: str) -> list[str]:
        """Those that its scored tiles have in this column. `group` holds the patients, or else slides."""
        selection = self._context.get(self.tiles)
        if not (values := np.unique(selection.column(column)[self._scored(column)]).tolist()):
            raise BenchError(f"No labelled tile of {self.name} has a {column}. Add it from a table that has.")
        return list(values)

    def has(self, column: str) -> bool:
        """Whether any of its scored tiles has a value there."""
        return self._context.get(self.tiles).manifest.has_column(column) and bool(len(self._scored(column)))

    def each_held_out(self, column: str) -> Self:
        """Cross-validation with a fold for each value of the column, in place of any given split."""
        return self._in_folds_among(column, column, [[value] for value in self.values(column)])

    def each_mixed_in(self, column: str) -> Self:
        """Its twin, with as many folds of the same tiles: each has some groups of every value and class."""
        selection, rows = self._context.get(self.tiles), self._scored(column)
        manifest, groups = selection.manifest, selection.column("group")
        values = np.unique(manifest.column(column), return_inverse=True)[1]
        strata = replace(manifest, labels=values * len(manifest.classes) + manifest.labels)
        folds = deal(strata, rows, len(self.values(column)), np.random.default_rng(self.suite.split_seed))
        return self._in_folds_among(column, "group", [np.unique(groups[fold]).tolist() for fold in folds])

    def _in_folds_among(self, among: str, column: str, parts: Iterable[list[str]]) -> Self:
        return replace(self, folds=tuple(self._held_out(column, part, among) for part in parts))

    def _held_out(self, column: str, values: Iterable[object], among: str | None = None) -> HoldOut:
        if self.suite.tuning:
            raise BenchError(
                "hold_out would test on more than the tuning data. Use a suite without `tuning`."
            )
        return HoldOut(
            self.tiles, column, tuple(map(str, values)), self.suite.repeats, self.suite.split_seed, among
        )

    def _scored(self, column: str) -> Rows:
        selection = self._context.get(self.tiles)
        manifest = selection.manifest
        scored = (manifest.labels >= 0) & ~selection.for_tuning(manifest)
        return np.flatnonzero(scored & (manifest.column(column) != ""))

    def hold_out(self, **where: object) -> Self:
        """Tested on the tiles with this value, as in `hold_out(hospital="A")`, and trained on the others."""
        if len(where) != 1:
            raise BenchError('hold_out takes one column. Write it as in hold_out(hospital="A").')
        [(column, value)] = where.items()
        return replace(self, folds=(self._held_out(column, [value]),))

    def in_folds(self, folds: Iterable["Target"]) -> Self:
        """Cross-validation over what `hold_out` gave."""
        folds = list(folds)
        if not folds or any(fold.tiles != self.tiles for fold in folds):
            raise BenchError(f"in_folds takes one or more folds of {self.name}. Make each with its hold_out.")
        return replace(self, folds=tuple(splits for fold in folds for splits in fold.folds))

    def as_slides(self) -> Self:
        """Under the same test design, with a slide in the place of each tile."""
        slides = SelectSlides.of(self.tiles)
        drawn = (splits for splits in self.folds if isinstance(splits, SuiteSplits | HoldOut))
        return replace(self, tiles=slides, folds=tuple(replace(splits, tiles=slides) for splits in drawn))

    def size_for(self, model: "Model") -> int | NativeSize:
        """That at which the model is evaluated."""
        if model.init:
            return NativeSize(model.init.model, self.tiles)
        if model.source or model.step.method.floor:
            return self.suite.tile_size
        return NativeSize(model.step, self.tiles)

    def store_for(self, model: "Model") -> Store | Normalise:
        return self._store(self.size_for(model))


@dataclass(frozen=True)
class Model(Handle):
    step: Initialise
    source: Source | None
    settings: Mapping[str, Value]
    """Those that the protocol chose. They do not label its row."""
    search: LrSearch | None = None
    notes: tuple[str, ...] = ()
    epoch: int | None = None
    """Of a snapshot."""

    @property
    def weights(self) -> Node[Weights]:
        if self.epoch is None or not isinstance(self.step, Pretrain):
            return self.step
        return Snapshot(self.step, self.epoch)

    @property
    def init(self) -> Start | None:
        return self.step.init if isinstance(self.step, Pretrain) else None

    @property
    def took_steps(self) -> bool:
        return isinstance(self.step, Pretrain) and self.step.epochs > 0 and self.epoch != 0

    @property
    def has_learnt(self) -> bool:
        """Here or elsewhere."""
        start = self.init.model if self.init else self.step
        return self.took_steps or not (isinstance(start, Pretrain) or start.method.floor)

    @property
    def cost(self) -> CountFlops | None:
        return CountFlops(self.step) if isinstance(self.step, Pretrain) and self.took_steps else None

    def flops(self, context: Context) -> int | None:
        if self.cost is None:
            return 0
        whole, weights = context.get(self.cost), context.get(self.weights)
        return whole and whole * weights.steps // weights.outcome.setup.steps


@dataclass(frozen=True)
class Evaluation(Handle):
    evaluator: Evaluator
    target: Target
    store: Node[TileStore | Bags]
    """It tells the size of the tiles, and what was done to them."""
    folds: tuple[Node[Outputs], ...]
    models: tuple[Model, ...]
    """Of each fold. One may differ from the model that was asked for, so as to see no more than it may."""
    setting: Mapping[str, Value] = field(default_factory=dict)
    """Of the evaluator's variant."""

    @property
    def score(self) -> Score:
        return Score(self.folds, self.target.tiles, type(self.evaluator), self.target.folds[0])
