"""Names for the shell to complete. They are read from file names, since loading plug-ins takes seconds."""

import re
from collections.abc import Callable
from pathlib import Path

import bench

Completer = Callable[[str], list[str]]
PACKAGE = Path(bench.__file__).parent
NAME = re.compile(r'^@(?:bench\.)?register\("([a-z0-9-]+)"\)', re.MULTILINE)


def names_of(kind: str) -> Completer:
    """Completes the last of a list of methods, protocols or datasets, with commas between them."""

    def complete(incomplete: str) -> list[str]:
        from importlib.resources import files

        sources = [file for file in files(f"bench.{kind}").iterdir() if file.name.endswith(".py")]
        names = {name for file in sources for name in NAME.findall(file.read_text("utf-8"))}
        if kind == "datasets":
            from bench.storage import home

            names |= {file.stem for file in (home() / "datasets").glob("*.json")}
        before, comma, last = incomplete.rpartition(",")
        return [before + comma + name for name in sorted(names) if name.startswith(last)]

    return complete


def suites(incomplete: str) -> list[str]:
    return sorted(
        file.stem for file in (PACKAGE / "suites").glob("*.toml") if file.stem.startswith(incomplete)
    )
