"""Dataset registrations: which folder holds a dataset, and what it held when it was added."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError, unknown
from bench.outputs import written_in
from bench.storage import home, read_versioned, write_text
from bench.tiles.custom import dataset as custom
from bench.tiles.drawn import is_drawn
from bench.tiles.folders import IMAGE_SUFFIXES
from bench.tiles.manifest import Manifest

FORMAT = 2
"""Version 1 lacks the sizes and sketches of the images. Opening the dataset adds them."""


@dataclass(frozen=True)
class Registration:
    root: Path
    listing: str
    """A hash of the files' names, sizes and times."""
    caveats: tuple[str, ...]
    manifest: Manifest


def is_gone(root: Path) -> bool:
    """A drive that is not mounted leaves an empty folder."""
    return not root.exists() or (root.is_dir() and not any(root.iterdir()))


def is_registered(name: str) -> bool:
    return _file(name).exists()


def read_registration(name: str, as_typed: str | None = None) -> Registration:
    try:
        saved = read_versioned(_file(name), FORMAT)
        manifest = Manifest.from_json(saved["manifest"])
        return Registration(Path(saved["root"]), saved["listing"], tuple(saved["caveats"]), manifest)
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(
            f"The registration {_file(name)} is damaged. Run `bench data add {as_typed or name} PATH`."
        ) from error


def registrations() -> Iterator[tuple[str, Registration]]:
    """By name, without damaged ones."""
    for file in sorted(_file("").parent.glob("*.json")):
        with suppress(BenchError):
            yield file.stem, read_registration(file.stem)


def write_registration(name: str, registration: Registration) -> None:
    saved = {
        "format": FORMAT,
        "root": str(registration.root),
        "listing": registration.listing,
        "caveats": list(registration.caveats),
        "manifest": registration.manifest.to_json(measured=True),
    }
    write_text(_file(name), json.dumps(saved))


def remove_dataset(name: str) -> None:
    """Forgets that the dataset was added. Its images, its results and the cache stay as they are."""
    added = {file.stem for file in _file("").parent.glob("*.json")} | set(custom.names())
    if name.lower() not in added:
        raise unknown("added dataset", name, added)
    _file(name.lower()).unlink(missing_ok=True)
    custom.remove(name.lower())


def _file(name: str) -> Path:
    return home() / "datasets" / f"{name}.json"


def dataset_files(outputs: Sequence[Path]) -> Iterator[Path]:
    """Every file of an added dataset that could be one of these outputs. None may be replaced."""
    for name, saved in registrations():
        yield saved.root
        if any(path.suffix.lower() in IMAGE_SUFFIXES and path.exists() for path in outputs):
            yield from image_files(saved)
        if name in custom.names():
            with suppress(BenchError):
                yield from _named_files(custom.load(name).description, saved.root)
            continue
        for path in outputs:  # a plug-in may read any file in its folder
            is_output = path.name in written_in(path.parent) or is_drawn(path)
            if path.resolve().is_relative_to(saved.root.resolve()) and not is_output:
                yield path


def _named_files(description: custom.Description, root: Path) -> Iterator[Path]:
    if description.options.patients:
        yield Path(description.options.patients)
    if reading := description.reading:
        folder = root if root.is_dir() else root.parent
        yield from (folder / name for name in (*reading.containers, *reading.tables))


def image_files(saved: Registration) -> Iterator[Path]:
    """Where its origins point. Those of a plug-in need not be paths."""
    folder = saved.root.parent if saved.root.is_file() else saved.root
    return (folder / origin for origin in saved.manifest.origins.tolist())
