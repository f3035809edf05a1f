"""`bench new` and `bench check`, for those who write a method."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import bench
from bench.cli.options import Names, Overwrite
from bench.cli.output import Json, print_json

new = typer.Typer(help="Start a plug-in of your own.", no_args_is_help=True)


@new.command()
def method(
    name: Annotated[str, typer.Argument(help="As tables will show it.")], overwrite: Overwrite = False
) -> None:
    """Write NAME.py, a working method to change into your own."""
    path = bench.new_method(name, overwrite=overwrite)
    print(f"Wrote {path}. Run it with:\n  bench run --method ./{path} --protocol transfer")


def check(
    method: Annotated[
        Names,
        Option(
            metavar="NAMES",
            help="Names with commas, or a Python file. Default: all that train, and all in bench-check.json.",
        ),
    ] = None,
    references: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: the built-in ones, and bench-check.json for yours."),
    ] = None,
    update: Annotated[bool, Option("--update", help="Make this run's metrics the references.")] = False,
    json: Json = False,
) -> None:
    """Train methods anew for a few steps, and exit 1 if a metric has moved from its reference."""
    with redirect_stdout(sys.stderr):
        found = bench.check(method or None, references=references, update=update)
    if json:
        print_json([checked.model_dump() | {"passed": checked.passed} for checked in found])
    else:
        for checked in found:
            verdict = f"updated in {checked.references}" if checked.updated else "ok"
            print(f"{checked.method}: {verdict if checked.passed else 'FAILED'}")
            for problem in filter(None, [checked.error, *checked.moved]):
                print(f"  {problem}")
        if any(checked.moved for checked in found) and not update:
            print("If the change is meant, repeat the command with --update and commit the references.")
    if not all(checked.passed for checked in found):
        raise typer.Exit(1)
