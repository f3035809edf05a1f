"""What a protocol works with. It adds steps to the run's graph, and computes none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from bench.cache import NotCached, digest
from bench.engine.handles import Evaluation, Model, Source, Target
from bench.engine.method_spec import LR, STAIN, MethodSpec, specify
from bench.engine.plan import Plan
from bench.engine.step import Context, Node
from bench.errors import BenchError, Skipped, some, unknown
from bench.interfaces.evaluator import Evaluator, Variant
from bench.interfaces.method import Seen
from bench.interfaces.protocol import Protocol, Value
from bench.interfaces.settings import Settings
from bench.registry import DATASETS, METHODS
from bench.results.boards import assignments
from bench.results.files import file_stem
from bench.steps.bags import BagFeatures, EvaluateBags, SelectSlides
from bench.steps.data import ID_COLUMNS, Select, SharesTiles, TestTiles
from bench.steps.evaluate import BestOfEach, Evaluate, Outputs, Train
from bench.steps.exposure import Exposure, Met
from bench.steps.features import Features
from bench.steps.pretrain import Initialise, Pretrain, Trial
from bench.steps.reconstruct import Reconstruct
from bench.steps.record import Cell, Design
from bench.steps.resolution import NativeSize
from bench.steps.retest import Retest
from bench.steps.search import LrSearch, NextFactor, TrainingPart, ValidationSplits
from bench.steps.splits import FewerLabels, Fold, HoldOut, Splits, SuiteSplits
from bench.steps.start import Start
from bench.suites.overrides import changed, keys_of
from bench.tiles.catalogue import is_ready
from bench.tiles.store import TileStore
from bench.tiles.tables import heading
from bench.transforms.perturbation import Perturbation

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Study:
    """One method with one seed under one protocol. Protocols that ask for the same step share it."""

    plan: Plan
    protocol: Protocol
    spec: MethodSpec
    seed: int
    all_sources: Sequence[Source] = field(repr=False)
    targets: Sequence[Target] = field(repr=False)
    context: Context = field(repr=False)
    """For facts of the data alone, which decide what steps there are."""
    skipped: list[str] = field(default_factory=list)
    pictures: dict[str, Reconstruct] = field(default_factory=dict)
    """By the start of their files' names."""
    designs: dict[tuple[str, Select, bool], dict[str, Design]] = field(default_factory=dict)
    """By role, dataset and fixed test part, all the ways in which its records split it: one fingerprint."""

    @property
    def sources(self) -> Sequence[Source | None]:
        """A method that does not train has the one source `None`."""
        if not self.spec.trains:
            return [None]
        if start := self.start(self.seed):
            return [
                replace(source, size=NativeSize(start.model, source.tiles)) for source in self.all_sources
            ]
        return self.all_sources

    @property
    def is_floor(self) -> bool:
        """So is the untouched encoder of `--init`."""
        return self.spec.method.floor or any(spec.init is self.spec for spec in self.plan.methods)

    @property
    def has_own_stain(self) -> bool:
        """Whether it is a floor that normalises the stains of its tiles itself."""
        return self.spec.method.floor and bool(getattr(self.spec.config, STAIN, None))

    @property
    def epochs(self) -> int:
        """Of a pretraining."""
        return self.plan.suite.epochs

    def trains_with(self, setting: str) -> bool:
        """Whether the method pretrains here, and has this setting."""
        return self.spec.trains and setting in type(self.spec.config).model_fields

    def start(self, seed: int) -> Start | None:
        """The encoder of `--init`."""
        if (init := self.spec.init) is None:
            return None
        suite = self.plan.suite
        return Start(self._frozen(init, init.config, seed, init.name), suite.continued)

    def skip(self, reason: str) -> None:
        """Tells the user why the method gets no record, or not all."""
        self.skipped.append(reason)

    def stained(self, stain: str | None) -> Self:
        """The study on tiles with this stain normalisation, or none, whatever the suite's is."""
        sources = [replace(source, stain=stain) for source in self.all_sources]
        return replace(self, all_sources=sources, targets=[replace(one, stain=stain) for one in self.targets])

    def pretrain(self, source: Source | None, **settings: Value) -> Model:
        """`settings` replace the method's own, once its learning rate has been chosen.

        A floor ignores those that it lacks, and so stands beside every value.
        """
        known = keys_of(type(self.spec.config))
        if (lacking := settings.keys() - known.keys()) and not self.is_floor:
            error = unknown(f"setting of {self.spec.method.name} in study.pretrain:", min(lacking), known)
            raise BenchError(f"{error} To skip methods that lack a setting, ask study.trains_with first.")
        if both := settings.keys() & self.spec.swept:
            raise BenchError(f"{self.protocol.name} sets {min(both)} itself. Leave it out of --sweep.")
        return self._model(source, settings)

    def snapshots(self, source: Source, epochs: Iterable[int]) -> dict[int, Model]:
        """One pretraining, as it is after each of these epochs. 0 is its start."""
        epochs = tuple(sorted(set(epochs)))
        if not epochs or epochs[0] < 0 or epochs[-1] > self.epochs:
            raise BenchError(
                f"The suite has {self.epochs} epochs. Ask for snapshots from 0 to {self.epochs}."
            )
        model = self._model(source, {}, snapshots=epochs)
        return {epoch: replace(model, epoch=epoch) for epoch in epochs}

    def pairs(self) -> Iterator[tuple[Model, Target]]:
        """The model of each source, with each target."""
        for source in self.sources:
            model = self.pretrain(source)
            for target in self.targets:
                yield model, target

    def saw_labels(self, model: Model, target: Target) -> bool:
        """Whether the encoder was trained on labels of this target's tiles, or of its cohort."""
        if any(seen.labels and met.any_tile for seen, met in self._exposures(target)):
            return True
        return self.spec.method.supervised and model.took_steps and self._shares_labels(model, target)

    def leak_in(self, evaluation: Evaluation) -> str | None:
        """Why it may have no score: its weights have met the test tiles, or may meet what is held out."""
        model, splits = evaluation.models[0], evaluation.target.folds[0]
        held, source = splits.splits if isinstance(splits, FewerLabels) else splits, model.source
        if (
            source
            and isinstance(held, HoldOut)
            and source.tiles.shares_cohort_with(held.tiles)
            and self._lacks(source, held.column)
        ):
            return (
                f"{source.name} is of the cohort of {held.tiles} and has no column {held.column}, so what is "
                "held out could be pretrained on. Give it that column or, if the two have nothing in common, "
                "another --cohort."
            )
        for seen, met in self._exposures(evaluation.target):
            if met.test_tiles and not self.plan.suite.tuning:  # where pretraining may see the scored tiles
                if isinstance(held, HoldOut):
                    return (
                        f"Its weights were trained on {seen.dataset}, which may hold what {held.tiles} holds "
                        f"out. If it does not, give it a column {held.column}, or another --cohort."
                    )
                return (
                    f"Its weights were trained on {seen.dataset}, and may have met tiles or patients that "
                    f"{evaluation.target.name} tests on here. To test on what a source kept out, add that "
                    f"dataset and name it, as in --source {seen.dataset} --target {seen.dataset}."
                )
        return None

    def evaluate(self, model: Model, target: Target, fraction: float = 1) -> Iterator[Evaluation]:
        """Each evaluation that the run asks for.

        With a `fraction` below 1, nothing that it rests on has seen the target's other training labels.
        """
        if not 0 < fraction <= 1:
            raise BenchError(f"{fraction} is no fraction of the labels. Use one above 0 and at most 1.")
        for evaluator in self.plan.evaluators_of(self.protocol):
            if (fraction < 1 or evaluator.few_labels or self.plan.suite.tuning) and self.saw_labels(
                model, target
            ):
                cell = f"{evaluator.name} cell" if evaluator.few_labels else "cell"
                self.skip(
                    f"It was trained on the labels of {target.name} or its cohort, and gets no {cell} there."
                )
                continue
            if evaluator.needs == "bags":
                try:
                    self._fact(target.as_slides().tiles)
                except Skipped as reason:
                    self.skip(f"{reason} {evaluator.name} is left out there.")
                    continue
            fast = self.plan.suite.fast_features
            for variant in evaluator.variants():
                yield self._evaluation(evaluator, variant, model, target, fraction, fast=fast)

    def probe(
        self, model: Model, target: Target, under: Perturbation | None = None, *, exact: bool = False
    ) -> Evaluation:
        """Logistic regression on the frozen features of clean tiles, tested `under` a perturbation.

        With `exact`, the features are fp32 whatever the suite says.
        """
        fast = self.plan.suite.fast_features and not exact
        probe = self.plan.evaluators["probe"]
        clean = self._evaluation(probe, ({}, probe.config), model, target, 1, fast=fast)
        if under is None:
            return clean
        probes = [fold for fold in clean.folds if isinstance(fold, Evaluate)]
        return replace(clean, folds=tuple(Retest(one, under, self.plan.suite.split_seed) for one in probes))

    def show_reconstructions(self, models: Mapping[str, Model]) -> None:
        """Draws tiles of their source as each model, by its caption, masks and rebuilds them."""
        if source := next(iter(models.values())).source:
            stem = file_stem(self.plan.suite_name, self.protocol.name, self.spec.method.name, source.name)
            captioned = tuple((caption, model.weights) for caption, model in models.items())
            title = self._label(source, self.spec.variant)
            self.pictures[stem] = Reconstruct(
                captioned, source.store, source.training, title, source.info.synthetic
            )

    def record(
        self, model: Model, target: Target, evaluation: Evaluation, setting: Mapping[str, Value] | None = None
    ) -> Cell:
        """`setting` tells this record from the protocol's others with this source, target and evaluation.

        It defaults to the settings that `pretrain` was given.
        """
        used = evaluation.models[0]
        names = [[one.source and one.source.name, one.settings, one.epoch] for one in (model, used)]
        if target.name != evaluation.target.name or names[0] != names[1]:
            raise BenchError(
                "study.record got an evaluation of another model or target. Pass those it was made of."
            )
        setting = {
            "evaluation": evaluation.evaluator.name,
            **evaluation.setting,
            **self._setting(model, setting),
        }
        steps: list[Node[Any]] = [evaluation.score, evaluation.store, *filter(None, [used.cost])]
        folds = tuple(one.splits if isinstance(one, FewerLabels) else one for one in evaluation.target.folds)
        is_fixed = isinstance(folds[0], SuiteSplits) and folds[0].fixed
        designs: dict[tuple[str, Select, bool], Design] = {
            ("target", evaluation.target.tiles, is_fixed): folds
        }
        if used.source:
            designs["source", used.source.tiles, False] = tuple(
                one.source.training for one in evaluation.models if one.source
            )
        for key, design in designs.items():
            self.designs.setdefault(key, {})[digest([node.id for node in design])] = design
        data = {key[0]: self.designs[key].values() for key in designs}
        row = [self.protocol.name, self.spec.method.name, self.spec.variant, self.seed]
        place = digest([row, names[0][0], target.name, is_fixed, assignments(setting)])
        return Cell(
            tuple(steps), self.plan, self.protocol, self.spec, evaluation, setting, data, self.seed, place
        )

    def _evaluation(
        self,
        evaluator: Evaluator,
        variant: Variant,
        model: Model,
        target: Target,
        fraction: float,
        *,
        fast: bool,
    ) -> Evaluation:
        if model.source:
            target = target.tested_from(model.source.name)
        suite, store = self.plan.suite, target.store_for(model)
        reads_labels = (fraction == 1 and not evaluator.few_labels) or not self._shares_labels(model, target)
        models = tuple(self._model_for(splits, model, reads_labels) for splits in target.folds)
        (setting, config), size = variant, target.size_for(model)
        if evaluator.needs == "bags":
            target = target.as_slides()
        if fraction < 1:
            drawn = (splits for splits in target.folds if isinstance(splits, SuiteSplits | HoldOut))
            fewer = (FewerLabels(splits, fraction, suite.split_seed) for splits in drawn)
            target = replace(target, folds=tuple(fewer))
        folds: list[Node[Outputs]] = []
        if isinstance(slides := target.tiles, SelectSlides):
            bags = [BagFeatures(own.weights, slides, size, target.stain) for own in models]
            for features, splits in zip(bags, target.folds, strict=True):
                folds.append(EvaluateBags(type(evaluator), config, features, splits))
            return Evaluation(evaluator, target, bags[0], tuple(folds), models, setting)
        for own, splits in zip(models, target.folds, strict=True):
            if evaluator.needs == "features":
                folds.append(Evaluate(type(evaluator), config, Features(own.weights, store, fast), splits))
            else:
                folds.append(self._trained(evaluator, own, store, splits))
        return Evaluation(evaluator, target, store, tuple(folds), models, setting)

    def _trained(
        self, evaluator: Evaluator, model: Model, store: Node[TileStore], splits: Node[Splits]
    ) -> BestOfEach:
        suite, known = self.plan.suite, self._fact(splits)
        repeats = min(suite.repeats, getattr(evaluator.config, "repeats", None) or suite.repeats)
        count = sum(split.repeat < repeats for split in known.folds) if known else repeats
        # How many repeats there are changes none of them.
        configs = [
            changed(one, {"repeats": 1}) for one in evaluator.candidates(untrained=not model.has_learnt)
        ]
        folds = []
        for fold in (Fold(splits, number) for number in range(count)):
            start = None
            if evaluator.starts_from_probe():
                probe = self.plan.evaluators["probe"]
                start = Evaluate(type(probe), probe.config, Features(model.weights, store), splits)
            candidates = (
                Train(type(evaluator), config, model.weights, store, fold, suite.batch_size, self.seed, start)
                for config in configs
            )
            folds.append(tuple(candidates))
        return BestOfEach(tuple(folds))

    def _model_for(self, splits: Node[Splits], model: Model, reads_labels: bool) -> Model:
        """The model, pretrained anew if it would otherwise have seen these test tiles or too many labels."""
        if not (model.source and isinstance(model.step, Pretrain)):
            return model
        source, notes = model.source, []
        if isinstance(splits, HoldOut):
            held_out = (*source.training.held_out, TestTiles(splits.tiles, splits.column, splits.values))
            training = replace(source.training, held_out=held_out)
            fewer, usual = self._fact(training), self._fact(source.training)
            if not (fewer and usual and len(fewer.rows) == len(usual.rows)):
                source = replace(source, training=training)
            if self._lacks(source, splits.column):
                notes.append(f"{source.name} has no column {splits.column}, so it may hold the one held out.")
        if source is not model.source or (model.search and not reads_labels):
            twin = self._model(source, model.settings, reads_labels, model.step.snapshots)
            model = replace(twin, epoch=model.epoch)
        return replace(model, notes=(*model.notes, *notes))

    def _lacks(self, source: Source, column: str) -> bool:
        """Ids are matched in other ways."""
        known = self._fact(source.tiles)
        return bool(known and heading(column) not in ID_COLUMNS and not known.manifest.has_column(column))

    def _model(
        self,
        source: Source | None,
        settings: Mapping[str, Value],
        reads_labels: bool = True,
        snapshots: tuple[int, ...] = (),
    ) -> Model:
        method, suite = self.spec.method, self.plan.suite
        shown = {key: self.spec.variant[key] for key in self.spec.swept & self.spec.variant.keys()} | dict(
            settings
        )
        config, label = changed(self.spec.config, settings, "method."), self._label(source, shown)
        if source is None:
            return Model(self._frozen(self.spec, config, self.seed, label), None, settings)
        lr, notes = (None, []) if LR in settings else self._lr(source, reads_labels)
        search = lr if isinstance(lr, LrSearch) else None
        if isinstance(lr, float):
            config = config.model_copy(update={LR: lr})
        words = (f"{name}-{value}" for name, value in shown.items())
        step = Pretrain(
            method,
            config,
            suite.architecture,
            self.seed,
            label,
            store=source.store,
            tiles=source.training,
            epochs=suite.epochs,
            batch_size=suite.batch_size,
            lr=search,
            init=self.start(self.seed),
            snapshots=snapshots,
            curve=file_stem(self.plan.suite_name, method.name, source.name, *words, f"seed{self.seed}"),
        )
        return Model(step, source, settings, search, tuple(notes))

    def _frozen(self, spec: MethodSpec, config: Settings, seed: int, label: str) -> Initialise:
        """No seed changes weights from elsewhere, so all seeds share their features."""
        if spec.method.outside_data or spec.method.stages:
            seed, label = 0, label.removesuffix(f", seed {seed}")
        return Initialise(spec.method, config, self.plan.suite.architecture, seed, label)

    def _lr(self, source: Source, reads_labels: bool) -> tuple[LrSearch | float | None, list[str]]:
        """`None` keeps the method's own. Without labels to judge the trials, the middle factor is taken."""
        spec, suite, name = self.spec, self.plan.suite, self.spec.method.name
        if not (suite.search.factors and suite.epochs) or LR in spec.given:
            return None, []
        if LR not in type(spec.config).model_fields:
            return None, [f"{name} has no setting {LR}, so its learning rate was not searched."]
        shared = spec.method.shares_rate_with
        tried = specify(METHODS.get(shared), suite, {}, spec.init) if shared else spec
        if LR in tried.given:  # the suite fixes the learning rate that this method shares
            return float(getattr(tried.config, LR)), []
        lr, factors = float(getattr(spec.config, LR)), tuple(sorted(set(suite.search.factors)))
        splits = ValidationSplits(
            source.training, suite.search.repeats, suite.split_seed, tried.method.supervised
        )
        if (known := self._fact(splits)) and not known.folds:
            cause = f"{source.name} has no validation labels for the search"
        elif not reads_labels:
            cause = (
                f"A cell with only a few of the labels of {source.name}, or of its cohort, gets no search on "
                "all of them, and so a pretraining of its own"
            )
        else:
            search = self._search(tried, source, splits, factors)
            if tried.method.name == name:
                return search, []
            return replace(search, lr=lr), [
                f"{name} has the learning rate that the search chose for {tried.method.name}."
            ]
        middle = factors[(len(factors) - 1) // 2]
        return lr * middle, [f"{cause}; there, learning rates are {middle:g} times the recipe's."]

    def _search(
        self, tried: MethodSpec, source: Source, splits: ValidationSplits, factors: tuple[float, ...]
    ) -> LrSearch:
        probes = tuple(self._trial(tried, source, splits, factor) for factor in factors)
        search = LrSearch(float(getattr(tried.config, LR)), factors, probes, tried.method.name)
        for _ in range(self.plan.suite.search.further if len(factors) > 1 else 0):
            beyond = NextFactor(search)
            probe = self._trial(tried, source, splits, beyond)
            search = replace(search, factors=(*search.factors, beyond), probes=(*search.probes, probe))
        return search

    def _trial(
        self, tried: MethodSpec, source: Source, splits: ValidationSplits, factor: float | NextFactor
    ) -> Evaluate:
        """It has the suite's seed, so that all training seeds of a method get one learning rate."""
        suite, probe = self.plan.suite, self.plan.evaluators["probe"]
        if isinstance(factor, NextFactor):
            config, beyond = tried.config, factor
            place = f"{len(factor.so_far.factors) + 1}, if the best is on an edge"
        else:
            config, beyond = tried.config.model_copy(update={LR: getattr(tried.config, LR) * factor}), None
            place = f"at lr x{factor:g}"
        trial = Trial(
            tried.method,
            config,
            suite.architecture,
            suite.split_seed,
            f"{tried.method.name} on {source.store} (trial {place})",
            store=source.store,
            tiles=TrainingPart(splits) if tried.method.supervised else source.training,
            epochs=suite.epochs,
            batch_size=suite.batch_size,
            lr=beyond,
            init=self.start(suite.split_seed),
            length=suite.search.length,
        )
        return Evaluate(
            type(probe), probe.config, Features(trial, source.store, only=source.training), splits
        )

    def _shares_labels(self, model: Model, target: Target) -> bool:
        if model.source is None:
            return False
        if model.source.tiles.shares_cohort_with(target.tiles):
            return True
        return any(self._fact(SharesTiles(model.source.training, splits)) for splits in target.folds)

    def _exposures(self, target: Target) -> Iterator[tuple[Seen, Met]]:
        for seen in self._seen:
            known = [*self.plan.named_sources, *self.plan.targets]
            if seen.dataset in DATASETS.names:
                known += filter(is_ready, DATASETS.find(seen.dataset))
            kind = next((kind for kind in known if kind.name == seen.dataset), None)
            dataset = (
                replace(target.tiles.of_tiles, dataset=kind, fixed_test=seen.fixed_test) if kind else None
            )
            if dataset and self._fact(dataset) is None:
                dataset = None
            for splits in target.folds:
                with suppress(NotCached):  # a dry run opens no new dataset
                    yield seen, self.context.get(Exposure(seen, dataset, target.tiles, splits))

    @cached_property
    def _seen(self) -> Sequence[Seen]:
        return self.spec.seen

    def _fact(self, node: Node[T]) -> T | None:
        """`None` where the data is missing or wrong. The steps that need it then say so."""
        with suppress(NotCached, BenchError):
            return self.context.get(node)
        return None

    def _setting(self, model: Model, given: Mapping[str, Value] | None) -> Mapping[str, Value]:
        setting = given or {key: _as_value(value) for key, value in model.settings.items()}
        if (sweep := self.protocol.sweep) is None or sweep.across in (*setting, "evaluation"):
            return setting
        if self.is_floor and not setting:
            return {sweep.across: None}  # a reference line
        raise BenchError(
            f"{self.protocol.name} sweeps {sweep.across}, but a record's setting has "
            f"{', '.join(setting) or 'no key'}. Pass study.record a setting with the key '{sweep.across}'."
        )

    def _label(self, source: Source | None, settings: Mapping[str, object]) -> str:
        label = self.spec.method.name + (f" ({assignments(settings)})" if settings else "")
        if source:
            label += f" on {source.store}"
            if column := source.training.held_out and source.training.held_out[-1].column:
                label += f" without {column} {some(source.training.held_out[-1].values, 1)}"
        return f"{label}, seed {self.seed}" if len(self.plan.seeds) > 1 else label


def _as_value(value: object) -> Value:
    """A method's setting may also be a path, a list or a NumPy number."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path):
        return value.name
    return value if value is None or isinstance(value, str | int | float) else str(value)
