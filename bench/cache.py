"""Outputs of steps, kept under a hash of everything that shapes them."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from bench.progress import note
from bench.storage import flush, home

FORMAT = 1
INDEX = "entry.json"


class NotCached(Exception):
    """Raised within `only_looking` in place of any work."""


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


def cached(
    step: str, inputs: Mapping[str, object], build: Callable[[Path], None], *, resumes: bool = False
) -> Path:
    """The folder that `build` fills for these inputs; its name is their hash.

    It is built at most once, even by processes that share the cache. A step that `resumes` is handed
    whatever an interrupted attempt left in the folder.
    """
    entry = home() / "cache" / step / digest([FORMAT, inputs])
    if _is_whole(entry):
        return entry
    stop_if_only_looking()
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        note(f"Waiting for another process that is computing the same {step} step.")
        lock.acquire()
    try:
        if not _is_whole(entry):
            _build(entry, inputs, build, resumes)
    finally:
        lock.release()
    return entry


def _build(entry: Path, inputs: Mapping[str, object], build: Callable[[Path], None], resumes: bool) -> None:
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
    sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
    index = {"format": FORMAT, "inputs": inputs, "files": sizes}
    (partial / INDEX).write_text(json.dumps(index, indent=1, default=to_jsonable_python))
    for file in partial.iterdir():
        flush(file)
    partial.rename(entry)


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / INDEX).read_bytes())["files"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError, KeyError):
        return False
