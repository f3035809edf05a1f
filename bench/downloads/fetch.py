"""`bench.fetch_dataset()`."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from rich.filesize import decimal

from bench.cache import digest
from bench.downloads import archives
from bench.downloads.transfer import transfer
from bench.errors import BenchError
from bench.interfaces.dataset import Archive, Dataset, Download
from bench.registry import DATASETS
from bench.storage import home, require_space, write_text
from bench.tiles.catalogue import add_dataset, how_to_get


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
            transfer(download, url, file)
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


def fetch_terms(
    name: str | type[Dataset], folder: str | os.PathLike[str] | None = None, *, keep: bool = False
) -> str:
    """What a fetch would download, where to, and under which licence."""
    dataset, archive, place = _resolve(name, folder)
    return (
        f"{dataset.name}: {decimal(archive.size)} to download, into {place}, "
        f"which needs up to {decimal(_room(archive, keep))} free.\n"
        f"Licence: {dataset.info.licence}\nCite: {dataset.info.citation}"
    )


def fetch_dataset(
    name: str | type[Dataset],
    folder: str | os.PathLike[str] | None = None,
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
                begun = (file for own in archive.files for file in place.glob(f"{own.name}*"))
                files = place.rglob("*") if archive.streamed else begun  # other datasets may share the folder
                there = sum(file.stat().st_size for file in files if file.is_file())
                require_space(place, _room(archive, keep) - there, dataset.name)
            root = dataset().fetch(Fetcher(place, keep, mirror, archive.unpacked))
    except Timeout as error:
        raise BenchError(f"Another process is fetching into {place}. Wait for it to end.") from error
    add_dataset(dataset, root)
    return root


def _resolve(
    name: str | type[Dataset], folder: str | os.PathLike[str] | None
) -> tuple[type[Dataset], Archive, Path]:
    dataset = DATASETS.get(name)
    if dataset.info.synthetic:
        raise BenchError(f"{dataset.name} is generated and needs no download. Use it as it is.")
    if not (archive := dataset.info.archive):
        raise BenchError(f"{dataset.name} has no public download. {how_to_get(dataset)}")
    return dataset, archive, Path(folder or home() / "data").expanduser().absolute() / archive.folder


def _room(archive: Archive, keep: bool) -> int:
    """An archive and its content are on disk together for a while."""
    return archive.unpacked + (
        archive.size if keep else max((file.size or 0 for file in archive.files), default=0)
    )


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
