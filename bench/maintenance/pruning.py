"""What the cache holds, and removing some of it."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from filelock import Timeout
from pydantic import BaseModel

from bench.cache import CHECKPOINT, DAYS_KEPT, INDEX, cache_folder, is_whole, lock_of
from bench.errors import BenchError, some, unknown
from bench.progress import note

BUILT_IN = (
    "generated",
    "unpacked",
    "statistics",
    "tiles",
    "normalised",
    "pretraining",
    "cost",
    "features",
    "bags",
    "probe",
    "knn",
    "few-shot",
    "mil",
    "fine-tuning",
    "retest",
    "scores",
    "pictures",
)
"""Kinds of step, in the order of a run. Plug-ins add theirs."""
PRECIOUS = ("tiles", "pretraining", "fine-tuning")
"""Training takes days, and a tile store may have outlived its images."""
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class CacheEntry(BaseModel, frozen=True):
    step: str
    subject: str
    state: Literal["whole", "unfinished", "damaged"]
    bytes: int
    used: datetime
    folder: Path


def cache_entries() -> list[CacheEntry]:
    """By step, the largest first. Folders that bench did not make are no entries."""
    entries, steps = [], _steps()
    for step in steps:
        for folder in filter(_is_entry, (cache_folder() / step).glob("*/")):
            with suppress(FileNotFoundError):  # a run may finish or replace it meanwhile
                entries.append(_entry(step, folder))
    return sorted(entries, key=lambda entry: (steps.index(entry.step), -entry.bytes, entry.folder))


def prune_cache(
    steps: Sequence[str] = (), *, of: str | None = None, older_than: float = DAYS_KEPT, dry_run: bool = False
) -> list[CacheEntry]:
    """Removes the entries that no run has used for `older_than` days, and damaged ones, and returns them.

    Tile stores and trained weights go only if `steps` names their step, or is `["all"]`. `of` is a word,
    such as a dataset or a method, that their subject must have.
    """
    if not 0 <= older_than < 100_000:
        raise BenchError(f"--older-than {older_than:g} is no number of days. Use 0 for entries of any age.")
    chosen, before = _chosen(steps), datetime.now(UTC) - timedelta(days=older_than)
    doomed = [
        entry
        for entry in cache_entries()
        if entry.step in chosen and (entry.state == "damaged" or entry.used <= before)
        if of is None or of.lower() in re.split(r"[\s,()]+", entry.subject.lower())
    ]
    doomed = list(filter(_holds_only_its_own, doomed))
    return doomed if dry_run else remove_entries(doomed)


def remove_entries(entries: Sequence[CacheEntry]) -> list[CacheEntry]:
    """Leaves those that a run has used or mended since they were listed."""
    return [entry for entry in entries if _removed(entry)]


def _chosen(steps: Sequence[str]) -> set[str]:
    parts = [steps] if isinstance(steps, str) else steps
    names = {name.strip().lower() for part in parts for name in part.split(",")}
    known = set(_steps())
    for name in names - {"all", *known}:
        raise unknown("step", name, ["all", *known])
    return known if "all" in names else names or known - set(PRECIOUS)


def _steps() -> list[str]:
    others = {lock.parent.name for lock in cache_folder().glob("*/*.lock") if _is_entry(lock.with_suffix(""))}
    return [*BUILT_IN, *sorted(others.difference(BUILT_IN))]


def _is_entry(folder: Path) -> bool:
    """BENCH_HOME may be a project's folder, with a cache/features of its own."""
    if folder.is_symlink() or not re.fullmatch(r"[0-9a-f]{32}(\.partial)?", folder.name):
        return False
    return bool(folder.suffix) or (folder / INDEX).is_file() or Path(lock_of(folder).lock_file).is_file()


def _holds_only_its_own(entry: CacheEntry) -> bool:
    try:
        own = {*json.loads((entry.folder / INDEX).read_bytes())["files"], INDEX, CHECKPOINT}
        added = sorted(path.name for path in entry.folder.iterdir() if path.name not in own | LITTER)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return True  # it was never finished, or has lost its list
    if added:
        note(f"Left {entry.folder}, which holds {some(added)}. Move what bench did not write there.")
    return not added


def _entry(step: str, folder: Path) -> CacheEntry:
    whole = not folder.suffix and is_whole(folder, quick=True)
    files = [file.stat() for file in folder.iterdir()]
    changed = max(status.st_mtime for status in (folder.stat(), *files))
    return CacheEntry(
        step=step,
        subject=json.loads((folder / INDEX).read_bytes()).get("subject", "") if whole else "",
        state="whole" if whole else "unfinished" if folder.suffix else "damaged",
        bytes=sum(status.st_size for status in files),
        used=datetime.fromtimestamp((folder / INDEX).stat().st_mtime if whole else changed, UTC),
        folder=folder,
    )


def _removed(entry: CacheEntry) -> bool:
    try:
        with lock_of(entry.folder).acquire(timeout=0):
            if _entry(entry.step, entry.folder) != entry:
                return False
            (entry.folder / INDEX).unlink(missing_ok=True)  # first, so that the rest is never taken for whole
            shutil.rmtree(entry.folder)
    except Timeout:
        note(f"Left {entry.folder}, which a run is working on.")
        return False
    except FileNotFoundError:
        return False
    return True
