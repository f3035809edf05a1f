"""From the results of the steps to a record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bench.cache import digest
from bench.engine.command import command_for
from bench.engine.costing import flops_of
from bench.engine.data import Source, Target
from bench.engine.plan import Entrant, Plan
from bench.engine.pretraining import LOOP_CODE, Weights
from bench.engine.provenance import commit, packages
from bench.engine.scoring import Evaluation
from bench.engine.search import Tuned
from bench.evaluation.bootstrap import resample
from bench.evaluation.metrics import METRICS
from bench.interfaces.protocol import Protocol, Value
from bench.results.record import Cost, Interval, Metric, Provenance, Record, Relation, bearing_on
from bench.suites.overrides import keys_of
from bench.training.hardware import Hardware
from bench.training.spread import COLLAPSED_BELOW


@dataclass(frozen=True, eq=False)
class Pretrained:
    source: Source | None
    weights: Weights
    tuned: Tuned
    settings: Mapping[str, Value]
    """Those that the protocol chose. They do not label its row."""


def make_record(
    plan: Plan,
    protocol: Protocol,
    entrant: Entrant,
    hardware: Hardware,
    model: Pretrained,
    target: Target,
    evaluation: Evaluation,
    setting: Mapping[str, Value],
) -> Record:
    source, outcome, scores = model.source, model.weights.outcome, evaluation.scores
    notes = tuple(note for tiles in (source, target) if tiles for note in (*tiles.notes, *tiles.stain_notes))
    notes += (*model.tuned.notes, *evaluation.notes, *protocol.notes())
    method = entrant.method
    if outcome.notes:
        subject = f"{method.name} on {source.name}" if source else method.name
        notes += (f"{subject}: {'; '.join(outcome.notes)}.",)
    variant = {key: value for key, value in entrant.variant.items() if key not in model.settings}
    used = model.tuned.config.model_dump(mode="json") | outcome.settings
    if outcome.input_size:
        side = target.store.tiles.shape[-1]
        variant["tiles"], used["native_tile_size"] = "native", side
        notes += (f"{target.name}: rows with tiles=native get its tiles at {side} px.",)
    from_checkpoint = bool(method.stages) and not entrant.trains
    own_keys = {*keys_of(type(plan.suite)), *(f"protocol.{key}" for key in keys_of(protocol.Config))}
    changes = {key: value for key, value in plan.changes.items() if key in own_keys}
    estimate = resample(evaluation.predictions, target.fingerprint)
    record = Record(
        suite=plan.suite_name,
        protocol=protocol.name,
        protocol_version=protocol.version,
        method=method.name,
        variant=variant,
        source=source.name if source else None,
        target=target.name,
        relation=_relation(source, target),
        setting={"evaluation": scores.evaluation, **setting},
        sweep=protocol.sweep,
        metrics=_by_name(METRICS, [repeat.test for repeat in scores.repeats]),
        interval=Interval.of(estimate) if estimate else None,
        recall=_by_name(target.manifest.classes, [repeat.recall for repeat in scores.repeats]),
        rounding=scores.rounding,
        chosen={name: [r.chosen[name] for r in scores.repeats] for name in scores.repeats[0].chosen},
        floor=method.floor,
        supervised=method.supervised and outcome.setup.steps > 0,
        outside_data="a checkpoint" if from_checkpoint else method.outside_data,
        synthetic=target.info.synthetic or bool(source and source.info.synthetic),
        feature_spread=scores.feature_spread,
        collapsed=scores.feature_spread < COLLAPSED_BELOW,
        cost=Cost(
            parameters=outcome.parameters,
            tiles=outcome.setup.tiles,
            steps=outcome.setup.steps,
            seconds=round(outcome.seconds, 1),
            flops=flops_of(model.weights, source),
        ),
        notes=tuple(dict.fromkeys(notes)),
        provenance=Provenance(
            command=command_for(plan, protocol, entrant, hardware, changes),
            config={
                "suite": plan.suite.budget,
                "protocol": protocol.config.model_dump(mode="json"),
                "method": used,
            },
            changes=bearing_on(setting.get("evaluation", scores.evaluation), changes, plan.suite.budget),
            search=model.tuned.search,
            data={"target": target.fingerprint, **({"source": source.fingerprint} if source else {})},
            seed=plan.seed,
            code=digest([entrant.code, LOOP_CODE if source else None, model.weights.side_files]),
            weights=outcome.content,
            commit=commit(),
            packages=packages(),
            device=outcome.device if source else hardware.description,
            precision=hardware.precision,
        ),
    )
    return record.with_predictions(evaluation.predictions)


def _by_name(names: Sequence[str], repeats: Sequence[Mapping[str, float | None]]) -> dict[str, Metric]:
    return {name: Metric.of([repeat.get(name) for repeat in repeats]) for name in names}


def _relation(source: Source | None, target: Target) -> Relation | None:
    if source is None:
        return None
    if source.name == target.name:
        return "in-domain"
    diseases = {tiles.info.disease.casefold() for tiles in (source, target) if tiles.info.disease}
    return "cross-disease" if len(diseases) > 1 else "cross-dataset"
