"""Notices the files that a plug-in's own code reads, through Python's audit events.

What a module reads on import joins its code hash. What a method reads in a step goes into a journal there,
and so does a file that it looks for in vain.
"""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.remove"})
JOURNAL = "side-files.jsonl"
MISSING = "missing"
NATIVE_SUFFIXES = (".safetensors", ".h5", ".hdf5", ".onnx", ".parquet")
"""Compiled libraries open these without an audit event, so a text that names one counts as reading it."""
MACHINERY = (
    "bench.cache",
    "bench.side_files",
    "importlib._bootstrap",
    "importlib.metadata",
    "linecache",
    "tempfile",
    "torch._dynamo",
    "torch._inductor",
)
"""What these modules open is no input, whoever called them."""
PATH_MODULES = frozenset({"genericpath", "glob", "pathlib"})
"""They look for a file on their caller's behalf."""

read_on_import: WeakKeyDictionary[ModuleType, dict[Path, int | None]] = WeakKeyDictionary()
"""Each with the time of modification that it had then."""


@dataclass(eq=False)
class Journal:
    file: Path
    packages: Collection[str]
    """Those whose code is watched."""
    origin: str
    """The method's file. A copy of it elsewhere may read the files beside that copy."""
    known: Collection[Path]
    """Files and folders that are in the step's key already."""
    seen: dict[Path, bool] = field(default_factory=dict)
    """Whether each was written or removed."""
    missed: set[Path] = field(default_factory=set)
    """What was looked for and not found."""

    def add(self, path: Path, written: bool = False) -> None:
        if self.seen.get(path) in (True, written) or any(map(path.absolute().is_relative_to, self.known)):
            return
        self.seen[path] = written
        self._write({"path": str(path), "hash": None if written else fingerprint(path)})

    def add_missed(self) -> None:
        """At the step's end, since compiled code may make a file unnoticed, and it is then no input."""
        for path in sorted(self.missed.difference(self.seen)):
            if fingerprint(path) == MISSING and not any(map(path.absolute().is_relative_to, self.known)):
                self._write({"path": str(path), "hash": MISSING, "missed": True})

    def _write(self, line: dict[str, object]) -> None:
        with self.file.open("a", encoding="utf-8") as file:  # at once, since the step may be killed
            file.write(json.dumps(line | {"origin": self.origin}) + "\n")


_journals: list[Journal] = []


@contextmanager
def keeping(journal: Journal, paths: Iterable[Path] = ()) -> Iterator[None]:
    """`paths` count as read from the start."""
    for path in paths:
        journal.add(path)
    _journals.append(journal)
    try:
        with _noticing_misses(journal):
            yield
    finally:
        _journals.remove(journal)
        journal.add_missed()


@contextmanager
def _noticing_misses(journal: Journal) -> Iterator[None]:
    """`exists`, `is_file` and the like raise no audit event, but all ask `os.stat`."""
    original = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return original(path, **options)
        except FileNotFoundError:
            if _asker(sys._getframe().f_back) in journal.packages:
                journal.missed.add(Path(os.fsdecode(path)))
            raise

    # shutil looks the function up in these to learn what it can do.
    abilities = [os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks]
    for functions in abilities:
        if original in functions:
            functions.add(stat)
    os.stat = stat
    try:
        yield
    finally:
        os.stat = original
        for functions in abilities:
            functions.discard(stat)


def _asker(frame: FrameType | None) -> str | None:
    """The package that looks for a file. Its callers do not count, since libraries look for their caches."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in PATH_MODULES:
            return package
        frame = frame.f_back
    return None


def read_in(folder: Path) -> dict[Path, str]:
    """The files that the step in this folder read and did not write, each with its hash when first read."""
    lines = [line for line in _lines(folder) if not line.get("missed")]
    written = {line["path"] for line in lines if line["hash"] is None}
    return {Path(line["path"]): line["hash"] for line in reversed(lines) if line["path"] not in written}


def missed_in(folder: Path) -> set[Path]:
    """What the step looked for in vain. It adds nothing to a hash, since nothing was read."""
    return {Path(line["path"]) for line in _lines(folder) if line.get("missed")}


def changes_since(folder: Path, origin: str) -> dict[str, str]:
    """What has changed of the inputs of the step in this folder, with the present hashes."""
    read = dict.fromkeys(sorted(missed_in(folder)), MISSING) | read_in(folder)
    changes = {str(path): now for path, then in read.items() if (now := fingerprint(path)) != then}
    if any(path.is_absolute() for path in read) and _lines(folder)[0]["origin"] != origin:
        changes[origin] = "moved"
    return changes


def fingerprint(path: Path) -> str:
    """Of a file's content, or of a folder's names."""
    from bench.cache import digest
    from bench.storage import content_hash

    with suppress(OSError, ValueError):
        if path.is_dir():
            return digest(sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__"))
        if path.is_file():
            return content_hash(path)
    return MISSING


def modified(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return path.stat().st_mtime_ns if path.is_file() else None
    return None


def _lines(folder: Path) -> list[dict[str, Any]]:
    lines = []
    with suppress(FileNotFoundError):
        for text in (folder / JOURNAL).read_bytes().splitlines():
            with suppress(ValueError):  # a kill may have cut it short
                lines.append(json.loads(text))
    return lines


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS or isinstance(arguments[0], int):
        return
    packages, importing = _callers(sys._getframe().f_back)
    journals = [journal for journal in _journals if not packages.isdisjoint(journal.packages)]
    if not journals and importing is None:
        return
    path = Path(os.fsdecode(arguments[0] or "."))
    if path.is_absolute() and path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and "shm" not in path.parts:
        return
    written = bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)) if event == "open" else event == "os.remove"
    for journal in journals:
        journal.add(path, written)
    if importing is not None and not written:
        with suppress(OSError):  # the working folder may be gone
            read_on_import.setdefault(importing, {})[path.absolute()] = modified(path)


def _callers(frame: FrameType | None) -> tuple[set[str], ModuleType | None]:
    """The packages that led to this call, and the module whose top level made it other than through bench."""
    packages: set[str] = set()
    while frame and not (name := str(frame.f_globals.get("__name__"))).startswith(MACHINERY):
        if frame.f_code.co_name == "<module>" and isinstance(module := sys.modules.get(name), ModuleType):
            return packages, None if "bench" in packages else module
        packages.add(name.partition(".")[0])
        frame = frame.f_back
    return packages, None


def listen() -> None:
    sys.addaudithook(_audit)
