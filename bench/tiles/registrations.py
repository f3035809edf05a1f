"""Dataset registrations: which folder holds a dataset, and what it held when it was added."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError, unknown
from bench.storage import home, read_versioned, write_text
from bench.tiles.custom import dataset as custom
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
