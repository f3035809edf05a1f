"""Outputs of steps, kept under a hash of everything that shapes them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from bench.errors import Diverged
from bench.progress import note
from bench.storage import content_hash, flush, home, write_text, writing_in

FORMAT = 2
"""Of an index. That of version 1 has the sizes of the files, and no hashes."""
KEY_VERSION = 1
"""Raising it gives every entry another name."""
INDEX = "entry.json"
"""Its time of modification is when the entry was last used."""
DAYS_KEPT = 30
"""By `bench cache prune`, after the last use."""
CHECKPOINT = "checkpoint.pt"
"""What a step resumes from. It is deleted only once the entry is whole."""
VERDICT = "diverged.txt"
"""In an unfinished entry, why the step failed. The same inputs would end the same way."""


class NotCached(Exception):
    """Raised within `only_looking` in place of any work."""


class Busy(Exception):
    """Another process is building the entry."""


_looking = ContextVar("looking", default=False)


@contextmanager
def only_looking() -> Iterator[None]:
    token = _looking.set(True)
    try:
        yield
    finally:
        _looking.reset(token)


def stop_if_only_looking() -> None:
    """Call it before work that takes long, such as a download."""
    if _looking.get():
        raise NotCached


def digest(value: object) -> str:
    """A hash of JSON-like data or settings, whatever the order of their keys."""
    text = json.dumps(value, sort_keys=True, default=to_jsonable_python)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def cache_folder() -> Path:
    return home() / "cache"


def entry_of(step: str, inputs: Mapping[str, object]) -> Path:
    return cache_folder() / step / digest([KEY_VERSION, inputs])


def content_of(entry: Path) -> str:
    """Of a whole entry. One that is built again on a GPU keeps its name, and may hold other numbers."""
    return digest([entry.name, json.loads((entry / INDEX).read_bytes()).get("hashes")])


def lock_of(entry: Path) -> FileLock:
    """Held while the entry is built or removed."""
    return FileLock(entry.with_suffix(".lock"))


def is_locked(entry: Path) -> bool:
    with suppress(Timeout), lock_of(entry).acquire(timeout=0):
        return False
    return True


def cached(
    step: str,
    inputs: Mapping[str, object],
    build: Callable[[Path], None],
    *,
    resumes: bool = False,
    subject: str = "",
    waits: bool = True,
) -> Path:
    """The folder that `build` fills for these inputs; its name is their hash.

    It is built at most once, even by processes that share the cache. A step that `resumes` is handed
    whatever an interrupted attempt left in the folder. `subject` is what `bench cache` calls the entry.
    """
    entry = entry_of(step, inputs)
    if is_whole(entry):
        if not _looking.get():
            with suppress(OSError):  # another user's entry can still be read
                _migrate(entry)
                os.utime(entry / INDEX)
        return entry
    if (verdict := entry.with_suffix(".partial") / VERDICT).exists():
        raise Diverged(verdict.read_text())
    stop_if_only_looking()
    with writing_in(entry.parent):
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_of(entry)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            if not waits:
                raise Busy from None
            note(f"Waiting for another process that is computing the same {step} step.")
            lock.acquire()
        try:
            if not is_whole(entry):
                _build(entry, {"subject": subject, "inputs": inputs}, build, resumes)
        except BaseException:
            if not resumes:
                shutil.rmtree(entry.with_suffix(".partial"), ignore_errors=True)
            raise
        finally:
            lock.release()
    return entry


def _build(entry: Path, about: Mapping[str, object], build: Callable[[Path], None], resumes: bool) -> None:
    if entry.exists():
        note(f"The cache entry {entry} is damaged; computing it again.")
        shutil.rmtree(entry)
    partial = entry.with_suffix(".partial")
    if partial.exists() and not resumes:
        shutil.rmtree(partial)
    partial.mkdir(exist_ok=True)
    for litter in (partial / INDEX, *partial.glob(".*")):
        litter.unlink(missing_ok=True)
    build(partial)
    sizes = {file.name: file.stat().st_size for file in partial.iterdir() if file.name != CHECKPOINT}
    hashes = {name: content_hash(partial / name) for name in sizes}
    index = {"format": FORMAT, **about, "files": sizes, "hashes": hashes}
    (partial / INDEX).write_text(json.dumps(index, indent=1, default=to_jsonable_python))
    for file in partial.iterdir():
        flush(file)
    partial.rename(entry)
    (entry / CHECKPOINT).unlink(missing_ok=True)


def is_whole(entry: Path, *, quick: bool = False) -> bool:
    """A process reads each file once. With `quick`, it reads only those written since the last use."""
    try:
        index, used = json.loads((entry / INDEX).read_bytes()), (entry / INDEX).stat().st_mtime_ns
        for name, size in index["files"].items():
            status = (entry / name).stat()
            if status.st_size != size:
                return False
            if index["format"] == 1 or (quick and status.st_mtime_ns < used):
                continue
            if content_hash(entry / name) != index["hashes"][name]:
                return False
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return False
    return True


def _migrate(entry: Path) -> None:
    index = json.loads((entry / INDEX).read_bytes())
    if index["format"] == 1:
        hashes = {name: content_hash(entry / name) for name in index["files"]}
        write_text(entry / INDEX, json.dumps(index | {"format": FORMAT, "hashes": hashes}, indent=1))
