"""`bench.dry_run()`: the protocols run as they would, but each step is only looked up in the cache."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

from bench.cache import NotCached, only_looking
from bench.engine.data import Data, Tiles
from bench.engine.halving import PASSES
from bench.engine.plan import Plan, Wanted, make_plan
from bench.engine.runner import applicable_protocols
from bench.engine.study import Study
from bench.errors import BenchError
from bench.evaluation.recipes import RoundingCheck
from bench.interfaces.dataset import Dataset, DatasetInfo
from bench.interfaces.method import Method
from bench.interfaces.protocol import EvaluationName, Protocol
from bench.interfaces.settings import Settings
from bench.results.boards import assignments
from bench.tiles.catalogue import how_to_get, is_ready
from bench.training.hardware import Hardware, choose_hardware
from bench.transforms.perturbation import Perturbation


class Step(Settings):
    step: str
    subject: str
    state: Literal["cached", "to do", "missing", "fails", "skipped"]
    advice: str | None = None
    """What to do about a step that is missing or fails, or why it is skipped."""


@dataclass(frozen=True)
class Pending:
    """Stands for a dataset, a model or an evaluation that is not there yet."""

    name: str
    info: DatasetInfo | None = None
    source: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pretraining:
    method: str
    source: str
    stain: str | None
    settings: tuple[tuple[str, Any], ...]
    """Those of the protocol that are not the method's own."""

    def __str__(self) -> str:
        changes = dict(self.settings) | ({"stain": self.stain} if self.stain else {})
        return f"{self.method} on {self.source}" + f" ({assignments(changes)})" * bool(changes)


@dataclass(frozen=True, eq=False)
class Rehearsal(Study):
    steps: list[Step] = field(default_factory=list)
    pretrainings: list[Pretraining] = field(default_factory=list)
    stain: str | None = None

    def stained(self, stain: str | None) -> Self:
        def look(tiles: Any) -> Any:
            if isinstance(tiles, Pending) and not stain:
                return tiles
            step = partial(Tiles.stained, tiles, stain, self.hardware)
            found = (
                _look(self.steps, "normalise", f"{tiles.name} ({stain})", step, tiles) if stain else step()
            )
            return found or Pending(tiles.name, tiles.info)

        sources, targets = ([*map(look, part)] for part in (self.all_sources, self.targets))
        return replace(self, all_sources=sources, targets=targets, stain=stain)

    def pretrain(self, source: Any, **settings: Any) -> Any:
        step = "load" if not source else "search, pretrain" if self.plan.suite.search.factors else "pretrain"
        if source:
            config = self.entrant.config
            changed = tuple(
                (key, value) for key, value in settings.items() if getattr(config, key, ()) != value
            )
            self.pretrainings.append(Pretraining(self.entrant.method.name, source.name, self.stain, changed))
        compute = partial(super().pretrain, source, **settings)
        model = self._look(step, self._subject(source, settings), compute, source)
        return model or Pending("", source=source, settings=settings)

    def saw_labels(self, model: Any, target: Any) -> bool:
        if isinstance(model, Pending) or isinstance(target, Pending):
            return self.entrant.method.supervised and bool(model.source) and model.source.name == target.name
        return super().saw_labels(model, target)

    def evaluation(self, name: EvaluationName, model: Any, target: Any, fraction: float = 1) -> Any:
        compute = partial(super().evaluation, name, model, target, fraction)
        return self._look(name, self._cell(model, target, fraction), compute, model, target) or Pending(name)

    def probe(self, model: Any, target: Any, under: Perturbation | None = None) -> Any:
        if under is None:
            return self.evaluation("probe", model, target)
        subject = f"{self._cell(model, target)} under {under}"
        return self._look("retest", subject, partial(super().probe, model, target, under), model, target)

    def in_16_bits(self, model: Any, target: Any, check: RoundingCheck) -> Any:
        compute = partial(super().in_16_bits, model, target, check)
        return self._look("halve", self._cell(model, target), compute, model, target) or dict.fromkeys(PASSES)

    def show_reconstructions(self, models: Any) -> None:
        pass

    def record(self, model: Any, target: Any, evaluation: Any, setting: Any = None) -> Any:
        return None

    def _look(self, step: str, subject: str, compute: Callable[[], Any], *needs: object) -> Any:
        return _look(self.steps, step, subject + f" ({self.stain})" * bool(self.stain), compute, *needs)


def dry_run(
    method: Wanted[Method] | None = None,
    protocol: Wanted[Protocol] | None = None,
    *,
    suite: str | os.PathLike[str] = "demo",
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    evaluation: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> list[Step]:
    """The steps that `run` would take with these arguments. It computes and downloads nothing."""
    hardware = choose_hardware(device, precision)
    plan = make_plan(method, protocol, os.fspath(suite), source, target, settings or {}, seed, evaluation)
    steps = [
        Step(step="load", subject=name, state="fails", advice=str(error))
        for name, error in plan.broken.items()
    ]
    data = Data(replace(plan, targets=tuple(filter(is_ready, plan.targets))), hardware)

    def prepared(dataset: type[Dataset], role: Callable[[type[Dataset]], Any]) -> Any:
        if not is_ready(dataset):
            steps.append(
                Step(step="store", subject=dataset.name, state="missing", advice=how_to_get(dataset))
            )
            return Pending(dataset.name, dataset.info)
        return _look(steps, "store", dataset.name, partial(role, dataset)) or Pending(
            dataset.name, dataset.info
        )

    with only_looking():
        sources = [prepared(dataset, data.source) for dataset in plan.sources]
        targets = [prepared(dataset, data.target) for dataset in plan.targets]
    first = Rehearsal(plan, plan.protocols[0], plan.entrants[0], hardware, sources, targets, steps=steps)
    _rehearse(first)
    for subject, reason in first.results.skipped.items():
        steps.append(Step(step="run", subject=subject, state="skipped", advice=reason))
    return list(dict.fromkeys(steps))


def foresee(plan: Plan, hardware: Hardware) -> tuple[list[Pretraining], dict[str, tuple[str, ...]]]:
    """A run's pretrainings, cached or not, and by method the protocols that it goes through."""
    sources: list[Any] = [Pending(dataset.name, dataset.info) for dataset in plan.sources]
    targets: list[Any] = [Pending(dataset.name, dataset.info) for dataset in plan.targets]
    first = Rehearsal(
        plan, plan.protocols[0], plan.entrants[0], hardware, sources, targets, stain=plan.suite.stain
    )
    protocols = _rehearse(first)
    return list(dict.fromkeys(first.pretrainings)), protocols


def _rehearse(first: Rehearsal) -> dict[str, tuple[str, ...]]:
    """Fills the lists that all studies share with the first."""
    plan = first.plan
    protocols: dict[str, tuple[str, ...]] = {entrant.method.name: () for entrant in plan.entrants}
    with only_looking():
        for experiment in applicable_protocols(plan, first.results):
            applies = False
            for entrant in (entrant for entrant in plan.entrants if applies or not entrant.implied):
                protocols[entrant.method.name] += (experiment.name,)
                try:
                    applies |= bool(
                        list(experiment.run(replace(first, protocol=experiment, entrant=entrant)))
                    )
                except (NotCached, AttributeError):  # it reads a result that is not there yet
                    subject, applies = f"{experiment.name} for {entrant.method.name}", True
                    first.steps.append(Step(step="further steps", subject=subject, state="to do"))
    return protocols


def _look(steps: list[Step], step: str, subject: str, compute: Callable[[], Any], *needs: object) -> Any:
    """The step's result if it is cached, else `None`."""
    try:
        if any(isinstance(need, Pending) for need in needs):
            raise NotCached
        result = compute()
    except NotCached:
        steps.append(Step(step=step, subject=subject, state="to do"))
    except BenchError as error:
        steps.append(Step(step=step, subject=subject, state="fails", advice=str(error)))
    else:
        steps.append(Step(step=step, subject=subject, state="cached"))
        return result
    return None
