"""What a protocol works with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from bench.cache import digest
from bench.engine import probing
from bench.engine.data import Source, Target, Tiles
from bench.engine.fine_tuning import fine_tuned
from bench.engine.halving import passes
from bench.engine.output import Output
from bench.engine.plan import Entrant, Plan
from bench.engine.pretraining import pretrain
from bench.engine.reconstructing import draw_reconstructions
from bench.engine.recording import Pretrained, make_record
from bench.engine.resolution import native_side
from bench.engine.retesting import retest
from bench.engine.scoring import Evaluation
from bench.engine.search import Tuned, is_searched, tune
from bench.errors import BenchError, Diverged, unknown
from bench.evaluation.recipes import RoundingCheck
from bench.interfaces.protocol import EvaluationName, Protocol, Value
from bench.results.boards import assignments
from bench.results.files import Results, file_stem
from bench.results.record import Record
from bench.suites.overrides import changed, keys_of
from bench.tiles.overlap import copies_among
from bench.tiles.splits import with_fewer_labels
from bench.training.hardware import Hardware, fastest_precision
from bench.transforms.perturbation import Perturbation

EXPECTED = (BenchError, Diverged, OSError)
"""Failures whose message says it all, without a traceback."""
SHARED_BY_CHANCE = 0.01
"""Unrelated datasets may have a few tiles in common, such as blank ones."""


@dataclass(frozen=True, eq=False)
class Study:
    """One method under one protocol. Steps are cached, so protocols that ask for the same one share it."""

    plan: Plan
    protocol: Protocol
    entrant: Entrant
    hardware: Hardware
    all_sources: Sequence[Source] = field(repr=False)
    targets: Sequence[Target] = field(repr=False)
    results: Results = field(default_factory=Results, repr=False)
    """Is told of what is skipped or drawn."""
    output: Output | None = None

    @property
    def sources(self) -> Sequence[Source | None]:
        """A method that does not train has the one source `None`."""
        return self.all_sources if self.entrant.trains else [None]

    @property
    def is_floor(self) -> bool:
        return self.entrant.method.floor

    def trains_with(self, setting: str) -> bool:
        """Whether the method pretrains here, and has this setting."""
        return self.entrant.trains and setting in type(self.entrant.config).model_fields

    def skip(self, reason: str) -> None:
        """Tells the user why the method gets no record, or not all."""
        if not self.entrant.implied:
            self.results.skip(f"{self.entrant.method.name} under {self.protocol.name}", reason)

    def stained(self, stain: str | None) -> Self:
        """The study on tiles with this stain normalisation, or none, whatever the suite's is."""
        sources = [source.stained(stain, self.hardware) for source in self.all_sources]
        targets = [target.stained(stain, self.hardware) for target in self.targets]
        return replace(self, all_sources=sources, targets=targets)

    def pretrain(self, source: Source | None, **settings: Value) -> Pretrained:
        """`settings` replace the method's own, once its learning rate has been chosen.

        A floor ignores those that it lacks, and so stands beside every value.
        """
        known = keys_of(type(self.entrant.config))
        if (lacking := settings.keys() - known.keys()) and not self.is_floor:
            error = unknown(f"setting of {self.entrant.method.name} in study.pretrain:", min(lacking), known)
            raise BenchError(f"{error} To skip methods that lack a setting, ask study.trains_with first.")
        return self._pretrain(source, settings, reads_labels=True)

    def _pretrain(
        self, source: Source | None, settings: Mapping[str, Value], *, reads_labels: bool
    ) -> Pretrained:
        method, suite, tuned = self.entrant.method, self.plan.suite, Tuned(self.entrant.config)
        if source:
            tuned = tune(self.entrant, source, suite, self.hardware, reads_labels=reads_labels)
        if settings:
            tuned = replace(tuned, config=changed(tuned.config, settings, "method."))
        title = f"Pretraining {self._subject(source, settings)}"
        seed, curve = self.plan.seed, None
        if self.output and source:
            key = digest(
                [suite.budget, tuned.config, source.store.content, self.hardware.key, self.entrant.code]
            )[:6]
            words = (f"{name}-{value}" for name, value in settings.items())
            stem = file_stem(self.plan.suite_name, method.name, source.name, *words, f"seed{seed}", key)
            curve = self.output.curve(stem)
        weights = pretrain(method, tuned.config, source, suite, self.hardware, seed, title=title, curve=curve)
        return Pretrained(source, weights, tuned, settings)

    def pairs(self) -> Iterator[tuple[Pretrained, Target]]:
        """The model of each source, with each target."""
        for source in self.sources:
            model = self.pretrain(source)
            for target in self.targets:
                yield model, target

    def saw_labels(self, model: Pretrained, target: Target) -> bool:
        """Whether the encoder was trained on labels of this target's tiles, or of its cohort."""
        if not (self.entrant.method.supervised and model.source and model.weights.outcome.setup.steps):
            return False
        return self._shares_labels(model.source, target)

    def _shares_labels(self, source: Source, target: Target) -> bool:
        if is_one_cohort(source, target):
            return True
        copies = copies_among(target.manifest.take(target.splits[0].train), source.manifest.take(source.rows))
        return bool(copies.mean() > SHARED_BY_CHANCE)

    def evaluate(self, model: Pretrained, target: Target, fraction: float = 1) -> Iterator[Evaluation]:
        """Each evaluation that the run asks for, from that fraction of the training labels."""
        for name in self.plan.evaluations_of(self.protocol):
            if evaluation := self.evaluation(name, model, target, fraction):
                yield evaluation

    def evaluation(
        self, name: EvaluationName, model: Pretrained, target: Target, fraction: float = 1
    ) -> Evaluation | None:
        """With a `fraction` below 1, nothing that it rests on has seen the target's other labels."""
        if not 0 < fraction <= 1:
            raise BenchError(f"{fraction} is no fraction of the labels. Use one above 0 and at most 1.")
        if fraction == 1 or not model.source:
            return self._evaluation(name, model, target, fraction)
        if self.saw_labels(model, target):
            self.skip(f"It was trained on the labels of {target.name} or its cohort, and gets no cell there.")
            return None
        if not (is_searched(self.entrant, self.plan.suite) and self._shares_labels(model.source, target)):
            return self._evaluation(name, model, target, fraction)
        twin = self._pretrain(model.source, model.settings, reads_labels=False)
        found = self._evaluation(name, twin, target, fraction)
        return replace(found, without_search=True) if isinstance(found, Evaluation) else found

    def _evaluation(
        self, name: EvaluationName, model: Pretrained, target: Target, fraction: float = 1
    ) -> Evaluation | None:
        suite, weights, title = self.plan.suite, model.weights, self._cell(model, target, fraction)
        target = self.as_seen_by(model, target)
        splits, notes = target.splits, []
        if fraction < 1:
            splits = with_fewer_labels(target.manifest, splits, fraction, suite.split_seed)
            fit, held = (np.mean([len(getattr(d, part)) for d in splits]) for part in ("train", "validation"))
            notes = [
                f"{target.name}: {100 * fraction:g}% is {fit:,.0f} fit and {held:,.0f} validation tiles."
            ]
        if name != "finetune":
            cell, precision = self._cell(model, target), self._feature_precision
            features = probing.features(weights, target, self.hardware, cell, precision=precision)
            notes += [f"Features are {precision} unless that turns them too far."] * (precision != "fp32")
            if name == "probe":
                found = probing.probe(features, target, splits, suite.probe.cs, self.hardware, title)
            else:
                found = probing.neighbours(features, target, splits, suite.knn, self.hardware, title)
        elif weights.outcome.parameters:
            recipes = [suite.finetune]
            if not self._has_learnt(model):  # layer decay may hold it back, and a floor must be fair
                recipes.append(changed(suite.finetune, {"layer_decay": 1}))
            run = suite.batch_size, self.hardware, self.plan.seed, title
            found = fine_tuned(weights, target, splits, recipes, *run)
        else:
            self.skip("It has no weights to fine-tune.")
            return None
        return replace(found, notes=(*found.notes, *notes))

    def probe(self, model: Pretrained, target: Target, under: Perturbation | None = None) -> Evaluation:
        """Logistic regression on the frozen features of clean tiles, tested `under` a perturbation."""
        probed = Study._evaluation(self, "probe", model, target)
        assert probed
        if under is None:
            return probed
        title = f"Testing {self._cell(model, target)} under {under}"
        run = self.plan.suite.split_seed, self.hardware, title, self._feature_precision
        return retest(probed, model.weights, self.as_seen_by(model, target), under, *run)

    def in_16_bits(self, model: Pretrained, target: Target, check: RoundingCheck) -> Mapping[str, Evaluation]:
        """The probe in fp32, from a 16-bit file, and in half-precision arithmetic, each with its verdict."""
        exact = self.plan.suite.model_copy(update={"fast_features": False})
        study = Study(replace(self.plan, suite=exact), self.protocol, self.entrant, self.hardware, [], [])
        probed, seed = study.probe(model, target), exact.split_seed
        target = self.as_seen_by(model, target)
        return passes(probed, model.weights, target, check, seed, self.hardware, self._cell(model, target))

    def show_reconstructions(self, models: Mapping[str, Pretrained]) -> None:
        """Draws tiles of their source as each model, by its caption, masks and rebuilds them."""
        first, plan = next(iter(models.values())), self.plan
        if self.output and first.source:
            key = digest([plan.suite.budget, [model.weights.outcome.content for model in models.values()]])[
                :6
            ]
            stem = file_stem(
                plan.suite_name, self.protocol.name, self.entrant.method.name, first.source.name, key
            )
            path, title = self.output.plots / f"{stem}.png", self._subject(first.source, self.entrant.variant)
            if drawn := draw_reconstructions(path, title, first.source, models, self.hardware):
                self.results.plots.append(drawn)

    def record(
        self,
        model: Pretrained,
        target: Target,
        evaluation: Evaluation,
        setting: Mapping[str, Value] | None = None,
    ) -> Record:
        """`setting` tells this record from the protocol's others with this source, target and evaluation.

        It defaults to the settings that `pretrain` was given.
        """
        setting = self._setting(model, setting)
        if evaluation.without_search:
            model = self._pretrain(model.source, model.settings, reads_labels=False)
        run = self.plan, self.protocol, self.entrant, self.hardware
        return make_record(*run, model, self.as_seen_by(model, target), evaluation, setting)

    def as_seen_by(self, model: Pretrained, target: Target) -> Target:
        """The target at the size at which the model is evaluated on it."""
        if (input_size := model.weights.outcome.input_size) is None:
            return target
        side = native_side(target.name, target.manifest, input_size, self.plan.suite.tile_size)
        return target.resized(side, self.hardware)

    def _setting(self, model: Pretrained, given: Mapping[str, Value] | None) -> Mapping[str, Value]:
        setting = given or {key: _as_value(value) for key, value in model.settings.items()}
        if (sweep := self.protocol.sweep) is None or sweep.across in (*setting, "evaluation"):
            return setting
        if self.is_floor and not setting:
            return {sweep.across: None}  # a reference line
        raise BenchError(
            f"{self.protocol.name} sweeps {sweep.across}, but a record's setting has "
            f"{', '.join(setting) or 'no key'}. Pass study.record a setting with the key '{sweep.across}'."
        )

    @property
    def _feature_precision(self) -> str:
        has_bf16 = fastest_precision(self.hardware.device) == "bf16"
        return "bf16" if self.plan.suite.fast_features and has_bf16 else "fp32"

    def _has_learnt(self, model: Pretrained) -> bool:
        return model.weights.outcome.setup.steps > 0 if self.entrant.trains else not self.is_floor

    def _subject(self, source: Source | None, settings: Mapping[str, object]) -> str:
        name = self.entrant.method.name + (f" ({assignments(settings)})" if settings else "")
        return f"{name} on {source.name}" if source else name

    def _cell(self, model: Pretrained, target: Target, fraction: float = 1) -> str:
        origin = f" from {model.source.name}" if model.source else ""
        labels = f" with {100 * fraction:g}% of its labels" * (fraction < 1)
        return f"{self._subject(None, model.settings)}{origin} on {target.name}{labels}"


class Cells:
    """Those that a protocol has filled for one method and seed. A second record would replace the first."""

    def __init__(self) -> None:
        self._filled: set[tuple[str | None, str, str]] = set()

    def fill(self, source: str | None, target: str, setting: Mapping[str, Value]) -> None:
        if (cell := (source, target, assignments(setting))) in self._filled:
            raise BenchError(
                f"The protocol gives two records on {target} with the setting {assignments(setting)}. "
                "Pass study.record a setting that tells them apart."
            )
        self._filled.add(cell)


def is_one_cohort(source: Tiles, target: Tiles) -> bool:
    related = target.info.cohort is not None and target.info.cohort == source.info.cohort
    return source.name == target.name or related


def _as_value(value: object) -> Value:
    """A method's setting may also be a path, a list or a NumPy number."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path):
        return value.name
    return value if value is None or isinstance(value, str | int | float) else str(value)
