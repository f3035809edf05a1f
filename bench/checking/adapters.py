"""Finding the methods that a file of references lists."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.checking.references import References
from bench.errors import BenchError, some
from bench.interfaces.method import Method
from bench.registry import METHODS


def place_of(method: type[Method], references: Path) -> str | None:
    """Its file as seen from the references, or `None` if its name finds it."""
    file = getattr(sys.modules.get(method.__module__), "__file__", None)
    if file is None or _is_installed(method.name):
        return None
    return Path(os.path.relpath(Path(file).resolve(), references.resolve().parent)).as_posix()


def listed_in(references: Path) -> Iterator[type[Method]]:
    for name, reference in References.load(references).methods.items():
        if _is_installed(name):
            yield METHODS.get(name)
            continue
        folder = references.resolve().parent
        if reference.file and (folder / reference.file).is_file():
            files = [folder / reference.file]
        else:  # it has moved, or the references are of version 1
            files = list(_files_registering(name, folder))
        found = METHODS.find(str(files[0])) if len(files) == 1 else []
        if not (fitting := [method for method in found if method.name == name]):
            cause = f"{some(files)} all define it" if len(files) > 1 else "its file was not found"
            raise BenchError(
                f"{references} lists the method {name}, but {cause}. "
                "Run `bench check --method FILE --update` once, or remove its entry."
            )
        yield fitting[0]


def _is_installed(name: str) -> bool:
    prefix, colon, _ = name.partition(":")
    if colon:
        return any(family.startswith(f"{prefix}:") for family in METHODS.installed)
    return name in METHODS.installed or name in METHODS.broken


def _files_registering(name: str, folder: Path) -> Iterator[Path]:
    decorator = re.compile(rf"""^@(\w+\.)?register\(\s*["']{re.escape(name)}["']""", re.MULTILINE)
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n != "site-packages")
        for file in (Path(parent, n) for n in sorted(names) if n.endswith(".py")):
            if file.is_file() and decorator.search(file.read_text("utf-8", errors="replace")):
                yield file
