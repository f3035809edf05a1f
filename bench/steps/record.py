"""From the results of the steps to a record."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.cache import digest
from bench.codehash import code_digest
from bench.engine.step import Context, Node
from bench.evaluation.metrics import METRICS
from bench.evaluation.predictions import TileDetails
from bench.interfaces.settings import Settings
from bench.plugin_files import as_shared
from bench.results.record import (
    SIZES,
    Cost,
    Interval,
    Metric,
    Provenance,
    Record,
    Relation,
    Untouched,
    bearing_on,
    is_among,
)
from bench.side_files import read_in
from bench.steps.evaluate import joined_repeats
from bench.steps.links import Links
from bench.steps.pretrain import Pretrain
from bench.steps.provenance import commit, packages
from bench.suites.overrides import flat, keys_of
from bench.suites.suite import as_key
from bench.tiles.custom.dataset import COHORT
from bench.training.spread import COLLAPSED_BELOW

if TYPE_CHECKING:
    from bench.engine.handles import Evaluation
    from bench.engine.method_spec import MethodSpec
    from bench.engine.plan import Plan
    from bench.interfaces.protocol import Protocol, Value
    from bench.steps.pretrain import Outcome, Weights

Design = tuple[Node[Any], ...]
"""For each fold, its splits or its training tiles."""


@dataclass(frozen=True)
class Cell(Node[Record]):
    """A record that is still to be computed."""

    steps: tuple[Node[Any], ...]
    """All that it reads."""
    plan: Plan = field(compare=False, repr=False)
    protocol: Protocol = field(compare=False)
    spec: MethodSpec = field(compare=False)
    evaluation: Evaluation = field(compare=False, repr=False)
    setting: Mapping[str, Value] = field(compare=False)
    data: Mapping[Any, Collection[Design]] = field(compare=False, repr=False)
    """For the source and the target, each design that the protocol has of it."""
    seed: int = field(compare=False)
    place: str
    """Tells it from the run's other records."""

    def compute(self, context: Context) -> Record:
        evaluation, method = self.evaluation, self.spec.method
        model, target, evaluator = evaluation.models[0], evaluation.target, evaluation.evaluator
        weights, source = context.get(model.weights), model.source
        scores, predictions = context.get(evaluation.score)
        links, tested = context.get(Links(target.tiles, target.relatives)), np.unique(predictions.tile)
        predictions = replace(predictions, links={name: groups[tested] for name, groups in links.items()})
        outputs = [context.get(fold) for fold in evaluation.folds]
        selection = context.get(target.tiles)
        metrics = dict.fromkeys([*METRICS, *evaluator.metrics, *scores.repeats[0].test])
        spread = min(fold.feature_spread for fold in outputs)
        variant = self._variant(self.spec, weights)
        provenance = self._provenance(context)
        validation = Metric.of([repeat.validation for repeat in scores.repeats])
        record = Record(
            suite=self.plan.suite_name,
            protocol=self.protocol.name,
            protocol_version=self.protocol.version,
            method=method.name,
            variant={key: value for key, value in variant.items() if key not in model.settings},
            init=self._init(context),
            source=source.name if source else None,
            target=target.name,
            design=context.get(target.folds[0]).design or None,
            unit=selection.unit,
            relation=self._relation(),
            setting=dict(self.setting),
            sweep=self.protocol.sweep,
            metrics=_by_name(list(metrics), [repeat.test for repeat in scores.repeats]),
            main_metric=evaluator.main_metric,
            validation=None if validation.mean is None else validation,
            interval=Interval.of(predictions, evaluator.main_metric),
            recall=_by_name(selection.manifest.classes, [r.recall for r in scores.repeats]),
            chosen={name: [r.chosen[name] for r in scores.repeats] for name in scores.repeats[0].chosen},
            floor=method.floor,
            supervised=method.supervised and weights.steps > 0,
            outside_data=weights.outcome.outside_data,
            licence=weights.outcome.licence,
            synthetic=target.info.synthetic or bool(source and source.info.synthetic),
            feature_spread=spread,
            collapsed=spread < COLLAPSED_BELOW,
            cost=Cost(
                parameters=weights.outcome.parameters,
                tiles=weights.outcome.setup.tiles,
                steps=weights.steps,
                seconds=round(weights.outcome.seconds, 1),
                flops=model.flops(context),
            ),
            notes=tuple(dict.fromkeys(self._notes(context))),
            provenance=provenance,
            **outputs[0].fields,
        )
        if not record.is_ranked:  # a sweep has too many records
            return record.with_predictions(predictions)
        probabilities = np.concatenate([repeat.probabilities for repeat in joined_repeats(outputs)])
        rows = selection.rows_in_dataset[predictions.tile]
        return record.with_predictions(
            predictions, TileDetails(selection.opened.manifest.fingerprint, rows, probabilities)
        )

    def fingerprints(self, context: Context) -> dict[Any, str]:
        """Of the source and the target. They need no step to have run."""
        return {role: _fingerprint(designs, context) for role, designs in self.data.items()}

    def _variant(self, spec: MethodSpec, weights: Weights) -> dict[str, Any]:
        variant = dict(spec.variant)
        if weights.outcome.input_size:
            variant["tiles"] = "native"
        return variant | self._own_sizes(spec, weights, self.plan.changes)

    def _own_sizes(self, spec: MethodSpec, weights: Weights, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A suite without pretraining has no budget. Its sizes belong to the rows that are built by them."""
        if self.plan.suite.pretraining or (weights.outcome.input_size and not spec.method.stages):
            return {}
        return {key: value for key, value in settings.items() if is_among(key, SIZES)}

    def _init(self, context: Context) -> Untouched | None:
        if not (self.spec.init and (start := self.evaluation.models[0].init)):
            return None
        weights = context.get(start.model)
        variant = self._variant(self.spec.init, weights)
        return Untouched(method=weights.method.name, variant=variant, weights=weights.outcome.content)

    def _provenance(self, context: Context) -> Provenance:
        plan, evaluator, model = self.plan, self.evaluation.evaluator, self.evaluation.models[0]
        every = [context.get(one.weights) for one in self.evaluation.models]
        weights, contents = every[0], list(dict.fromkeys(one.outcome.content for one in every))
        used = weights.config.model_dump(mode="json") | weights.outcome.settings
        if weights.outcome.input_size:
            used["native_tile_size"] = context.get(self.evaluation.store).side
        budget = plan.suite.budget
        if as_key(evaluator.name) not in budget:  # an edit of a plug-in's evaluator makes another board
            folders = (context.get(fold).folder for fold in self.evaluation.folds)
            read = {content for folder in folders if folder for content in read_in(folder).values()}
            its_code = digest([plan.evaluator_code[evaluator.name], sorted(read)])[:8]
            budget[evaluator.name] = evaluator.config.model_dump(mode="json") | {"code": its_code}
        changes = plan.changes_for(self.protocol, evaluator)
        code: list[object] = [
            self.spec.code,
            code_digest(Pretrain) if model.source else None,
            weights.side_files,
        ]
        if self.spec.init and model.init:
            code += [self.spec.init.code, context.get(model.init.model).side_files]
        code += self._own_sizes(self.spec, weights, dict(flat(budget))).items()
        return Provenance(
            command=self._command(context, changes),
            config={
                "suite": budget,
                "protocol": self.protocol.config.model_dump(mode="json"),
                "method": used,
            },
            changes=bearing_on(self.setting["evaluation"], changes, budget),
            search=context.get(model.search).search if model.search else None,
            data=self.fingerprints(context),
            seed=self.seed,
            code=digest(code),
            weights=contents[0] if len(contents) == 1 else digest(contents),
            commit=commit(),
            packages=packages(),
            device=weights.outcome.device if model.source else context.chip.description,
            precision=context.hardware.precision,
        )

    def _notes(self, context: Context) -> Iterator[str]:
        evaluation, model = self.evaluation, self.evaluation.models[0]
        if model.source:
            yield from context.get(model.source.training).notes
            yield from context.get(model.source.store).notes
        for splits in evaluation.target.folds:
            yield from context.get(splits).notes
        yield from (store := context.get(evaluation.store)).notes
        yield from model.notes
        if len({one.weights.id for one in evaluation.models}) > 1:
            yield "Each fold has a pretraining of its own, without its tiles. The cost is of one."
        yield from evaluation.evaluator.notes(untrained=not model.has_learnt)
        for fold in evaluation.folds:
            yield from context.get(fold).notes
        yield from self.protocol.notes()
        if units := evaluation.score.units(context):
            count = len(np.unique(units.numbers[context.get(evaluation.score)[1].tile]))
            yield (
                f"{evaluation.target.name}: scores by {units.kind} are of {count:,} {units.kind}s, each "
                "judged by the mean of its probabilities."
            )
        outcome = context.get(model.weights).outcome
        if remarks := [*outcome.notes, *_guessing(outcome)]:
            subject = self.spec.method.name + (f" on {model.source.name}" if model.source else "")
            yield f"{subject}: {'; '.join(remarks)}."
        if outcome.input_size:
            yield f"{evaluation.target.name}: rows with tiles=native get its tiles at {store.side} px."

    def _relation(self) -> Relation | None:
        source, target = self.evaluation.models[0].source, self.evaluation.target
        if source is None:
            return None
        if len({tiles.info.disease.casefold() for tiles in (source, target) if tiles.info.disease}) > 1:
            return "cross-disease"
        cohort = source.info.cohort
        if source.name == target.name or (cohort == target.info.cohort and cohort not in (None, COHORT)):
            return "in-domain"
        return "cross-dataset"

    def _command(self, context: Context, changes: Mapping[str, object]) -> str:
        """It makes the record again. A file stands in it by its name alone, since records are shared."""
        plan, protocol, spec, evaluator = self.plan, self.protocol, self.spec, self.evaluation.evaluator
        flags = {"method": as_shared(spec.method), "protocol": as_shared(type(protocol)), **plan.flags}
        if plan.evaluations:
            flags["eval"] = ",".join(as_shared(type(one)) for one in plan.evaluators_of(protocol))
        if spec.init:
            flags["init"] = as_shared(spec.init.method)
        if self.seed:
            flags["seed"] = str(self.seed)
        if context.hardware.precision != context.chip.fastest_precision:
            flags["precision"] = context.hardware.precision
        values = dict(flat(plan.suite.model_dump()))
        for scope, config in [
            ("protocol", protocol.config),
            ("method", spec.config),
            ("init", spec.init.config if spec.init else Settings()),
            (evaluator.name, evaluator.config),
        ]:
            values |= {
                f"{scope}.{key}": value
                for key, value in flat(config.model_dump())
                if key in keys_of(type(config))
            }
        words = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
        asked = {f"method.{key}" for key in spec.asked}
        if spec.init:
            asked |= {f"init.{key}" for key in spec.init.asked}
        for key in sorted({*changes, *asked} & values.keys()):
            words += ["--set", f"{key}={setting_text(values[key])}"]
        return shlex.join(["bench", "run", *words])


def _fingerprint(designs: Collection[Design], context: Context) -> str:
    """A lone set of splits or of tiles keeps its own."""
    found = {tuple(dict.fromkeys(str(node.content(context)) for node in design)) for design in designs}
    [first, *others] = sorted(found)
    return first[0] if len(first) == 1 and not others else digest(sorted(found))


def _guessing(outcome: Outcome) -> list[str]:
    """A small network can fail so at a low temperature, while its features still vary."""
    if outcome.chance is None or outcome.final_loss is None or outcome.final_loss < outcome.chance:
        return []
    return [
        f"its loss ended at {outcome.final_loss:.1f}, no better than the {outcome.chance:.1f} of guessing, "
        "so try a higher temperature or a longer run"
    ]


def _by_name(names: Sequence[str], repeats: Sequence[Mapping[str, float | None]]) -> dict[str, Metric]:
    return {name: Metric.of([repeat.get(name) for repeat in repeats]) for name in names}


def setting_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(setting_text, value))
    return value.name if isinstance(value, Path) else str(value)
