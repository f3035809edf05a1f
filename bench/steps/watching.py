"""Keys a pretraining by the files that its method turns out to read."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from bench.cache import entry_of
from bench.codehash import own_packages
from bench.interfaces.method import Method
from bench.interfaces.settings import Settings
from bench.side_files import JOURNAL, NATIVE_SUFFIXES, Journal, changes_since, keeping, missed_in, read_in
from bench.suites.overrides import flat

_read_by: WeakKeyDictionary[type[Method], list[Path]] = WeakKeyDictionary()
"""A method may read a file once in a process and remember it, so each step inherits the earlier reads."""
_missed_by: WeakKeyDictionary[type[Method], set[Path]] = WeakKeyDictionary()


@contextmanager
def watching(method: type[Method], config: Settings, folder: Path) -> Iterator[None]:
    """Keeps the journal of the step that is built in `folder`."""
    values: list[object] = []
    for _, value in flat(config.model_dump()):
        values += value if isinstance(value, tuple | list) else [value]
    known = [value for value in values if isinstance(value, Path)]
    named = [Path(value) for value in values if isinstance(value, str) and value.endswith(NATIVE_SUFFIXES)]
    journal = Journal(folder / JOURNAL, own_packages(method), _origin(method), known)
    journal.missed.update(_missed_by.get(method, ()))
    try:
        with keeping(journal, [*named, *_read_by.get(method, ())]):
            yield
    finally:
        _read_by[method] = [path for path in read_in(folder) if path not in named]
        _missed_by[method] = missed_in(folder)


def with_side_files(step: str, inputs: Mapping[str, object], method: type[Method]) -> Mapping[str, object]:
    """Inputs whose entry, if there is one, was built from the files as they are now.

    Each outdated entry leads on to another, so none is lost and undoing an edit finds the earlier one.
    """
    while True:
        entry = entry_of(step, inputs)
        folder = entry if entry.exists() else entry.with_suffix(".partial")
        if not (changes := changes_since(folder, _origin(method))):
            return inputs
        inputs = {**inputs, "after": entry.name, "changed files": changes}


def _origin(method: type[Method]) -> str:
    return str(getattr(sys.modules.get(method.__module__), "__file__", ""))
