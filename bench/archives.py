"""Unpacking zip, tar and gzip files: plain files only, all or nothing, and nothing outside the folder."""

import filecmp
import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from bench import limits
from bench.errors import BenchError, some
from bench.progress import progress
from bench.storage import require_space, writing_in

SUFFIXES = (".zip", ".tar", ".tgz", ".gz")


def unpack(archive: Path, folder: Path, expected: int = 0) -> list[str]:
    """Returns the files' names. Other files in `folder` stay. `expected` is the dataset's unpacked size."""
    names, unpacked = [], 0
    limit = limits.ARCHIVE_BYTES._replace(most=max(limits.ARCHIVE_BYTES.most, 2 * expected))
    staging = folder / f".{archive.name}.unpacking"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        with (
            writing_in(folder),
            archive.open("rb") as packed,
            progress(f"Unpacking {archive.name}", archive.stat().st_size) as advance,
        ):
            done = 0
            for name, size, content in _members(archive, packed):
                file = staging / _inside(archive, name)
                names.append(file.relative_to(staging).as_posix())
                limits.ARCHIVE_FILES.check(len(names), archive)
                limit.check(unpacked + size, archive)
                require_space(staging, size, f"{name} of {archive.name}")
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("wb") as written:
                    while block := content.read(2**20):  # a gzip file does not state its size
                        unpacked += written.write(block)
                        limit.check(unpacked, archive)
                advance(packed.tell() - done)
                done = packed.tell()
        there = [name for name in names if (folder / name).exists()]
        if other := [name for name in there if not filecmp.cmp(staging / name, folder / name, shallow=False)]:
            raise BenchError(
                f"{folder} holds {some(other)}, which {archive.name} would replace with other content. "
                "Move those files, or fetch into another folder."
            )
        for name in dict.fromkeys(names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BenchError(f"{archive} is damaged ({error}). Download it again.") from error
    finally:
        shutil.rmtree(staging)
    return names


def _members(archive: Path, packed: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes] | gzip.GzipFile]]:
    """Name, size (0 if unknown) and content of each file."""
    name = archive.name.lower()
    if name.endswith(".zip"):
        with zipfile.ZipFile(packed) as zipped:
            limits.ARCHIVE_FILES.check(len(zipped.infolist()), archive)
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, zipped.open(entry)
    elif name.endswith((".tar", ".tar.gz", ".tgz")):
        with tarfile.open(fileobj=packed, mode="r|*") as tarred:
            for member in tarred:
                if member.isfile() and (content := tarred.extractfile(member)):
                    yield member.name, member.size, content
                elif not member.isdir():
                    raise BenchError(
                        f"{archive} holds {member.name}, a link or device. Nothing was unpacked."
                    )
    else:
        yield archive.stem, 0, gzip.GzipFile(fileobj=packed)


def leaves_its_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    return bool(path.anchor) or ".." in path.parts


def _inside(archive: Path, name: str) -> Path:
    parts = PureWindowsPath(name).parts
    if leaves_its_folder(name) or not parts:
        raise BenchError(f"{archive} holds {name}, which would leave its folder. Nothing was unpacked.")
    return Path(*parts)
