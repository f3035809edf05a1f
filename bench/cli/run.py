"""`bench run`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import bench
from bench.cli.output import Json, print_json, stdout

Names = list[str] | None


def command(
    method: Annotated[list[str], Option(metavar="NAMES", help="Names with commas, 'all', or a Python file.")],
    protocol: Annotated[
        list[str], Option(metavar="NAMES", help="Names with commas, 'all', or a Python file.")
    ],
    suite: Annotated[str, Option(metavar="NAME", help="A built-in suite or a TOML file.")] = "demo",
    source: Annotated[Names, Option(metavar="NAMES", help="Pretrain on these, not the suite's.")] = None,
    target: Annotated[Names, Option(metavar="NAMES", help="Evaluate on these, not the suite's.")] = None,
    settings: Annotated[
        Names,
        Option("--set", metavar="KEY=VALUE", help="A suite key, method.KEY or protocol.KEY. Repeatable."),
    ] = None,
    seed: Annotated[int, Option(help="Of training. The suite fixes the splits.")] = 0,
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
    out: Annotated[Path, Option(metavar="DIR", help="Where the records go.")] = Path("results"),
    json: Json = False,
) -> None:
    """Pretrain methods, evaluate them beside the floors, and write a record for each result."""
    from bench.progress import note
    from bench.results.terminal import print_boards
    from bench.suites.overrides import parse_assignments

    changes, failure = parse_assignments(settings or []), None
    try:
        with redirect_stdout(sys.stderr):  # a plug-in's prints must not break the JSON
            results = bench.run(
                method,
                protocol,
                suite=suite,
                source=source or None,
                target=target or None,
                settings=changes,
                seed=seed,
                device=device,
                precision=precision,
                out=out,
            )
    except bench.RunFailed as error:
        results, failure = error.results, error
    if json:
        print_json([record.to_json() for record in results])
    else:
        print_boards(stdout(), results)
    for name, reason in results.skipped.items():
        print(f"- Skipped {name}: {reason}", file=sys.stderr if json else sys.stdout)
    note(f"\nWrote {len(results)} records to {out}.")
    if failure:
        note(f"Error: {failure}")
        mistakes = all(isinstance(error, bench.BenchError) for error in failure.failures.values())
        raise typer.Exit(2 if mistakes else 1)
