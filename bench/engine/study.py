"""What a protocol works with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bench.engine import probing
from bench.engine.data import Source, Target
from bench.engine.plan import Entrant, Plan
from bench.engine.pretraining import Weights, pretrain
from bench.engine.probing import Evaluation
from bench.engine.provenance import commit, packages
from bench.engine.search import Tuned, tune
from bench.evaluation.probe import CS
from bench.interfaces.protocol import Protocol
from bench.results.record import Cost, Metric, Provenance, Record, Relation, Value
from bench.training.hardware import Hardware
from bench.training.spread import COLLAPSED_BELOW


@dataclass(frozen=True, eq=False)
class Pretrained:
    source: Source | None
    weights: Weights
    tuned: Tuned


@dataclass(frozen=True, eq=False)
class Study:
    """One method under one protocol. Steps are cached, so protocols that ask for the same one share it."""

    plan: Plan
    protocol: Protocol
    entrant: Entrant
    hardware: Hardware
    all_sources: Sequence[Source] = field(repr=False)
    targets: Sequence[Target] = field(repr=False)

    @property
    def sources(self) -> Sequence[Source | None]:
        """A method that does not train has the one source `None`."""
        return self.all_sources if self.entrant.trains else [None]

    def pretrain(self, source: Source | None) -> Pretrained:
        method, suite = self.entrant.method, self.plan.suite
        tuned = tune(self.entrant, source, suite, self.hardware) if source else Tuned(self.entrant.config)
        title = f"Pretraining {method.name} on {source.name}" if source else method.name
        weights = pretrain(method, tuned.config, source, suite, self.hardware, self.plan.seed, title=title)
        return Pretrained(source, weights, tuned)

    def probe(self, model: Pretrained, target: Target, cs: Sequence[float] = CS) -> Evaluation:
        """Logistic regression on the frozen features, once for each of the target's Monte Carlo draws."""
        origin = f" from {model.source.name}" if model.source else ""
        title = f"{self.entrant.method.name}{origin} on {target.name}"
        features = probing.features(model.weights, target, self.hardware, title)
        return probing.probe(features, target, target.draws, cs, self.hardware, title)

    def record(
        self, model: Pretrained, target: Target, evaluation: Evaluation, setting: Mapping[str, Value]
    ) -> Record:
        """`setting` tells this record from the protocol's others for the same source and target."""
        source, outcome, scores = model.source, model.weights.outcome, evaluation.scores
        notes = (*(source.notes if source else ()), *target.notes, *model.tuned.notes)
        method = self.entrant.method
        if outcome.notes:
            subject = f"{method.name} on {source.name}" if source else method.name
            notes += (f"{subject}: {'; '.join(outcome.notes)}.",)
        from_checkpoint = bool(method.stages) and not self.entrant.trains
        record = Record(
            suite=self.plan.suite_name,
            protocol=self.protocol.name,
            protocol_version=self.protocol.version,
            method=method.name,
            variant=dict(self.entrant.variant),
            source=source.name if source else None,
            target=target.name,
            relation=_relation(source, target),
            setting=dict(setting),
            metrics={
                name: Metric.of([r.test[name] for r in scores.repeats]) for name in scores.repeats[0].test
            },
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
            ),
            notes=tuple(dict.fromkeys(notes)),
            provenance=Provenance(
                config={
                    "suite": self.plan.suite.budget,
                    "protocol": self.protocol.config.model_dump(mode="json"),
                    "method": model.tuned.config.model_dump(mode="json"),
                },
                changes=dict(self.plan.changes),
                search=model.tuned.search,
                data={"target": target.fingerprint, **({"source": source.fingerprint} if source else {})},
                seed=self.plan.seed,
                code=self.entrant.code,
                weights=outcome.content,
                commit=commit(),
                packages=packages(),
                device=outcome.device if source else self.hardware.description,
                precision=self.hardware.precision,
            ),
        )
        return record.with_predictions(evaluation.predictions)


def _relation(source: Source | None, target: Target) -> Relation | None:
    if source is None:
        return None
    if source.name == target.name:
        return "in-domain"
    diseases = {tiles.info.disease.casefold() for tiles in (source, target) if tiles.info.disease}
    return "cross-disease" if len(diseases) > 1 else "cross-dataset"
