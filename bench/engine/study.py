"""What a protocol works with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from bench.cache import digest
from bench.engine import probing
from bench.engine.data import Source, Target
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
from bench.engine.search import Tuned, tune
from bench.errors import BenchError, Diverged
from bench.evaluation.recipes import RoundingCheck
from bench.interfaces.protocol import EvaluationName, Protocol, Value
from bench.results.boards import assignments
from bench.results.files import Results, file_stem
from bench.results.record import Record
from bench.suites.overrides import changed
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
        """`settings` replace the method's own, once its learning rate has been chosen."""
        method, suite = self.entrant.method, self.plan.suite
        tuned = tune(self.entrant, source, suite, self.hardware) if source else Tuned(self.entrant.config)
        if settings:
            tuned = replace(tuned, config=changed(tuned.config, settings, "method."))
        title = f"Pretraining {self._subject(source, settings)}"
        seed, curve = self.plan.seed, None
        if self.output and source:
            key = digest([suite.budget, tuned.config, source.store.content, self.hardware.key])[:6]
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
        trained = model.source.manifest.take(model.source.rows)
        shared = copies_among(target.manifest.take(target.draws[0].fit), trained).mean()
        related = target.info.cohort is not None and target.info.cohort == model.source.info.cohort
        return model.source.name == target.name or related or bool(shared > SHARED_BY_CHANCE)

    def evaluate(self, model: Pretrained, target: Target, fraction: float = 1) -> Iterator[Evaluation]:
        """Each evaluation that the run asks for, from that fraction of the training labels."""
        for name in self.plan.evaluations_of(self.protocol):
            if evaluation := self.evaluation(name, model, target, fraction):
                yield evaluation

    def evaluation(
        self, name: EvaluationName, model: Pretrained, target: Target, fraction: float = 1
    ) -> Evaluation | None:
        suite, weights, title = self.plan.suite, model.weights, self._cell(model, target, fraction)
        target = self.as_seen_by(model, target)
        draws, notes = target.draws, []
        if fraction < 1:
            draws = with_fewer_labels(target.manifest, draws, fraction, suite.split_seed)
            fit, held = (np.mean([len(getattr(d, part)) for d in draws]) for part in ("fit", "validation"))
            notes = [
                f"{target.name}: {100 * fraction:g}% is {fit:,.0f} fit and {held:,.0f} validation tiles."
            ]
        if name != "finetune":
            cell, precision = self._cell(model, target), self._feature_precision
            features = probing.features(weights, target, self.hardware, cell, precision=precision)
            notes += [f"Features are {precision} unless that turns them too far."] * (precision != "fp32")
            if name == "probe":
                found = probing.probe(features, target, draws, suite.probe.cs, self.hardware, title)
            else:
                found = probing.neighbours(features, target, draws, suite.knn, self.hardware, title)
        elif weights.outcome.parameters:
            recipes = [suite.finetune]
            if not self._has_learnt(model):  # layer decay may hold it back, and a floor must be fair
                recipes.append(changed(suite.finetune, {"layer_decay": 1}))
            run = suite.batch_size, self.hardware, self.plan.seed, title
            found = fine_tuned(weights, target, draws, recipes, *run)
        else:
            self.skip("It has no weights to fine-tune.")
            return None
        return replace(found, notes=(*found.notes, *notes))

    def probe(self, model: Pretrained, target: Target, under: Perturbation | None = None) -> Evaluation:
        """Logistic regression on the frozen features of clean tiles, tested `under` a perturbation."""
        probed = Study.evaluation(self, "probe", model, target)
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
            key = digest([plan.suite.budget, dict(self.entrant.variant), plan.seed])[:6]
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
        """`setting` tells this record from the protocol's others with this source, target and evaluation."""
        run = self.plan, self.protocol, self.entrant, self.hardware
        return make_record(*run, model, self.as_seen_by(model, target), evaluation, setting or {})

    def as_seen_by(self, model: Pretrained, target: Target) -> Target:
        """The target at the size at which the model is evaluated on it."""
        if (input_size := model.weights.outcome.input_size) is None:
            return target
        side = native_side(target.name, target.manifest, input_size, self.plan.suite.tile_size)
        return target.resized(side, self.hardware)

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
