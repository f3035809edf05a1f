"""`bench.dry_run()`: the protocols run as they would, but each step is only looked up in the cache."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from bench.cache import NotCached, only_looking
from bench.engine.data import Data
from bench.engine.plan import Wanted, make_plan
from bench.engine.study import Study
from bench.errors import BenchError
from bench.evaluation.probe import CS
from bench.interfaces.dataset import Dataset, DatasetInfo
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol
from bench.interfaces.settings import Settings
from bench.tiles.catalogue import how_to_get, is_ready
from bench.training.hardware import choose_hardware


class Step(Settings):
    step: str
    subject: str
    state: Literal["cached", "to do", "missing", "fails"]
    advice: str | None = None
    """What to do about a step that is missing or fails."""


@dataclass(frozen=True)
class Pending:
    """Stands for a dataset or a model that is not there yet."""

    name: str
    info: DatasetInfo | None = None


@dataclass(frozen=True, eq=False)
class Rehearsal(Study):
    steps: list[Step] = field(default_factory=list)

    def pretrain(self, source: Any) -> Any:
        subject = self.entrant.method.name + (f" on {source.name}" if source else "")
        step = "load" if not source else "search, pretrain" if self.plan.suite.search.factors else "pretrain"
        model = _look(self.steps, step, subject, partial(super().pretrain, source), source)
        return model or Pending(source.name if source else "")

    def probe(self, model: Any, target: Any, cs: Sequence[float] = CS) -> Any:
        origin = model.name if isinstance(model, Pending) else model.source and model.source.name
        subject = f"{self.entrant.method.name}{f' from {origin}' if origin else ''} on {target.name}"
        return _look(self.steps, "probe", subject, partial(super().probe, model, target, cs), model, target)

    def record(self, model: Any, target: Any, evaluation: Any, setting: Any) -> Any:
        return None


def dry_run(
    method: Wanted[Method] | None = None,
    protocol: Wanted[Protocol] | None = None,
    *,
    suite: str | os.PathLike[str] = "demo",
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> list[Step]:
    """The steps that `run` would take with these arguments. It computes and downloads nothing."""
    hardware = choose_hardware(device, precision)
    plan = make_plan(method, protocol, os.fspath(suite), source, target, settings or {}, seed)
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
        for experiment in plan.protocols:
            for entrant in plan.entrants:
                try:
                    list(
                        experiment.run(
                            Rehearsal(plan, experiment, entrant, hardware, sources, targets, steps)
                        )
                    )
                except (NotCached, AttributeError):  # it reads a result that is not there yet
                    subject = f"{experiment.name} for {entrant.method.name}"
                    steps.append(Step(step="further steps", subject=subject, state="to do"))
    return list(dict.fromkeys(steps))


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
