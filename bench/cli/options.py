"""Options that several commands share."""

from typing import Annotated

from typer import Option

from bench.cli.completion import suites

Names = list[str] | None

Suite = Annotated[str, Option(metavar="NAME", help="A built-in suite or a TOML file.", autocompletion=suites)]
Changes = Annotated[
    Names,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="A suite key, protocol.KEY, method.KEY or, for one method, NAME.KEY. Repeatable.",
    ),
]
Seed = Annotated[int, Option(help="Of training. The suite fixes the splits.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Precision = Annotated[str, Option(help="Of training: auto, fp32, bf16 or fp16.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that are not this job's output. Never an input.")
]
