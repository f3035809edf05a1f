"""`bench.fetch_dataset()`. A download resumes where it stopped, and is verified before it gets its name."""

import hashlib
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

import requests
from filelock import FileLock, Timeout
from rich.filesize import decimal
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from bench import archives
from bench.cache import digest
from bench.errors import BenchError, Unavailable
from bench.interfaces.dataset import Archive, Dataset, Download
from bench.progress import note, progress
from bench.registry import DATASETS
from bench.storage import Place, flush, home, require_space, write_text, writing_in
from bench.tiles.catalogue import add_dataset, how_to_get

BLOCK = 2**16
TIMEOUT = 60
PAUSES = (1, 4, 16)
"""Seconds before each further attempt. One that gains bytes starts the count again."""
USUAL_PAUSE, LONGEST_PAUSE = 60, 600
"""For a host that says there were too many requests, and for one that says how long to wait."""


@dataclass
class Fetcher:
    folder: Path
    keep: bool
    mirror: str | None
    unpacked: int = 0
    """The size that the dataset states."""

    def get(self, download: Download) -> Path:
        url = f"{self.mirror.rstrip('/')}/{quote(download.name)}" if self.mirror else download.url
        file = self.folder / download.name
        if not file.exists():
            write_text(_mark(file), "")
        try:
            _download(download, url, file)
        except BaseException:
            if not file.exists():  # the user may now put their own copy there
                _mark(file).unlink()
            raise
        return file

    def unpack(self, download: Download) -> None:
        if not download.name.lower().endswith(archives.SUFFIXES):
            self.get(download)
        elif not _is_unpacked(self.folder, download):
            file = self.get(download)
            names = archives.unpack(file, self.folder, self.unpacked)
            write_text(_receipt(self.folder, download), "\n".join(names))
            self.drop(file)

    def drop(self, file: Path) -> None:
        if not self.keep and _mark(file).exists():
            file.unlink(missing_ok=True)
        _mark(file).unlink(missing_ok=True)


def fetch_terms(name: str | type[Dataset], folder: Place | None = None, *, keep: bool = False) -> str:
    """What a fetch would download, where to, and under which licence."""
    dataset, archive, place = _resolve(name, folder)
    return (
        f"{dataset.name}: {decimal(archive.size)} to download, into {place}, "
        f"which needs up to {decimal(_room(archive, keep))} free.\n"
        f"Licence: {dataset.info.licence}\nCite: {dataset.info.citation}"
    )


def fetch_dataset(
    name: str | type[Dataset],
    folder: Place | None = None,
    *,
    keep: bool = False,
    mirror: str | None = None,
) -> Path:
    """Downloads, verifies, unpacks and adds a public dataset, and returns its folder. A second call resumes.

    It goes into a subfolder of `folder`, by default `$BENCH_HOME/data`. `keep` keeps archives and slides once
    they are used. `mirror` is a URL that serves the same files under their names.
    """
    dataset, archive, place = _resolve(name, folder)
    place.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(place / ".lock", timeout=1):
            if not all(_is_unpacked(place, download) for download in archive.files):
                begun = (file for one in archive.files for file in place.glob(f"{one.name}*"))
                files = place.rglob("*") if archive.streamed else begun  # other datasets may share the folder
                there = sum(file.stat().st_size for file in files if file.is_file())
                require_space(place, _room(archive, keep) - there, dataset.name)
            root = dataset().fetch(Fetcher(place, keep, mirror, archive.unpacked))
    except Timeout as error:
        raise BenchError(f"Another process is fetching into {place}. Wait for it to end.") from error
    add_dataset(dataset, root)
    return root


def _resolve(name: str | type[Dataset], folder: Place | None) -> tuple[type[Dataset], Archive, Path]:
    dataset = DATASETS.get(name)
    if dataset.info.synthetic:
        raise BenchError(f"{dataset.name} is generated and needs no download. Use it as it is.")
    if not (archive := dataset.info.archive):
        raise BenchError(f"bench knows no download of {dataset.name}. {how_to_get(dataset)}")
    return dataset, archive, Path(folder or home() / "data").expanduser().absolute() / archive.folder


def _room(archive: Archive, keep: bool) -> int:
    """An archive and its content are on disk together for a while."""
    largest = max((file.size or 0 for file in archive.files), default=0)
    return archive.unpacked + (archive.size if keep else largest)


def _download(download: Download, url: str, file: Path) -> None:
    """Until it is whole, the download is FILE.part."""
    if file.exists():
        if (found := _checksum(download, file)) != download.checksum:
            raise BenchError(f"{file} should have {download.checksum} and has {found}. Move it away.")
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    part = file.with_name(f"{file.name}.part")
    part.touch()
    try:
        with writing_in(file.parent):
            _persist(download, url, part)
    finally:
        if not part.stat().st_size:
            part.unlink()
    found = _checksum(download, part) if part.exists() else "no content"
    if found != download.checksum:
        part.unlink(missing_ok=True)
        raise BenchError(
            f"{url} should have {download.checksum} and has {found}; the download was deleted. "
            "Try again. If it stays so, the host has changed the file."
        )
    flush(part)
    part.replace(file)


def _persist(download: Download, url: str, part: Path) -> None:
    pauses, furthest = iter(PAUSES), part.stat().st_size
    while True:
        try:
            return _receive(download, url, part)
        except requests.RequestException as error:
            if part.stat().st_size > furthest:
                pauses, furthest = iter(PAUSES), part.stat().st_size
            status = None if error.response is None else error.response.status_code
            pause, asked = next(pauses, None), _asked_pause(error.response)
            # A bad address, or a refusal.
            is_final = isinstance(error, ValueError) or status in (401, 403, 404, 410)
            if is_final or pause is None or asked > LONGEST_PAUSE:
                raise Unavailable(
                    f"Cannot download {url} ({status or type(error).__name__}). {_advice(status, asked)} "
                    f"Or get the file by hand, save it as {part.with_suffix('')}, and run this again."
                ) from error
            cause = f"the host answered {status}" if status else "the connection failed"
            note(f"{download.name}: {cause}; trying again in {max(pause, asked)} s.")
            time.sleep(max(pause, asked))


def _asked_pause(response: requests.Response | None) -> int:
    """In seconds."""
    if response is None:
        return 0
    with suppress(KeyError, InvalidHeader):
        return math.ceil(Retry().parse_retry_after(response.headers["Retry-After"]))
    return USUAL_PAUSE if response.status_code == HTTPStatus.TOO_MANY_REQUESTS else 0


def _advice(status: int | None, asked: int) -> str:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "The host refuses this program or your network's address, and may still serve a browser."
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return "The host no longer has it there. Name another with --mirror."
    if asked:
        return f"The host is busy, and asks you to wait {asked:,} s. Then run this again, which resumes."
    return "Check the network and run this again, which resumes."


def _receive(download: Download, url: str, part: Path) -> None:
    have = part.stat().st_size
    headers = {"Accept-Encoding": "identity", "User-Agent": f"gcmae-bench/{metadata.version('gcmae-bench')}"}
    if have:
        headers["Range"] = f"bytes={have}-"
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if have and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left; the checksum decides
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            have = 0
        length = response.headers.get("Content-Length")
        total = have + int(length) if length else download.size or 0
        require_space(part.parent, total - part.stat().st_size, download.name)
        with part.open("ab" if have else "wb") as file, progress(download.name, total, have) as advance:
            for block in response.iter_content(BLOCK):
                advance(file.write(block))
            if file.tell() < total:
                raise requests.ConnectionError("cut short")


def _checksum(download: Download, path: Path) -> str:
    algorithm = download.checksum.partition(":")[0]
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return f"{algorithm}:{found.hexdigest()}"


def _mark(file: Path) -> Path:
    """Tells a download that waits to be used from a file that the user put there or chose to keep."""
    return file.with_name(f".{file.name}.fetched")


def _receipt(folder: Path, download: Download) -> Path:
    """Lists what came out of an archive."""
    return folder / f".unpacked-{digest([download.name, download.checksum])}"


def _is_unpacked(folder: Path, download: Download) -> bool:
    receipt = _receipt(folder, download)
    return receipt.exists() and all(
        (folder / name).exists() for name in receipt.read_text("utf-8").splitlines()
    )
