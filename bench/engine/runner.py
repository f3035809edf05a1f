"""`bench.run()`."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from bench.cache import digest
from bench.engine.data import prepare_data
from bench.engine.output import Output
from bench.engine.plan import Entrant, Plan, Wanted
from bench.engine.request import Request, seeds_of
from bench.engine.study import EXPECTED, Cells, Study
from bench.engine.team import launch, leading, with_team
from bench.errors import BenchError, Unavailable, unknown
from bench.interfaces.dataset import Dataset
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol
from bench.progress import note
from bench.results.files import Results, has_other_runs, write_record
from bench.results.plots import write_plots
from bench.results.record import Record
from bench.results.versions import CODE_DIGITS
from bench.training.hardware import Hardware, on_this_machine, wanted_hardware

EXECUTORS = ("slurm", "local")
Performer = Callable[[Protocol, Entrant, int, Results], Iterator[Record]]
"""Gives a method's records under a protocol with a seed, and tells the results what it skips or draws."""


class RunFailed(Exception):
    """Some methods failed. The others ran, and their records are saved and kept in `results`."""

    def __init__(self, results: Results, failures: Mapping[str, Exception]) -> None:
        super().__init__("\n".join(f"{name} failed: {error}" for name, error in failures.items()))
        self.results = results
        self.failures = failures


def run(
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
    out: str | os.PathLike[str] | None = "results",
    tensorboard: bool = False,
) -> Results:
    """Runs each protocol for each method and for the floors, computing only what is not cached.

    Without `method` or `protocol`, the suite's defaults run. `evaluation` is `--eval`, and `settings` takes
    the keys of `--set`. `seed` may be several.

    Each record is written under `out` as soon as it is known, plots under `out`/plots
    and loss curves under `out`/curves; with `out=None`, nothing is. Raises BenchError for a mistake in the
    request and RunFailed if a method fails. Of the processes that torchrun or srun start, the first gets the
    records.
    """
    seeds = seeds_of(seed)
    request = Request(method, protocol, os.fspath(suite), source, target, settings or {}, seeds, evaluation)
    with leading(digest([repr(request), device, precision])) as leads:
        if not leads:
            return Results()
        wanted = wanted_hardware(device, precision, devices, accumulate, compile)
        if executor is None:
            wanted = with_team(on_this_machine(wanted))
        plan = request.plan()
        require_runnable(plan, wanted, executor, slurm or {})
        output = None if out is None else Output.made(Path(out), tensorboard)
        if executor is None:
            return _gathered(plan, seeds, _here(plan, wanted, output), output)
        from bench.engine.cluster import Cluster

        cluster = Cluster(executor.lower(), slurm or {})
        cluster.run(request, plan, wanted, output)
        return _gathered(plan, seeds, cluster.records, output)


def require_runnable(plan: Plan, wanted: Hardware, executor: str | None, slurm: Mapping[str, object]) -> None:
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
    if launch():
        raise BenchError("--executor submits jobs of its own. Start it once, without torchrun or srun.")
    if find_spec("submitit") is None:
        raise Unavailable("--executor needs submitit. In the clone, run: pip install '.[slurm]'")
    from bench.engine.cluster import require_importable, sbatch_options

    sbatch_options(slurm)
    require_importable(plan)


def _here(plan: Plan, hardware: Hardware, output: Output | None) -> Performer:
    sources, targets = prepare_data(plan, hardware)

    def perform(protocol: Protocol, entrant: Entrant, seed: int, results: Results) -> Iterator[Record]:
        seeded = replace(plan, seed=seed)
        return protocol.run(Study(seeded, protocol, entrant, hardware, sources, targets, results, output))

    return perform


def _gathered(plan: Plan, seeds: Sequence[int], perform: Performer, output: Output | None) -> Results:
    results = Results()
    failures: dict[str, Exception] = dict(plan.broken)
    rerun: dict[str, str] = {}
    for problem in plan.broken.values():
        note(f"{problem}\nGoing on with the other methods.")
    for experiment in applicable_protocols(plan, results):
        before = len(results), len(failures)
        for entrant, seed in product(plan.entrants, seeds):
            if entrant.implied and (len(results), len(failures)) == before:
                continue  # the floors would stand beside nothing
            cells = Cells()
            try:
                for record in perform(experiment, entrant, seed, results):
                    cells.fill(record.source, record.target, record.setting)
                    results.append(record)
                    if output and has_other_runs(write_record(output.folder, record)) and not entrant.implied:
                        rerun[record.method] = record.provenance.code[:CODE_DIGITS]
            except (Exception, SystemExit) as error:  # days of other methods' work should not end with it
                if entrant.optional and isinstance(error, Unavailable):
                    results.skip(entrant.method.name, str(error))
                    continue
                name = f"{entrant.method.name} under {experiment.name}"
                if len(seeds) > 1:
                    name += f" with seed {seed}"
                note(f"{name} failed: {error if isinstance(error, EXPECTED) else traceback.format_exc()}")
                failure = error if isinstance(error, Exception) else RuntimeError(f"It called {error!r}.")
                failure.__context__ = failure.__cause__ = None  # like its traceback, they hold its tensors
                failures[name] = failure.with_traceback(None)
        if output:
            results.plots += write_plots(output.plots, results[before[0] :])
    for method, code in rerun.items():
        note(f"Runs of {method} with other code, precision or device are kept. This one has code={code}.")
    if failures:
        raise RunFailed(results, failures)
    return results


def applicable_protocols(plan: Plan, results: Results) -> Iterator[Protocol]:
    """Tells `results` of the evaluations that a protocol lacks."""
    for protocol in plan.protocols:
        if lacking := [name for name in plan.evaluations if name not in protocol.evaluations]:
            reason = f"The protocol has only {', '.join(protocol.evaluations)}."
            results.skip(f"{', '.join(lacking)} under {protocol.name}", reason)
        if plan.evaluations_of(protocol):
            yield protocol
