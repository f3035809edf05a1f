"""`bench.dry_run()`: the protocols run as they would, but each step is only looked up in the cache."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from bench.cache import NotCached, only_looking
from bench.engine.data import Data, Tiles
from bench.engine.halving import PASSES
from bench.engine.plan import Plan, Wanted, make_plan
from bench.engine.request import seeds_of
from bench.engine.runner import applicable_protocols, require_runnable
from bench.engine.search import is_searched
from bench.engine.study import Cells, Study, is_one_cohort
from bench.errors import BenchError, Diverged, Unavailable
from bench.evaluation.recipes import RoundingCheck
from bench.interfaces.dataset import Dataset, DatasetInfo
from bench.interfaces.method import Method
from bench.interfaces.protocol import EvaluationName, Protocol
from bench.interfaces.settings import Settings
from bench.results.boards import assignments
from bench.tiles.catalogue import OpenedDataset, how_to_get, is_ready
from bench.tiles.manifest import Manifest
from bench.tiles.store import TileStore
from bench.training.hardware import Hardware, on_this_machine, wanted_hardware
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
class Unscored:
    """Stands for a record."""

    source: str | None
    target: str
    setting: Mapping[str, Any]


@dataclass(frozen=True)
class Pretraining:
    method: str
    source: str
    stain: str | None
    settings: tuple[tuple[str, Any], ...]
    """Those of the protocol that are not the method's own."""
    reads_labels: bool = True
    """In the search for its learning rate."""

    def __str__(self) -> str:
        changes = dict(self.settings) | ({"stain": self.stain} if self.stain else {})
        text = f"{self.method} on {self.source}" + (f" ({assignments(changes)})" if changes else "")
        return text if self.reads_labels else f"{text} without a search"


@dataclass(frozen=True, eq=False)
class Rehearsal(Study):
    steps: list[Step] = field(default_factory=list)
    pretrainings: list[Pretraining] = field(default_factory=list)
    stain: str | None = None
    suffix: str = ""
    """Tells the steps of several seeds apart."""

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

    def _pretrain(self, source: Any, settings: Mapping[str, Any], *, reads_labels: bool) -> Any:
        searches = reads_labels and is_searched(self.entrant, self.plan.suite)
        step = "load" if not source else "search, pretrain" if searches else "pretrain"
        if source:
            config = self.entrant.config
            changed = tuple(
                (key, value) for key, value in settings.items() if getattr(config, key, ()) != value
            )
            self.pretrainings.append(
                Pretraining(self.entrant.method.name, source.name, self.stain, changed, reads_labels)
            )
        compute = partial(super()._pretrain, source, settings, reads_labels=reads_labels)
        model = self._look(step, self._subject(source, settings), compute, source)
        return model or Pending("", source=source, settings=settings)

    def saw_labels(self, model: Any, target: Any) -> bool:
        if isinstance(model, Pending) or isinstance(target, Pending):
            return (
                self.entrant.method.supervised
                and bool(model.source)
                and self._shares_labels(model.source, target)
            )
        return super().saw_labels(model, target)

    def _shares_labels(self, source: Any, target: Any) -> bool:
        if isinstance(source, Pending) or isinstance(target, Pending):
            return is_one_cohort(source, target)
        return super()._shares_labels(source, target)

    def _evaluation(self, name: EvaluationName, model: Any, target: Any, fraction: float = 1) -> Any:
        compute = partial(super()._evaluation, name, model, target, fraction)
        return self._look(name, self._cell(model, target, fraction), compute, model, target) or Pending(name)

    def probe(self, model: Any, target: Any, under: Perturbation | None = None) -> Any:
        if under is None:
            return self.evaluation("probe", model, target)
        subject = f"{self._cell(model, target)} under {under}"
        compute = partial(super().probe, model, target, under)
        return self._look("retest", subject, compute, model, target) or Pending("probe")

    def in_16_bits(self, model: Any, target: Any, check: RoundingCheck) -> Any:
        compute = partial(super().in_16_bits, model, target, check)
        found = self._look("halve", self._cell(model, target), compute, model, target)
        return found or dict.fromkeys(PASSES, Pending("probe"))

    def show_reconstructions(self, models: Any) -> None:
        pass

    def record(self, model: Any, target: Any, evaluation: Any, setting: Any = None) -> Any:
        name = evaluation.name if isinstance(evaluation, Pending) else evaluation.scores.evaluation
        source = model.source.name if model.source else None
        return Unscored(source, target.name, {"evaluation": name, **self._setting(model, setting)})

    def _look(self, step: str, subject: str, compute: Callable[[], Any], *needs: object) -> Any:
        if self.stain:
            subject += f" ({self.stain})"
        return _look(self.steps, step, subject + self.suffix, compute, *needs, optional=self.entrant.optional)


def dry_run(
    method: Wanted[Method] | None = None,
    protocol: Wanted[Protocol] | None = None,
    *,
    suite: str | os.PathLike[str] = "demo",
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    evaluation: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | Iterable[int] = 0,
    device: str = "auto",
    precision: str = "auto",
    devices: int = 1,
    accumulate: int = 1,
    compile: str = "auto",
    executor: str | None = None,
    slurm: Mapping[str, object] | None = None,
) -> list[Step]:
    """The steps that `run` would take with these arguments. It computes and downloads nothing.

    The run would fail if a step's state is "missing" or "fails".
    """
    seeds, wanted = seeds_of(seed), wanted_hardware(device, precision, devices, accumulate, compile)
    try:
        hardware = on_this_machine(wanted)
    except BenchError:
        if executor is None:
            raise
        hardware = wanted  # a login node need not have the GPU that its jobs will
    plan = make_plan(method, protocol, os.fspath(suite), source, target, settings or {}, seeds[0], evaluation)
    require_runnable(plan, wanted, executor, slurm or {})
    steps = [
        Step(step="load", subject=name, state="fails", advice=str(error))
        for name, error in plan.broken.items()
    ]
    present = replace(plan, targets=tuple(filter(is_ready, plan.targets)))
    data = Data(present, hardware)
    unstored = Data(
        replace(present, suite=plan.suite.model_copy(update={"stain": None})), hardware, _unstored
    )

    def prepared(dataset: type[Dataset], role: Callable[[Data, type[Dataset]], Any]) -> Any:
        def compute() -> Any:
            try:
                return role(data, dataset)
            except NotCached:
                role(unstored, dataset)  # its splits may fail already
                raise

        pending = Pending(dataset.name, dataset.info)
        if is_ready(dataset):
            return _look(steps, "store", dataset.name, compute) or pending
        steps.append(Step(step="store", subject=dataset.name, state="missing", advice=how_to_get(dataset)))
        return pending

    with only_looking():
        sources = [prepared(dataset, Data.source) for dataset in plan.sources]
        targets = [prepared(dataset, Data.target) for dataset in plan.targets]
    if present.targets != plan.targets:  # the test tiles of a missing target may lie in any source
        sources = [Pending(dataset.name, dataset.info) for dataset in plan.sources]
    first = Rehearsal(plan, plan.protocols[0], plan.entrants[0], hardware, sources, targets, steps=steps)
    for one in seeds:
        suffix = f", seed {one}" if len(seeds) > 1 else ""
        _rehearse(replace(first, plan=replace(plan, seed=one), suffix=suffix))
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
                applies |= _walk(replace(first, protocol=experiment, entrant=entrant))
    return protocols


def _walk(study: Rehearsal) -> bool:
    """Whether the protocol applies to the method."""
    subject, cells, applies = f"{study.protocol.name} for {study.entrant.method.name}", Cells(), False
    try:
        for record in study.protocol.run(study):
            cells.fill(record.source, record.target, record.setting)
            applies = True
    except (NotCached, AttributeError, BenchError) as error:
        reads_ahead = isinstance(error, AttributeError) and isinstance(error.obj, Pending | Unscored | None)
        if reads_ahead or isinstance(error, NotCached):
            study.steps.append(Step(step="further steps", subject=subject, state="to do"))
        else:
            study.steps.append(Step(step="run", subject=subject, state="fails", advice=str(error)))
        return True
    return applies


def _unstored(opened: OpenedDataset, manifest: Manifest, size: int) -> TileStore:
    """Enough of a store to draw the splits."""
    return TileStore(np.empty((0, 3, size, size), np.uint8), manifest, "")


def _look(
    steps: list[Step],
    step: str,
    subject: str,
    compute: Callable[[], Any],
    *needs: object,
    optional: bool = False,
) -> Any:
    """The step's result if it is cached, else `None`."""
    try:
        if any(isinstance(need, Pending) for need in needs):
            raise NotCached
        result = compute()
    except NotCached:
        steps.append(Step(step=step, subject=subject, state="to do"))
    except (BenchError, Diverged) as error:
        skipped = optional and isinstance(error, Unavailable)
        steps.append(
            Step(step=step, subject=subject, state="skipped" if skipped else "fails", advice=str(error))
        )
    else:
        steps.append(Step(step=step, subject=subject, state="cached"))
        return result
    return None
