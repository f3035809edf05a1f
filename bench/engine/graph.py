"""Runs each protocol once, to learn the steps of a run."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch

from bench.backbones import Misfit
from bench.cache import NotCached
from bench.engine.handles import Source, Target
from bench.engine.method_spec import MethodSpec, specify
from bench.engine.plan import Plan
from bench.engine.step import Context, Node, Step, reported, walk
from bench.engine.study import Study
from bench.errors import BenchError
from bench.interfaces.dataset import Dataset
from bench.interfaces.method import Setup
from bench.interfaces.protocol import Protocol
from bench.registry import DATASETS, METHODS
from bench.results.boards import assignments
from bench.steps.data import Overlaps, Select, TestTiles, TrainingTiles
from bench.steps.record import Cell
from bench.steps.splits import SuiteSplits, TuningSplits
from bench.tiles.catalogue import is_ready


@dataclass
class Experiment:
    """What a protocol asks for, for one method and seed."""

    study: Study
    cells: list[Cell] = field(default_factory=list)
    error: Exception | None = None
    """What ended its planning."""

    @property
    def roots(self) -> list[Node[Any]]:
        return [*self.cells, *self.study.pictures.values()]

    @property
    def subject(self) -> str:
        return f"{self.study.spec.name} under {self.study.protocol.name}"


class Graph:
    def __init__(self, plan: Plan, context: Context) -> None:
        self.plan, self.context, suite = plan, context, plan.suite
        self.targets = list(map(self._target, plan.targets))
        self.sources = []
        for tiles in map(self._select, plan.sources):
            held_out = tuple(
                TestTiles(self._select(dataset), fixed=str(tiles) in self._fixed_for(dataset))
                for dataset in plan.held_out
            )
            self.sources.append(Source(tiles, suite, suite.stain, TrainingTiles(tiles, held_out)))
        self.experiments: list[Experiment] = []
        self.misfits: dict[str, str] = {}
        """The methods of `all` that cannot start from the encoder of `--init`, and why."""
        self.specs = list(filter(self._can_start, plan.methods))

    @property
    def data(self) -> list[Node[Any]]:
        """The splits and the training tiles, in which any leak shows before a tile is stored."""
        return [*(one.folds[0] for one in self.designs), *(one.training for one in self.sources)]

    @property
    def designs(self) -> list[Target]:
        """Each target once for each way in which the run's cells test on it."""
        sources = [dataset.name for dataset in self.plan.named_sources] or [""]
        cells = (target.tested_from(source) for target in self.targets for source in sources)
        return list({target.folds[0].id: target for target in cells}.values())

    @property
    def stores(self) -> list[Step[Any]]:
        roots = (one.store for one in (*self.targets, *self.sources))
        return [node for node in walk(roots) if isinstance(node, Step)]

    @property
    def nodes(self) -> list[Node[Any]]:
        """Each once, after its inputs."""
        return list(
            walk([*self.data, *self.stores, *(root for one in self.experiments for root in one.roots)])
        )

    def study(self, protocol: Protocol, spec: MethodSpec, seed: int) -> Study:
        targets = self.targets if spec.trains else self.designs  # a frozen encoder stands in every cell
        return Study(self.plan, protocol, spec, seed, self.sources, targets, self.context)

    def add_protocols(self) -> None:
        for protocol in filter(self.plan.evaluators_of, self.plan.protocols):
            applies = False
            for spec, seed in product(self.specs, self.plan.seeds):
                if applies or not spec.implied:  # or the floors would stand beside nothing
                    self.experiments.append(experiment := _planned(self.study(protocol, spec, seed)))
                    applies = applies or bool(experiment.cells or experiment.error)
        listed = (node for node in self.nodes if isinstance(node, Step) and node.verb)
        self.context.numbers = {step.id: number for number, step in enumerate(listed, start=1)}

    def _can_start(self, spec: MethodSpec) -> bool:
        """From the encoder of `--init`. If not, and the user named the method, the run ends here."""
        if (start := self.study(self.plan.protocols[0], spec, self.plan.seeds[0]).start(0)) is None:
            return True
        size = self.plan.suite.batch_size
        setup = Setup(**dict(self.plan.suite.architecture), tiles=size, classes=2, batch_size=size, steps=1)
        try:
            point = self.context.get(start)
            with torch.random.fork_rng(devices=[]):
                point.build(spec.method, start.fill_in(spec.config, self.context), setup)
        except NotCached:  # a dry run downloads nothing
            pass
        except Misfit as error:
            reason = f"{spec.name} cannot start from {start.model}: {error}."
            if spec.optional:
                self.misfits[spec.name] = reason
                return False
            trainable = (kind for kind in METHODS.installed.values() if kind.stages)
            fitting = point.fitting((kind, specify(kind, self.plan.suite, {}).config) for kind in trainable)
            raise BenchError(f"{reason} These methods can: {', '.join(fitting)}.") from None
        return True

    def lacking_evaluations(self) -> Iterator[tuple[str, str]]:
        """What `--eval` asks of a protocol in vain, and why."""
        for protocol in self.plan.protocols:
            offered = [evaluator.name for evaluator in self.plan.evaluators_of(protocol)]
            if lacking := [name for name in self.plan.evaluations if name not in offered]:
                reason = f"The protocol has only {', '.join(protocol.evaluations or ())}."
                yield f"{', '.join(lacking)} under {protocol.name}", reason

    def _target(self, dataset: type[Dataset]) -> Target:
        suite, tiles = self.plan.suite, self._select(dataset)
        kind = TuningSplits if suite.tuning else SuiteSplits
        splits = kind(tiles, fixed=False, folds=suite.folds, repeats=suite.repeats, seed=suite.split_seed)
        others = [
            *self.plan.targets,
            *(DATASETS.get(name) for name in suite.targets if name in DATASETS.names),
        ]
        cohort = {other.name: self._select(other) for other in others if other.name != dataset.name}
        relatives = [
            one for one in cohort.values() if one.shares_cohort_with(tiles) and is_ready(one.dataset)
        ]
        return Target(
            tiles, suite, suite.stain, (splits,), self.context, tuple(relatives), self._fixed_for(dataset)
        )

    def _fixed_for(self, target: type[Dataset]) -> frozenset[str]:
        """A target that is a source too keeps one test part in its own cell, and for a pool of its tiles."""
        tiles, sources = self._select(target), self.plan.named_sources
        if target.name not in (source.name for source in sources):
            return frozenset()
        names = {target.name}
        with suppress(NotCached, BenchError):  # the steps that need the data will say what is wrong
            if self.context.get(tiles).has_official_test:
                return frozenset()
            for other in (self._select(source) for source in sources if source.name != target.name):
                if self.context.get(Overlaps(other, tiles)):
                    names.add(str(other))
        return frozenset(names)

    def _select(self, dataset: type[Dataset]) -> Select:
        suite = self.plan.suite
        fixed_test = dataset.name in suite.sources
        return Select(dataset, fixed_test, suite.max_training_tiles, suite.max_test_tiles, suite.split_seed)


def _planned(study: Study) -> Experiment:
    experiment, places = Experiment(study), Counter[str]()
    designs = Counter(target.name for target in study.targets)
    try:
        for cell in study.protocol.run(study):
            if not isinstance(cell, Cell):
                raise BenchError(
                    f"The protocol gives a {type(cell).__name__}. Yield what study.record returns."
                )
            if leak := study.leak_in(cell.evaluation):
                study.skip(leak)
                continue
            places[cell.place] += 1
            if places[cell.place] > 1:
                is_same = any(cell.id == earlier.id for earlier in experiment.cells)
                if is_same and places[cell.place] <= designs[cell.evaluation.target.name]:
                    continue  # the protocol has split both designs of a target in one way of its own
                raise BenchError(
                    f"The protocol gives two records on {cell.evaluation.target.name} with the setting "
                    f"{assignments(cell.setting)}. Pass study.record a setting that tells them apart."
                )
            experiment.cells.append(cell)
    except NotCached as error:  # in a dry run, it has asked about data that is not there yet
        experiment.error = error
    except (Exception, SystemExit) as error:
        experiment.error = reported(error)
    return experiment
