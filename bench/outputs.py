"""Writing files where the user says, without losing any that are there.

A hidden receipt in each folder lists the files that bench wrote there, with the job that wrote each and the
hash of its content. It holds no path, so it stays true when the folder is moved or checked out of git.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from bench.errors import BenchError
from bench.progress import note
from bench.storage import content_hash, read_versioned, replacing, write_text

FORMAT = 1
RECEIPT = ".bench-outputs.json"
TEXT_SUFFIXES = (".csv", ".html", ".json", ".md", ".svg", ".tex")
"""Git may check these out with other line ends, which is no edit."""


class Written(BaseModel, frozen=True):
    command: str
    job: str
    hashes: tuple[str, ...]
    """Two while the file is being replaced, so that an interrupted command can be run again."""


class Receipt(BaseModel):
    format: int = FORMAT
    files: dict[str, Written] = {}


@dataclass(frozen=True)
class Outputs:
    """The files of one job. `claim` them before the work starts, then write each through `writing`."""

    command: str
    """As typed after `bench`."""
    job: object = None
    """JSON-like data or settings that tell the command's jobs apart. A `Path` counts from the output."""
    overwrite: bool = False
    recognises: Callable[[Path], bool] = lambda path: False
    """Tells the job's output by its content, where the receipt does not list the file."""

    def claim(self, paths: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
        """Refuses unless every path may be written. `inputs` is only read if one of them exists."""
        paths = list(paths)
        if existing := {_inode(path): path for path in paths if path.is_file()}:
            for file in inputs:
                if path := existing.get(_inode(file)):
                    same = "" if file == path else f" ({file})"
                    raise BenchError(
                        f"{path} is an input{same}, of this command or of an added dataset, "
                        "and is never replaced. Write to another place."
                    )
        for path in paths:
            _require_writable(path)
            self._require_replaceable(path)

    def owns(self, path: Path) -> bool:
        """Whether the file is an earlier output of this job that nobody has edited."""
        written = written_in(path.parent).get(path.name)
        if written is None:
            return path.is_file() and self.recognises(path)
        return self._is_job_of(written, path) and is_unedited(path)

    def place_for(self, path: Path) -> Path:
        """For a side file, which is no reason to stop a run: `path`, or a numbered name if that is taken."""
        place, numbers = path, count(2)
        while os.path.lexists(place) and not self.owns(place):
            place = path.with_stem(f"{path.stem}-{next(numbers)}")
        if place != path and not place.exists():
            note(f"{path} is not as bench wrote it, and stays. The new one is {place.name}.")
        return place

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a temporary name, which becomes `path` if the block succeeds."""
        with replacing(path) as temporary:
            yield temporary
            self._require_replaceable(path)  # it may have appeared during the work
            new = content_hash(temporary)
            old = (content_hash(path),) if self.owns(path) else ()
            self._record(path.parent, {path.name: (new, *old)})
        if old:
            self._record(path.parent, {path.name: (new,)})

    def write(self, path: Path, content: str | bytes) -> None:
        with self.writing(path) as temporary:
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)

    def remove(self, path: Path) -> None:
        """For a file that the job no longer makes. One that it does not own stays."""
        if self.owns(path):
            path.unlink()
            self._record(path.parent, {path.name: ()})

    def adopt(self, folder: Path, names: Iterable[str]) -> None:
        """Takes files that are there for this job's output."""
        if found := {name: (_hash(folder / name),) for name in names if (folder / name).is_file()}:
            self._record(folder, found)

    def fill(self, folder: Path, staged: Path) -> None:
        """Replaces all of the job's files in `folder` with those in `staged`, or none. Other files stay."""
        new = {file.name: _hash(file) for file in staged.iterdir()}
        present = {file.name for file in folder.glob("*") if file.is_file()}
        job, old = (self.command, self._key(folder)), {}
        for name, written in written_in(folder).items():
            is_there = name in present and (written.command, written.job) == job
            if is_there and (found := _hash(folder / name)) in written.hashes:
                old[name] = found
        for name in sorted(new.keys() - old.keys()):
            if os.path.lexists(path := folder / name) and not self.recognises(path):
                raise BenchError(f"{path} is not as `bench {self.command}` wrote it. Move it away.")
        folder.mkdir(parents=True, exist_ok=True)
        both = {name: tuple(each[name] for each in (new, old) if name in each) for name in old | new}
        self._record(folder, both)
        for name in old.keys() - new.keys():
            (folder / name).unlink()
        for name in new:
            shutil.move(staged / name, folder / name)
        self._record(folder, {name: (new[name],) if name in new else () for name in both})

    def _record(self, folder: Path, hashes: Mapping[str, tuple[str, ...]]) -> None:
        """A name without a hash leaves the receipt."""
        lock, job = (folder / RECEIPT).with_suffix(".lock"), self._key(folder)
        with FileLock(lock):  # jobs on a cluster often share a folder
            files = written_in(folder)
            files |= {name: Written(command=self.command, job=job, hashes=hashes[name]) for name in hashes}
            receipt = Receipt(files={name: files[name] for name in sorted(files) if files[name].hashes})
            write_text(folder / RECEIPT, json.dumps(receipt.model_dump(), indent=1) + "\n")
            with suppress(OSError):
                lock.unlink()

    def _require_replaceable(self, path: Path) -> None:
        if self.overwrite or not os.path.lexists(path) or self.owns(path):
            return
        written = written_in(path.parent).get(path.name)
        if written is None:
            cause = f"exists, and is not known as an output of `bench {self.command}`"
        elif self._is_job_of(written, path):
            cause = f"was edited after `bench {self.command}` wrote it"
        else:
            cause = f"holds the output of another job of `bench {written.command}`"
        raise BenchError(f"{path} {cause}. Move it, write to another place, or replace it with --overwrite.")

    def _is_job_of(self, written: Written, path: Path) -> bool:
        return (written.command, written.job) == (self.command, self._key(path.parent))

    def _key(self, folder: Path) -> str:
        def plain(value: object) -> object:
            if not isinstance(value, Path):
                return to_jsonable_python(value)
            with suppress(ValueError):  # on another Windows drive
                return Path(os.path.relpath(value.resolve(), folder.resolve())).as_posix()
            return value.resolve().as_posix()

        return hashlib.sha256(json.dumps(self.job, sort_keys=True, default=plain).encode()).hexdigest()[:32]


def written_in(folder: Path) -> dict[str, Written]:
    """By file name. A damaged receipt vouches for nothing."""
    try:
        return Receipt.model_validate(read_versioned(folder / RECEIPT, FORMAT)).files
    except (OSError, ValueError):
        return {}


def is_unedited(path: Path) -> bool:
    """Whether the file is as some command of bench wrote it."""
    written = written_in(path.parent).get(path.name)
    if written is None or not path.is_file():
        return False
    if content_hash(path) in written.hashes:
        return True
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return False
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:32] in written.hashes


def _hash(path: Path) -> str:
    """As `content_hash`, which would remember each of a slide's tiles."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def _inode(path: Path) -> tuple[int, int] | None:
    """The same through every link and spelling."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _require_writable(path: Path) -> None:
    if path.is_dir():
        raise BenchError(f"{path} is a folder, where a file is to be written. Write to another place.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise BenchError(f"{folder} is a file, where a folder is needed. Write to another place.")
    if not os.access(folder, os.W_OK):
        raise BenchError(f"Cannot write in {folder}. Write to another place.")
