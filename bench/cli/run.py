"""`bench run`."""

import math
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from typer import Option

import bench
from bench.cli.options import (
    RESULTS,
    Changes,
    Device,
    Init,
    Names,
    Precision,
    RunSuite,
    names_of,
    parse_assignments,
)
from bench.cli.output import Json, Verbose, print_json, print_rows, stdout
from bench.errors import counted, some
from bench.grouping import grouped
from bench.progress import note
from bench.registry import DATASETS, METHODS, PROTOCOLS

if TYPE_CHECKING:
    from bench.engine.run import PlannedStep

VERDICTS = ("matches", "differs")
"""The states of a dry run's comparison with a published board."""

ScaleOption = partial(Option, rich_help_panel="For large runs")
PLUG_INS = "Names with commas, 'all', or a Python file."
DATASET_NAMES = names_of("datasets")


def command(
    method: Annotated[
        Names, Option(metavar="NAMES", help=PLUG_INS, autocompletion=names_of("methods"))
    ] = None,
    protocol: Annotated[
        Names, Option(metavar="NAMES", help=PLUG_INS, autocompletion=names_of("protocols"))
    ] = None,
    suite: RunSuite = None,
    init: Init = None,
    source: Annotated[
        Names,
        Option(metavar="NAMES", help="Pretrain on these, not the suite's.", autocompletion=DATASET_NAMES),
    ] = None,
    target: Annotated[
        Names,
        Option(metavar="NAMES", help="Evaluate on these, not the suite's.", autocompletion=DATASET_NAMES),
    ] = None,
    evaluation: Annotated[
        Names,
        Option(
            "--eval", metavar="NAMES", help="probe, knn, finetune, few-shot, mil, 'all' or a Python file."
        ),
    ] = None,
    settings: Changes = None,
    sweep: Annotated[
        Names, Option(metavar="KEY=A,B", help="Run a method's key at each of these values. Repeatable.")
    ] = None,
    seed: Annotated[
        Names,
        Option(metavar="N,N", help="Of training, one or several. Default: 0. The suite fixes the splits."),
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    devices: Annotated[
        int, ScaleOption(metavar="N", help="Share each pretraining's batches among so many.")
    ] = 1,
    accumulate: Annotated[
        int, ScaleOption(metavar="N", help="Micro-batches in a batch, to save memory.")
    ] = 1,
    compile: Annotated[str, ScaleOption(help="torch.compile: on, off, or auto for long runs.")] = "auto",
    executor: Annotated[
        str | None, ScaleOption(metavar="NAME", help="Run as jobs: slurm, or local to try it.")
    ] = None,
    slurm: Annotated[
        Names, ScaleOption(metavar="KEY[=VALUE]", help="An option of sbatch. Repeatable.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where records, plots and loss curves go.")] = RESULTS,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also write the loss curves for TensorBoard.")
    ] = False,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run", help="List the steps, what is cached and what each needs. Exit 2 if one would fail."
        ),
    ] = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Pretrain methods, evaluate them beside the floors, and write a record for each result."""
    # Before torch is imported, so that a mistyped name is told at once.
    methods = [*(method or ()), init or ""]
    for registry, names in (
        (METHODS, methods),
        (PROTOCOLS, protocol),
        (DATASETS, source),
        (DATASETS, target),
    ):
        for name in filter(None, map(str.strip, ",".join(names or ()).split(","))):
            registry.require_known(name)
    request: dict[str, Any] = {
        "method": method or None,
        "protocol": protocol or None,
        "suite": suite,
        "init": init,
        "source": source or None,
        "target": target or None,
        "evaluation": evaluation or None,
        "settings": parse_assignments(settings),
        "sweep": parse_assignments(sweep, "--sweep"),
        "seed": _seeds(seed or ["0"]),
        "device": device,
        "precision": precision,
        "devices": devices,
        "accumulate": accumulate,
        "compile": compile,
        "executor": executor,
        "slurm": _sbatch_options(slurm or []),
    }
    if dry_run:
        _dry_run(request, json)
        return
    failure = None
    try:
        with redirect_stdout(sys.stderr):  # a plug-in's prints must not break the JSON
            results = bench.run(**request, out=out, tensorboard=tensorboard)
    except bench.RunFailed as error:
        results, failure = error.results, error
    from bench.engine.distributed import process_group
    from bench.results.terminal import print_pooled, print_validation

    if (group := process_group()) and group.rank:
        return  # rank 0 has the results
    if json:
        print_json(_with_skipped_targets(results))
    else:
        print_pooled(stdout(), results, out, verbose=verbose)
        if sweep:
            print_validation(stdout(), results)
    for name, reason in results.skipped.items():
        print(f"- Skipped {name}: {reason}", file=sys.stderr if json else sys.stdout)
    note(f"\nWrote {counted(len(results), 'record')} to {out}.")
    for path in results.plots:
        note(f"Drew {path}")
    if failure:
        note(f"Error: {failure}")
        mistakes = all(isinstance(error, bench.BenchError) for error in failure.failures.values())
        raise typer.Exit(2 if mistakes else 1)
    if results and all(record.synthetic for record in results):
        note("These tiles were generated. To see what real ones take, run next:")
        note("  bench run --method gcmae,simclr --suite small --dry-run")


def _with_skipped_targets(results: "bench.Results") -> list[dict[str, Any]]:
    """The document is a list of records, so their notes are where a program can learn what it lacks."""
    from bench.engine.run import TARGET

    notes = [f"Skipped {name}: {why}" for name, why in results.skipped.items() if name.startswith(TARGET)]
    return [record.model_copy(update={"notes": (*record.notes, *notes)}).to_json() for record in results]


def _sbatch_options(texts: list[str]) -> dict[str, object]:
    flags = [text for text in texts if "=" not in text]
    return parse_assignments((text for text in texts if "=" in text), "--slurm") | dict.fromkeys(flags, True)


def _seeds(texts: list[str]) -> list[int]:
    words = " ".join(texts).replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise bench.BenchError(f"--seed {','.join(texts)} is no list of seeds. Write it as in --seed 0,1,2.")
    return list(map(int, words))


def _dry_run(request: dict[str, Any], json: bool) -> None:
    with redirect_stdout(sys.stderr):
        steps = bench.dry_run(**request)
    if json:
        print_json([step.model_dump() for step in steps])
    else:
        _print_steps(steps)
    if any(step.state in ("missing", "fails") for step in steps):
        raise typer.Exit(2)


def _print_steps(planned: list["PlannedStep"]) -> None:
    steps = [step for step in planned if step.state not in VERDICTS]
    rows = (
        [step.state, step.step, step.subject, *_needs(step.memory, step.disk, step.seconds)] for step in steps
    )
    print_rows(["State", "Step", "Of", "Memory", "Disk", "Time"], rows)
    counts = ", ".join(f"{count} {state}" for state, count in Counter(step.state for step in steps).items())
    stdout().print(f"\n{len(steps)} steps: {counts}.")
    totals = _needs(
        max((step.memory or 0 for step in steps), default=0),
        sum(step.disk or 0 for step in steps),
        sum(step.seconds or 0 for step in steps),
    )
    if known := [
        f"{total} of {what}" for total, what in zip(totals, ("memory", "disk", "work"), strict=True) if total
    ]:
        stdout().print(f"By rough estimate: {', '.join(known)}. Blank cells are not counted.")
    advised = grouped((step for step in steps if step.advice), lambda step: step.advice)
    for advice, alike in advised.items():  # the table names them all
        subjects = dict.fromkeys(step.subject for step in alike)
        stdout().print(f"- {some(subjects, 1)}: {advice}", soft_wrap=True)
    for verdict in (step for step in planned if step.state in VERDICTS):
        stdout().print(f"- {verdict.subject}: {verdict.advice}", soft_wrap=True)


def _needs(memory: int | None, disk: int | None, seconds: float | None) -> list[str]:
    sizes = [decimal(size) if size else "" for size in (memory, disk)]
    if not seconds:
        return [*sizes, ""]
    if seconds < 120:
        return [*sizes, f"{math.ceil(seconds)} s"]
    return [*sizes, f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"]
