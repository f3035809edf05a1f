"""Keys a step by the files that its method or evaluator turns out to read."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

from bench.cache import entry_of
from bench.codehash import own_packages
from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings
from bench.side_files import JOURNAL, NATIVE_SUFFIXES, Journal, changes_since, keeping, missed_in, read_in
from bench.suites.overrides import flat

_read_by: WeakKeyDictionary[type[Plugin], list[Path]] = WeakKeyDictionary()
"""A method may read a file once in a process and remember it, so each step inherits the earlier reads."""
_missed_by: WeakKeyDictionary[type[Plugin], set[Path]] = WeakKeyDictionary()


@contextmanager
def watching(plugin: type[Plugin], config: Settings, folder: Path) -> Iterator[None]:
    """Keeps the journal of the step that is built in `folder`."""
    values: list[object] = []
    for _, value in flat(config.model_dump()):
        values += value if isinstance(value, tuple | list) else [value]
    known = [value for value in values if isinstance(value, Path)]
    named = [Path(value) for value in values if isinstance(value, str) and value.endswith(NATIVE_SUFFIXES)]
    journal = Journal(folder / JOURNAL, own_packages(plugin), _origin(plugin), known)
    journal.missed.update(_missed_by.get(plugin, ()))
    try:
        with keeping(journal, [*named, *_read_by.get(plugin, ())]):
            yield
    finally:
        _read_by[plugin] = [path for path in read_in(folder) if path not in named]
        _missed_by[plugin] = missed_in(folder)


def with_side_files(step: str, inputs: Mapping[str, object], plugin: type[Plugin]) -> Mapping[str, object]:
    """Inputs whose entry, if there is one, was built from the files as they are now.

    Each outdated entry leads on to another, so none is lost and undoing an edit finds the earlier one.
    """
    while True:
        entry = entry_of(step, inputs)
        folder = entry if entry.exists() else entry.with_suffix(".partial")
        if not (changes := changes_since(folder, _origin(plugin))):
            return inputs
        inputs = {**inputs, "after": entry.name, "changed files": changes}


def _origin(plugin: type[Plugin]) -> str:
    return str(getattr(sys.modules.get(plugin.__module__), "__file__", ""))
