"""`bench export`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

import bench
from bench.cli.options import Changes, Device, Names, Overwrite, Precision, Seed, Suite


def command(
    method: Annotated[str, Option(metavar="NAME", help="A name or a Python file.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets model.safetensors and config.json.")],
    suite: Suite = "demo",
    source: Annotated[str | None, Option(metavar="NAME", help="What it is pretrained on.")] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Export a classifier of this dataset.")] = None,
    keep_out: Annotated[
        Names, Option(metavar="NAMES", help="The run's other targets, if they were not the suite's.")
    ] = None,
    evaluation: Annotated[
        str | None, Option("--eval", metavar="NAME", help="The classifier: probe (the default) or finetune.")
    ] = None,
    dtype: Annotated[str, Option(help="Of the file: fp32 or fp16.")] = "fp32",
    settings: Changes = None,
    seed: Seed = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write an encoder or a classifier as safetensors. Give it the options of its `bench run`."""
    from bench.suites.overrides import parse_assignments

    with redirect_stdout(sys.stderr):
        folder = bench.export_model(
            method,
            out,
            suite=suite,
            source=source,
            target=target,
            keep_out=keep_out or None,
            evaluation=evaluation,
            dtype=dtype,
            settings=parse_assignments(settings or []),
            seed=seed,
            device=device,
            precision=precision,
            overwrite=overwrite,
        )
    print(folder)
