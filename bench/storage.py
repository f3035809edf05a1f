"""Where files are kept, and how one is written so that it is never seen half done."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

from platformdirs import user_data_path
from rich.filesize import decimal

from bench.errors import BenchError

Place = str | os.PathLike[str]


def home() -> Path:
    """Holds dataset registrations and the cache."""
    return Path(os.environ.get("BENCH_HOME") or user_data_path("gcmae-bench")).expanduser()


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Says which folder is full, since the system's own message does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        hint = ", as with `bench cache prune`," if folder.is_relative_to(home()) else ","
        raise BenchError(
            f"Cannot write in {folder}: {error.strerror}. Make room{hint} and run the command again. "
            "What was finished is kept."
        ) from error


@contextmanager
def buffered(path: Path) -> Iterator[BytesIO]:
    """For NumPy and PyTorch, whose own writers hide why a write failed."""
    buffer = BytesIO()
    yield buffer
    path.write_bytes(buffer.getbuffer())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with writing_in(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            flush(temporary)
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())


def require_format(path: Path, found: object, supported: int) -> None:
    """Every earlier version must open too."""
    if found not in range(1, supported + 1):
        raise BenchError(
            f"{path} has format version {found}, and this gcmae-bench reads version {supported}. "
            "Upgrade gcmae-bench to open it."
        )


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    """A JSON object that has a `format`. Raises ValueError if the file is damaged."""
    saved = json.loads(path.read_bytes())
    if not isinstance(saved, dict) or "format" not in saved:
        raise ValueError(f"{path} has no format version")
    require_format(path, saved["format"], supported)
    return saved


def require_space(folder: Path, needed: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise BenchError(
            f"{what} needs {decimal(needed)} in {folder}, which has {decimal(free)} free. "
            "Make room, or choose another folder."
        )


def content_hash(path: Path) -> str:
    """Of a file, or of the names and files in a folder."""
    if path.is_dir():
        entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
        listing = [(entry.name, content_hash(entry)) for entry in entries]
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:32]
    status = path.stat()
    return _file_hash(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _file_hash(path: Path, version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
