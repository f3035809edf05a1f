"""A run as cluster jobs: one that stores the tiles, one for each pretraining, then one for each method.

The jobs meet in the cache, so all that the submitting process does is to wait and to gather records.
"""

import os
import re
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any

import submitit

from bench.engine.data import prepare_data
from bench.engine.output import Output
from bench.engine.plan import Entrant, Plan
from bench.engine.rehearsal import Pretraining, foresee
from bench.engine.request import Request
from bench.engine.study import EXPECTED, Study
from bench.engine.team import with_team
from bench.errors import BenchError
from bench.interfaces.plugin import Plugin
from bench.interfaces.protocol import Protocol
from bench.progress import note
from bench.results.files import Results
from bench.results.record import Record
from bench.storage import home
from bench.tiles.catalogue import require_added
from bench.training.hardware import Hardware, on_this_machine

MINUTES, MOST_TIMEOUTS, CPUS_PER_DEVICE = 240, 100, 4
"""A job that runs out of time is requeued, and goes on from its checkpoint."""
SECONDS_BETWEEN_LOOKS = 1.0
GPUS = "CUDA_VISIBLE_DEVICES"


class JobFailed(ChildProcessError):
    pass


@dataclass
class Report:
    """Of a job, or of one protocol in it."""

    results: Results = field(default_factory=Results)
    error: Exception | None = None
    hardware: Hardware | None = None

    def fail(self, error: Exception) -> None:
        """Others are sent as text, since an error of any class need not survive the journey."""
        self.error = error if isinstance(error, EXPECTED) else JobFailed(traceback.format_exc())


@dataclass(frozen=True)
class Task:
    """Without a method, it only stores the tiles."""

    request: Request
    wanted: Hardware
    output: Output | None = None
    method: str | None = None
    pretraining: Pretraining | None = None
    protocols: tuple[str, ...] = ()
    seed: int = 0
    gpus: str | None = field(default_factory=lambda: os.environ.get(GPUS))
    """Those of the submitting process."""

    def __call__(self) -> dict[str, Report]:
        """By protocol; what belongs to none is under the empty name."""
        reports = {"": Report()}
        try:
            self._do(reports)
        except Exception as error:
            reports[""].fail(error)
        return reports

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit asks for it on pre-emption, to requeue it."""
        return submitit.helpers.DelayedSubmission(self)

    def _do(self, reports: dict[str, Report]) -> None:
        if submitit.JobEnvironment().cluster == "local":  # which hides all GPUs
            del os.environ[GPUS]
            os.environ.update({} if self.gpus is None else {GPUS: self.gpus})
        plan, hardware = replace(self.request.plan(), seed=self.seed), with_team(on_this_machine(self.wanted))
        reports[""].hardware = hardware
        sources, targets = prepare_data(plan, hardware)
        if self.method is None:
            return
        [entrant] = [entrant for entrant in plan.entrants if entrant.method.name == self.method]
        study = Study(plan, plan.protocols[0], entrant, hardware, sources, targets, output=self.output)
        if wanted := self.pretraining:
            study = study.stained(wanted.stain)
            [source] = [source for source in study.all_sources if source.name == wanted.source]
            study._pretrain(source, dict(wanted.settings), reads_labels=wanted.reads_labels)
        for protocol in (protocol for protocol in plan.protocols if protocol.name in self.protocols):
            report = reports[protocol.name] = Report()
            try:
                report.results.extend(protocol.run(replace(study, protocol=protocol, results=report.results)))
            except Exception as error:
                report.fail(error)


class Cluster:
    def __init__(self, executor: str, options: Mapping[str, object]) -> None:
        self.options = sbatch_options(options)
        self.executor, self.folder = executor, home().absolute() / "jobs"
        self.reports: dict[tuple[str, int], dict[str, Report]] = {}

    def run(self, request: Request, plan: Plan, wanted: Hardware, output: Output | None) -> None:
        require_added(dict.fromkeys((*plan.sources, *plan.targets)))
        output = output and replace(output, folder=output.folder.absolute())
        alone = Task(request, replace(wanted, devices=1), output)
        [stored] = self._done({"storing the tiles": alone}).values()
        if stored[""].error:
            raise stored[""].error
        # Left to choose for themselves, nodes of two kinds would not find each other's steps in the cache.
        found = stored[""].hardware
        assert found
        wanted = replace(wanted, device=found.device, precision=found.precision)
        alone = replace(alone, wanted=replace(wanted, devices=1))
        pretrainings, protocols = foresee(plan, wanted)
        self._done(  # a method whose pretraining fails meets that failure again, where it is reported
            {
                f"pretraining {one}, seed {seed}": replace(
                    alone, wanted=wanted, method=one.method, pretraining=one, seed=seed
                )
                for one, seed in product(pretrainings, request.seeds)
            }
        )
        tasks = {
            (name, seed): replace(alone, method=name, protocols=own, seed=seed)
            for (name, own), seed in product(protocols.items(), request.seeds)
            if own
        }
        reports = self._done(
            {f"evaluating {name}, seed {seed}": task for (name, seed), task in tasks.items()}
        )
        self.reports = dict(zip(tasks, reports.values(), strict=True))

    def records(self, protocol: Protocol, entrant: Entrant, seed: int, results: Results) -> Iterator[Record]:
        """What `protocol.run` gave in its job."""
        reports = self.reports.get((entrant.method.name, seed), {"": Report()})
        report = reports.get(protocol.name, reports[""])
        for subject, reason in report.results.skipped.items():
            results.skip(subject, reason)
        results.plots += report.results.plots
        yield from report.results
        if report.error:
            raise report.error

    def _done(self, tasks: Mapping[str, Task]) -> dict[str, dict[str, Report]]:
        if self.executor == "local" and len(tasks) > 1:  # it has no queue, and would start all at once
            return {title: self._done({title: task})[title] for title, task in tasks.items()}
        jobs = dict(zip(tasks, self._submit(list(tasks.values())), strict=True))
        for title, job in jobs.items():
            note(f"Job {job.job_id}: {title}; its log is {job.paths.stderr}")
        reports: dict[str, dict[str, Report]] = {}
        try:
            while waiting := [title for title in jobs if title not in reports]:
                time.sleep(SECONDS_BETWEEN_LOOKS)
                for title in (title for title in waiting if jobs[title].done()):
                    reports[title] = _reports_of(jobs[title])
                    failed = any(report.error for report in reports[title].values())
                    note(f"Job {jobs[title].job_id}: {title}: {'failed' if failed else 'done'}")
        finally:
            for title in jobs.keys() - reports.keys():
                jobs[title].cancel(check=False)
        return {title: reports[title] for title in jobs}

    def _submit(self, tasks: Sequence[Task]) -> list[Any]:
        if not tasks:
            return []
        try:
            executor = submitit.AutoExecutor(
                self.folder, self.executor, **{f"{self.executor}_max_num_timeout": MOST_TIMEOUTS}
            )
        except RuntimeError as error:
            raise BenchError("--executor slurm finds no srun. Run it on a login node.") from error
        executor.update_parameters(name="bench", timeout_min=MINUTES)
        wanted = tasks[0].wanted
        if self.executor == "slurm":
            executor.update_parameters(
                cpus_per_task=CPUS_PER_DEVICE * wanted.devices, slurm_additional_parameters=self.options
            )
            if wanted.device != "cpu" and not any(key.startswith(("gres", "gpus")) for key in self.options):
                executor.update_parameters(gpus_per_node=wanted.devices)
        try:
            with executor.batch():
                return [executor.submit(task) for task in tasks]
        except submitit.core.utils.FailedJobError as error:
            raise BenchError(f"sbatch refused the job: {error}\nCheck the --slurm options.") from error


def sbatch_options(options: Mapping[str, object]) -> dict[str, object]:
    """`options` are sbatch's long ones, without their dashes."""
    named = {key.lstrip("-").replace("-", "_"): value for key, value in options.items()}
    for key, value in named.items():
        if not re.fullmatch(r"[a-z_]+", key) or not str(value).isprintable():
            raise BenchError(f"--slurm {key!r} is no option of sbatch. Write it as in partition=gpu.")
        if key in ("nodes", "ntasks", "ntasks_per_node", "array", "output", "error", "signal"):
            raise BenchError(
                f"--slurm {key} cannot be changed: a job is one task, with --devices GPUs of one node. "
                "For several nodes, start `bench run` with srun."
            )
    return named


def require_importable(plan: Plan) -> None:
    """A script's class would reach a job without its file, and so pass for unedited ever after."""
    kinds = (
        [entrant.method for entrant in plan.entrants],
        map(type, plan.protocols),
        plan.sources,
        plan.targets,
    )
    for plugin in chain[type[Plugin]](*kinds):
        if any(base.__module__ == "__main__" for base in plugin.__mro__):
            raise BenchError(f"Jobs cannot import {plugin.name} from this script. Give it as a file.")


def _reports_of(job: Any) -> dict[str, Report]:
    try:
        reports: dict[str, Report] = job.result()
    except submitit.core.utils.UncompletedJobError:
        error = JobFailed(
            f"job {job.job_id} ended early; see {job.paths.stderr}. A rerun goes on from there."
        )
        return {"": Report(error=error)}
    return reports
