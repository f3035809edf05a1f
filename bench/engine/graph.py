"""Runs each protocol once, to learn the steps of a run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from bench.cache import NotCached
from bench.engine.handles import Source, Target
from bench.engine.plan import MethodSpec, Plan
from bench.engine.step import Context, Node, Step, reported, walk
from bench.engine.study import Study
from bench.errors import BenchError
from bench.interfaces.dataset import Dataset
from bench.interfaces.protocol import Protocol
from bench.results.boards import assignments
from bench.steps.data import Select, TestTiles, TrainingTiles
from bench.steps.record import Cell
from bench.steps.splits import MonteCarlo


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
        self.targets = []
        for tiles in map(self._select, plan.targets):
            splits = MonteCarlo(tiles, suite.repeats, suite.split_seed)
            self.targets.append(Target(tiles, suite, suite.stain, (splits,), context))
        held_out = tuple(TestTiles(self._select(dataset)) for dataset in plan.held_out)
        self.sources = [
            Source(tiles, suite, suite.stain, TrainingTiles(tiles, held_out))
            for tiles in map(self._select, plan.sources)
        ]
        self.experiments: list[Experiment] = []

    @property
    def data(self) -> list[Node[Any]]:
        """The splits and the training tiles, in which any leak shows before a tile is stored."""
        return [*(one.folds[0] for one in self.targets), *(one.training for one in self.sources)]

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
        return Study(self.plan, protocol, spec, seed, self.sources, self.targets, self.context)

    def add_protocols(self) -> None:
        for protocol in filter(self.plan.evaluators_of, self.plan.protocols):
            applies = False
            for spec, seed in product(self.plan.methods, self.plan.seeds):
                if applies or not spec.implied:  # or the floors would stand beside nothing
                    self.experiments.append(experiment := _planned(self.study(protocol, spec, seed)))
                    applies = applies or bool(experiment.cells or experiment.error)
        listed = (node for node in self.nodes if isinstance(node, Step) and node.verb)
        self.context.numbers = {step.id: number for number, step in enumerate(listed, start=1)}

    def lacking_evaluations(self) -> Iterator[tuple[str, str]]:
        """What `--eval` asks of a protocol in vain, and why."""
        for protocol in self.plan.protocols:
            offered = [evaluator.name for evaluator in self.plan.evaluators_of(protocol)]
            if lacking := [name for name in self.plan.evaluations if name not in offered]:
                reason = f"The protocol has only {', '.join(protocol.evaluations or ())}."
                yield f"{', '.join(lacking)} under {protocol.name}", reason

    def _select(self, dataset: type[Dataset]) -> Select:
        suite = self.plan.suite
        fixed_test = dataset.name in suite.sources
        return Select(dataset, fixed_test, suite.max_training_tiles, suite.max_test_tiles, suite.split_seed)


def _planned(study: Study) -> Experiment:
    experiment, places = Experiment(study), set()
    try:
        for cell in study.protocol.run(study):
            if not isinstance(cell, Cell):
                raise BenchError(
                    f"The protocol gives a {type(cell).__name__}. Yield what study.record returns."
                )
            if cell.place in places:
                raise BenchError(
                    f"The protocol gives two records on {cell.evaluation.target.name} with the setting "
                    f"{assignments(cell.setting)}. Pass study.record a setting that tells them apart."
                )
            places.add(cell.place)
            experiment.cells.append(cell)
    except NotCached as error:  # in a dry run, it has asked about data that is not there yet
        experiment.error = error
    except (Exception, SystemExit) as error:
        experiment.error = reported(error)
    return experiment
