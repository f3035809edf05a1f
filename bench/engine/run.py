"""`bench.run()` and `bench.dry_run()`: two walks of one graph."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from bench.cache import NotCached, digest, only_looking
from bench.engine.distributed import on_rank_zero, process_group, with_world_size
from bench.engine.graph import Experiment, Graph
from bench.engine.job import require_importable
from bench.engine.joining import against_published
from bench.engine.needs import Estimator, require_room
from bench.engine.output import Output
from bench.engine.plan import Plan, Wanted, make_plan
from bench.engine.step import Chip, Context, Node, Step, walk
from bench.errors import BenchError, Diverged, Skipped, Unavailable, unknown
from bench.interfaces.dataset import Dataset
from bench.interfaces.evaluator import Evaluator
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.results.figures import save_png
from bench.results.files import Results, has_other_runs, write_record
from bench.results.plots import write_plots
from bench.results.record import Record
from bench.results.versions import CODE_DIGITS
from bench.steps.data import Select
from bench.steps.record import Cell
from bench.tiles.catalogue import how_to_get, is_ready, require_added
from bench.training.footprint import is_large
from bench.training.hardware import Hardware, on_this_machine, wanted_hardware

EXECUTORS = ("slurm", "local")
TARGET = "the target "
"""Stands before a dataset's name among what a run has skipped."""


class RunFailed(Exception):
    """Some steps failed. The others ran, and their records are saved and kept in `results`."""

    def __init__(self, results: Results, failures: Mapping[str, Exception]) -> None:
        super().__init__("\n".join(f"{name} failed: {error}" for name, error in failures.items()))
        self.results = results
        self.failures = failures


class PlannedStep(Settings):
    step: str
    subject: str
    state: Literal["cached", "to do", "missing", "fails", "skipped", "matches", "differs"]
    """The last two say whether the run's data and settings are those of a published board."""
    advice: str | None = None
    """What to do about a step that is missing or fails, or why it is skipped."""
    memory: int | None = None
    disk: int | None = None
    seconds: float | None = None
    """Estimates for a step that is to do, with sizes in bytes. `None` where they cannot be told yet."""


def run(
    method: Wanted[Method] | None = None,
    protocol: Wanted[Protocol] | None = None,
    *,
    suite: str | os.PathLike[str] | None = None,
    init: Wanted[Method] | None = None,
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    evaluation: Wanted[Evaluator] | None = None,
    settings: Mapping[str, object] | None = None,
    sweep: Mapping[str, object] | None = None,
    seed: int | Iterable[int] = 0,
    device: str = "auto",
    precision: str = "auto",
    devices: int = 1,
    accumulate: int = 1,
    compile: str = "auto",
    executor: str | None = None,
    slurm: Mapping[str, object] | None = None,
    out: str | os.PathLike[str] | None = "results",
    tensorboard: bool = False,
) -> Results:
    """Runs each protocol for each method and for the floors, computing only what is not cached.

    Without `method` or `protocol`, the suite's defaults run. `evaluation` is `--eval`, and `settings` takes
    the keys of `--set`. `sweep` gives a list of values for a method's key, and `seed` may be a list. Without
    `target`, a target of the suite that has not been added is skipped, and named in the results' `skipped`.

    `init` is a frozen encoder that the methods continue from. The default suite is "demo" or, given both
    `init` and `source`, "adapt".

    Each record is written under `out` as soon as it is known, plots under `out`/plots
    and loss curves under `out`/curves; with `out=None`, nothing is. Raises BenchError for a mistake in the
    request and RunFailed if a step fails. Of the processes that torchrun or srun start, rank 0 gets the
    records.
    """
    seed = list(seed) if isinstance(seed, Iterable) else seed
    asked = repr(
        [method, protocol, suite, init, source, target, evaluation, settings, sweep, seed, device, precision]
    )
    with on_rank_zero(digest(asked)) as is_rank_zero:
        if not is_rank_zero:
            return Results()
        hardware = wanted_hardware(device, precision, devices, accumulate, compile)
        plan = make_plan(
            method, protocol, suite, source, target, settings, seed, evaluation, sweep=sweep, init=init
        )
        _require_runnable(plan, hardware, executor, slurm or {})
        if executor:
            context = Context(hardware, Chip("", ""))  # the first job tells
        else:
            context = Context.on(with_world_size(on_this_machine(hardware)))
            note(f"Running on {context.chip.description}, in {context.hardware.precision}.")
        context.output = None if out is None else Output.made(Path(out), tensorboard)
        require_added(dict.fromkeys((*plan.sources, *plan.targets)))
        if plan.skipped_targets:
            note(f"Going on without the targets that have not been added: {', '.join(plan.skipped_targets)}.")
        graph = Graph(plan, context)
        for node in graph.data:
            context.get(node)
        graph.add_protocols()
        if executor:
            from bench.engine.slurm import Cluster

            Cluster(executor.lower(), slurm or {}, context).run(graph.stores, graph.nodes)
        elif init or is_large(plan.suite.batch_size, plan.suite.tile_size):
            require_room(graph.nodes, context)
        for store in graph.stores:
            context.get(store)
        return _results(graph)


def dry_run(
    method: Wanted[Method] | None = None,
    protocol: Wanted[Protocol] | None = None,
    *,
    suite: str | os.PathLike[str] | None = None,
    init: Wanted[Method] | None = None,
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    evaluation: Wanted[Evaluator] | None = None,
    settings: Mapping[str, object] | None = None,
    sweep: Mapping[str, object] | None = None,
    seed: int | Iterable[int] = 0,
    device: str = "auto",
    precision: str = "auto",
    devices: int = 1,
    accumulate: int = 1,
    compile: str = "auto",
    executor: str | None = None,
    slurm: Mapping[str, object] | None = None,
) -> list[PlannedStep]:
    """The steps that `run` would take with these arguments. It computes and downloads nothing.

    The run would fail if a step's state is "missing" or "fails".
    """
    wanted = wanted_hardware(device, precision, devices, accumulate, compile)
    plan = make_plan(
        method, protocol, suite, source, target, settings, seed, evaluation, sweep=sweep, init=init
    )
    _require_runnable(plan, wanted, executor, slurm or {})
    try:
        context = Context.on(on_this_machine(wanted))
    except BenchError:
        if executor is None:
            raise
        context = Context(wanted, Chip("", ""))  # a login node need not have the GPU that its jobs will
    if is_large(plan.suite.batch_size, plan.suite.tile_size):
        note("Counting what each method needs, which takes some seconds for each.")
    with only_looking():
        graph = Graph(plan, context)
        graph.add_protocols()
        steps = list(_looked_up(graph, Estimator(context, is_here=executor is None)))
        for subject, matches, advice in against_published(graph):
            state: Literal["matches", "differs"] = "matches" if matches else "differs"
            steps.append(PlannedStep(step="compare", subject=subject, state=state, advice=advice))
        return steps


def _results(graph: Graph) -> Results:
    context, results = graph.context, Results()
    failures: dict[str, Exception] = dict(graph.plan.broken)
    for problem in graph.plan.broken.values():
        note(f"{problem}\nGoing on with the other methods.")
    for subject, reason in _left_out(graph):
        results.skip(subject, reason)
    reruns: dict[str, str] = {}
    for _, experiments in groupby(graph.experiments, key=lambda one: one.study.protocol):
        before = len(results), len(failures)
        for experiment in experiments:
            spec = experiment.study.spec
            if spec.implied and (len(results), len(failures)) == before:
                continue  # the floors would stand beside nothing
            for record, path in _computed(experiment, results, failures):
                results.append(record)
                if path and has_other_runs(path) and not spec.implied:
                    reruns[record.method] = record.provenance.code[:CODE_DIGITS]
        if context.output:
            results.plots += write_plots(context.output.plots, results[before[0] :])
    for method, code in reruns.items():
        note(f"Runs of {method} with other code, precision or device are kept. This one has code={code}.")
    if failures:
        raise RunFailed(results, failures)
    return results


def _left_out(graph: Graph) -> Iterator[tuple[str, str]]:
    """What the run skips for all methods, and why."""
    for name, reason in graph.plan.skipped_targets.items():
        yield TARGET + name, reason
    yield from graph.misfits.items()
    yield from graph.lacking_evaluations()


def _computed(
    experiment: Experiment, results: Results, failures: dict[str, Exception]
) -> Iterator[tuple[Record, Path | None]]:
    """Each record with its file. It adds the pictures and what is skipped to `results`."""
    study, errors = experiment.study, []
    context, output, seen = study.context, study.context.output, set[str]()

    def computed(root: Node[Any]) -> Any:
        for node in walk([root], seen):  # in the order of their numbers
            with suppress(Exception):  # its descendants fail with it
                context.get(node)
        return context.get(root)

    for cell in experiment.cells:
        try:
            record = computed(cell)
            yield record, write_record(output.folder, record) if output else None
        except Exception as error:
            errors.append(error)
    for stem, picture in study.pictures.items():
        try:
            if output and (png := computed(picture)):
                name = f"{stem}_{context.entry(picture).name[:6]}.png"
                results.plots.append(save_png(png, output.plots / name))
        except Exception as error:
            errors.append(error)

    name = experiment.subject + (f" with seed {study.seed}" if len(study.plan.seeds) > 1 else "")
    for problem in filter(None, [*errors, experiment.error]):
        if isinstance(problem, Skipped):
            study.skip(str(problem))
        elif isinstance(problem, Unavailable) and study.spec.optional:
            results.skip(study.spec.method.name, str(problem))
        elif name not in failures:
            note(f"{name} failed: {problem}")
            failures[name] = problem.with_traceback(None)
    if not study.spec.implied:
        for reason in study.skipped:
            results.skip(experiment.subject, reason)


def _looked_up(graph: Graph, estimator: Estimator) -> Iterator[PlannedStep]:
    context, seen = graph.context, set[str]()
    errors: list[Exception] = []
    dropped: list[Exception] = []
    """Nothing that needs such a step is run."""

    def to_do(node: Node[Any]) -> PlannedStep:
        needs = estimator.of(node)
        excess = estimator.excess(node, needs)
        state: Literal["fails", "to do"] = "fails" if excess else "to do"
        return PlannedStep(step=node.verb, subject=str(node), state=state, advice=excess, **needs._asdict())

    def look(node: Node[Any], optional: bool = False) -> Iterator[PlannedStep]:
        about: dict[str, Any] = {"step": node.verb or "run", "subject": str(node)}
        is_listed = isinstance(node, Step) and bool(node.verb)
        try:
            context.get(node)
        except NotCached:
            if is_listed:
                yield to_do(node)
        except Exception as error:
            if error in errors:  # that of an input
                if is_listed and error not in dropped:
                    yield to_do(node)
                return
            errors.append(error)
            if isinstance(node, Select) and not is_ready(node.dataset):
                yield PlannedStep(**about, state="missing", advice=how_to_get(node.dataset))
            elif isinstance(error, Diverged) and isinstance(node, Step) and node.may_diverge:
                dropped.append(error)
                yield PlannedStep(**about, state="cached")
            elif isinstance(error, Skipped) or (optional and isinstance(error, Unavailable)):
                dropped.append(error)
                yield PlannedStep(**about, state="skipped", advice=str(error))
            else:
                yield PlannedStep(**about, state="fails", advice=str(error))
        else:
            if is_listed:
                yield PlannedStep(**about, state="cached")

    for name, error in graph.plan.broken.items():
        yield PlannedStep(step="load", subject=name, state="fails", advice=str(error))
    for node in walk([*graph.data, *graph.stores], seen):
        yield from look(node)
    notices = [PlannedStep(step="run", subject=s, state="skipped", advice=r) for s, r in _left_out(graph)]
    for experiment in graph.experiments:
        spec, subject = experiment.study.spec, experiment.subject
        for node in walk(experiment.roots, seen):
            if not isinstance(node, Cell):
                yield from look(node, spec.optional)
        if isinstance(experiment.error, NotCached) or experiment.error in errors:
            notices.append(PlannedStep(step="further steps", subject=subject, state="to do"))
        elif experiment.error:
            notices.append(
                PlannedStep(step="run", subject=subject, state="fails", advice=str(experiment.error))
            )
        if not spec.implied:
            for reason in experiment.study.skipped:
                notices.append(PlannedStep(step="run", subject=subject, state="skipped", advice=reason))
    yield from dict.fromkeys(notices)


def _require_runnable(
    plan: Plan, wanted: Hardware, executor: str | None, slurm: Mapping[str, object]
) -> None:
    if slurm and (executor or "").lower() != "slurm":
        raise BenchError("--slurm holds options for sbatch. Add --executor slurm.")
    if plan.suite.batch_size % wanted.devices:
        raise BenchError(
            f"The batch of {plan.suite.batch_size} tiles is that of all devices together, and does not "
            f"divide among {wanted.devices}. Use a number of devices that divides it."
        )
    if executor is None:
        return
    if executor.lower() not in EXECUTORS:
        raise unknown("executor", executor, EXECUTORS)
    if process_group():
        raise BenchError("--executor submits jobs of its own. Start it once, without torchrun or srun.")
    if find_spec("submitit") is None:
        raise Unavailable("--executor needs submitit. In the clone, run: pip install '.[slurm]'")
    from bench.engine.slurm import sbatch_options

    sbatch_options(slurm)
    evaluators = map(type, plan.evaluators.values())
    for plugin in (*(spec.method for spec in plan.methods), *plan.sources, *plan.targets, *evaluators):
        require_importable(plugin)
