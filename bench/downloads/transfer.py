"""One download: resumed where it stopped, and verified before it gets its name."""

import hashlib
import time
from http import HTTPStatus
from pathlib import Path

import requests

from bench.errors import BenchError, Unavailable
from bench.interfaces.dataset import Download
from bench.progress import note, progress
from bench.storage import flush, require_space, writing_in

BLOCK = 2**16
TIMEOUT = 60
PAUSES = (1, 4, 16)
"""Seconds before each further attempt. One that gains bytes starts the count again."""


def transfer(download: Download, url: str, file: Path) -> None:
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
            # A bad address or a refusal.
            final = isinstance(error, ValueError) or status in (401, 403, 404, 410)
            if final or (pause := next(pauses, None)) is None:
                raise Unavailable(
                    f"Cannot download {url} ({status or type(error).__name__}). Check the network and "
                    f"run this again, which resumes. Or put the file at {part.with_suffix('')}."
                ) from error
            note(f"{download.name}: the connection failed; trying again in {pause} s.")
            time.sleep(pause)


def _receive(download: Download, url: str, part: Path) -> None:
    have = part.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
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
