"""Names for the shell to complete."""

from collections.abc import Callable
from pathlib import Path

import bench

Completer = Callable[[str], list[str]]
PACKAGE = Path(bench.__file__).parent


def names_of(kind: str) -> Completer:
    """Completes the last of a list of methods, protocols or datasets, with commas between them."""

    def complete(incomplete: str) -> list[str]:
        from bench import registry

        # Other packages' plug-ins are left out, since loading them takes seconds.
        names = {name for name in getattr(registry, kind.upper()).index.entries if ":" not in name}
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
