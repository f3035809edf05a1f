"""A graph as cluster jobs. They meet in the cache, so the submitting process only hands out steps."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import submitit

from bench.allocator import keep_freed_memory
from bench.cache import Busy, NotCached, is_locked, only_looking
from bench.engine.distributed import with_world_size
from bench.engine.job import Failure, Job, JobFailed
from bench.engine.step import Chip, Context, Node, Step
from bench.errors import BenchError
from bench.progress import note
from bench.storage import home
from bench.training.hardware import Hardware

CPUS_PER_DEVICE, GIGABYTES_PER_DEVICE = 4, 32
MINUTES, MOST_TIMEOUTS = 240, 100
"""A job that runs out of time is requeued, and goes on from its checkpoint."""
SECONDS_BETWEEN_LOOKS = 1.0
FLAGS = (
    "contiguous",
    "exclusive",
    "hold",
    "nice",
    "no_kill",
    "no_requeue",
    "overcommit",
    "oversubscribe",
    "requeue",
)
"""The options of sbatch that need no value."""
GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass
class Report:
    failures: dict[str, Failure] = field(default_factory=dict)
    """By step."""
    busy: set[str] = field(default_factory=set)
    """The steps that it left to another process."""
    machine: tuple[Hardware, Chip] | None = None


@dataclass(frozen=True)
class Task:
    """What submitit calls on the node."""

    job: Job
    gpus: str | None = field(default_factory=lambda: os.environ.get(GPUS))
    """Those of the submitting process."""

    def __call__(self) -> Report:
        if submitit.JobEnvironment().cluster == "local":  # which hides all GPUs
            del os.environ[GPUS]
            os.environ.update({} if self.gpus is None else {GPUS: self.gpus})
        keep_freed_memory()
        try:
            steps, context = self.job.opened()
            context.hardware = with_world_size(context.hardware)
        except BenchError as error:
            return Report(dict.fromkeys(self.job.steps, Failure.of(error)))
        report = Report(machine=(context.hardware, context.chip))
        for step in steps:
            try:
                context.get(step)
            except Busy:
                report.busy.add(step.id)
            except Exception as error:
                report.failures[step.id] = Failure.of(error)
        return report

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit asks for it on pre-emption, to requeue it."""
        return submitit.helpers.DelayedSubmission(self)


class Cluster:
    def __init__(self, executor: str, options: Mapping[str, object], context: Context) -> None:
        self.executor, self.options, self.context = executor, sbatch_options(options), context
        self.running: list[tuple[Any, Sequence[Step[Any]]]] = []

    def run(self, stores: Sequence[Step[Any]], nodes: Sequence[Node[Any]]) -> None:
        """Returns once each step among `nodes` is in the cache or has failed."""
        every = [node for node in nodes if isinstance(node, Step)]
        Job.of(every, self.context)  # it refuses what no job could import
        try:
            self._store(stores)
            while True:
                jobs, is_blocked = self._next_jobs(nodes)
                for steps in jobs:
                    if self.executor == "slurm" or not self.running:  # the local one has no queue
                        self._submit(Job.of(steps, self.context), steps)
                if not self.running and not is_blocked:
                    self.context.forget(every)  # they were only looked up, which counts as no use
                    return
                while not self._finished() and not is_blocked:
                    pass
        finally:
            for job, _ in self.running:
                job.cancel(check=False)

    def _store(self, stores: Sequence[Step[Any]]) -> None:
        """The first job also chooses the device. Nodes of two kinds would not find each other's steps."""
        context = self.context
        self._submit(Job.of(stores, context).model_copy(update={"chip": None}), stores)
        while not self._finished():
            pass
        for step in stores:
            if step.id in context.failures:
                raise context.failures[step.id]

    def _next_jobs(self, nodes: Sequence[Node[Any]]) -> tuple[list[list[Step[Any]]], bool]:
        """The jobs that can start, and whether another run holds a step. No job then waits for a lock."""
        submitted = {step.id for _, steps in self.running for step in steps}
        entries = {self._entry(steps[0]) for _, steps in self.running}
        jobs, is_blocked = [], False
        for steps in jobs_for(nodes, self.context):
            entry = self._entry(steps[0])
            if steps[0].id in submitted or (entry and entry in entries):
                continue
            if entry and is_locked(entry):
                is_blocked = True
            else:
                entries.add(entry)
                jobs.append(steps)
        return jobs, is_blocked

    def _entry(self, step: Step[Any]) -> Path | None:
        """`None` if its key needs a download."""
        with suppress(NotCached), only_looking():
            return self.context.entry(step)
        return None

    def _finished(self) -> bool:
        """Waits a moment, and takes in the reports of the jobs that have ended, if any."""
        time.sleep(SECONDS_BETWEEN_LOOKS)
        ended = [pair for pair in self.running if pair[0].done()]
        for job, steps in ended:
            self.running.remove((job, steps))
            try:
                report = job.result()
                lost = "left no result in the cache. Set BENCH_HOME to a folder that all nodes see."
            except submitit.core.utils.UncompletedJobError:
                report = Report()
                lost = f"ended early; see {job.paths.stderr}. A rerun goes on from there."
            if report.machine:
                found, self.context.chip = report.machine
                self.context.hardware = replace(found, devices=self.context.hardware.devices)
            for step in steps:
                if step.id in report.failures:
                    self.context.failures[step.id] = report.failures[step.id].error()
                elif step.id not in report.busy and not _is_settled(step, self.context):
                    self.context.failures[step.id] = JobFailed(f"job {job.job_id} {lost}")
            failed = any(step.id in self.context.failures for step in steps)
            note(f"Job {job.job_id}: {_title(steps)}: {'failed' if failed else 'done'}")
        return bool(ended)

    def _submit(self, job: Job, steps: Sequence[Step[Any]]) -> None:
        if not steps[0].distributes:
            job.hardware = replace(job.hardware, devices=1)
        try:
            executor = submitit.AutoExecutor(
                home().absolute() / "jobs",
                self.executor,
                **{f"{self.executor}_max_num_timeout": MOST_TIMEOUTS},
            )
        except RuntimeError as error:
            raise BenchError("--executor slurm finds no srun. Run it on a login node.") from error
        executor.update_parameters(name="bench", timeout_min=MINUTES)
        if self.executor == "slurm":
            executor.update_parameters(slurm_additional_parameters=with_defaults(self.options, job.hardware))
        try:
            submitted = executor.submit(Task(job))
        except submitit.core.utils.FailedJobError as error:
            raise BenchError(f"sbatch refused the job: {error}\nCheck the --slurm options.") from error
        note(f"Job {submitted.job_id}: {_title(steps)}; its log is {submitted.paths.stderr}")
        self.running.append((submitted, steps))


def jobs_for(nodes: Sequence[Node[Any]], context: Context) -> Iterator[list[Step[Any]]]:
    """Each step whose inputs have finished, with the quick steps that wait for nothing else."""
    waits_for: dict[str, set[str]] = {}
    ready: list[Step[Any]] = []
    for node in nodes:
        waits_for[node.id] = {name for one in node.inputs for name in waits_for[one.id]}
        if isinstance(node, Step) and (waits_for[node.id] or not _is_settled(node, context)):
            if not waits_for[node.id]:
                ready.append(node)
            waits_for[node.id].add(node.id)
    quick = [node for node in nodes if isinstance(node, Step) and waits_for[node.id] and not node.trains]
    for first in ready:
        steps = {first.id: first}
        if not (first.distributes and context.hardware.devices > 1):  # or the other GPUs would idle
            for step in quick:
                if first.id in waits_for[step.id] and waits_for[step.id] - {step.id} <= steps.keys():
                    steps[step.id] = step
        yield list(steps.values())


def _is_settled(step: Step[Any], context: Context) -> bool:
    try:
        with only_looking():
            context.get(step)
    except NotCached:
        return False
    except Exception:  # the context keeps it for the records that need the step
        return True
    return True


def _title(steps: Sequence[Step[Any]]) -> str:
    title = f"{steps[0].verb or steps[0].kind} {steps[0]}"
    return f"{title}, and {len(steps) - 1} more" if len(steps) > 1 else title


def with_defaults(options: Mapping[str, object], hardware: Hardware) -> dict[str, object]:
    """sbatch refuses two options for one resource, so ours give way to any of the user's."""
    defaults: dict[tuple[str, ...], dict[str, object]] = {
        ("cpus_per",): {"cpus_per_task": CPUS_PER_DEVICE * hardware.devices},
        ("mem",): {"mem": f"{GIGABYTES_PER_DEVICE * hardware.devices}G"},
    }
    if hardware.device != "cpu":
        defaults["gres", "gpus"] = {"gpus_per_node": hardware.devices}
    chosen = dict(options)
    for starts, default in defaults.items():
        if not any(key.startswith(starts) for key in options.keys() - {"mem_bind", "gres_flags"}):
            chosen |= default
    return chosen


def sbatch_options(options: Mapping[str, object]) -> dict[str, object]:
    """`options` are sbatch's long ones, without their dashes. One that takes no value is `True`."""
    named = {key.lstrip("-").replace("-", "_"): value for key, value in options.items()}
    for key, value in named.items():
        if not re.fullmatch(r"[a-z_]+", key) or not str(value).isprintable():
            raise BenchError(f"--slurm {key!r} is no option of sbatch. Write it as in partition=gpu.")
        if value is True and key not in FLAGS:
            raise BenchError(f"--slurm {key} has no value. Write it as in partition=gpu.")
        if key in ("nodes", "ntasks", "ntasks_per_node", "array", "output", "error", "signal"):
            raise BenchError(
                f"--slurm {key} cannot be changed: a job is one task, with --devices GPUs of one node. "
                "For several nodes, start `bench run` with srun."
            )
    return named
