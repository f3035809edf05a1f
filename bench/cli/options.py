"""What the commands share: options, and names for the shell to complete."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

import bench
from bench import registry
from bench.errors import BenchError
from bench.storage import home

PACKAGE = Path(bench.__file__).parent
Names = list[str] | None
RESULTS = Path("results")


def names_of(kind: str) -> Callable[[str], list[str]]:
    """Completes the last of a list of methods, protocols or datasets, with commas between them."""

    def complete(incomplete: str) -> list[str]:
        # Other packages' plug-ins are left out, since loading them takes seconds.
        names = {name for name in getattr(registry, kind.upper()).index.entries if ":" not in name}
        if kind == "datasets":
            names |= {file.stem for file in (home() / "datasets").glob("*.json")}
        before, comma, last = incomplete.rpartition(",")
        return [before + comma + name for name in sorted(names) if name.startswith(last)]

    return complete


def suites(incomplete: str) -> list[str]:
    return sorted(
        file.stem for file in (PACKAGE / "suites").glob("*.toml") if file.stem.startswith(incomplete)
    )


Suite = Annotated[str, Option(metavar="NAME", help="A built-in suite or a TOML file.", autocompletion=suites)]
RunSuite = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A built-in suite or a TOML file. Default: demo or, with --init and --source, adapt.",
        autocompletion=suites,
    ),
]
Init = Annotated[
    str | None,
    Option(metavar="ENCODER", help="Continue from this frozen encoder.", autocompletion=names_of("methods")),
]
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


def parse_assignments(assignments: Iterable[str] | None, flag: str = "--set") -> dict[str, object]:
    """From `KEY=VALUE` texts. Values stay text until a field's type says what they are."""
    settings: dict[str, object] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise BenchError(f"{flag} {assignment} has no value. Write it as {flag} KEY=VALUE.")
        if settings.setdefault(key.strip(), value.strip()) != value.strip():
            raise BenchError(f"{flag} gives {key.strip()} two values. Keep one, and run again for the other.")
    return settings
