"""Listing image folders as people leave them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bench.cache import cache_folder
from bench.errors import BenchError, some
from bench.interfaces.dataset import Part
from bench.outputs import RECEIPT, is_unedited, written_in
from bench.storage import home
from bench.tiles.drawn import is_drawn

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
SLIDE_SUFFIXES = (".bif", ".czi", ".mrxs", ".ndpi", ".scn", ".svs", ".svslide", ".tif", ".tiff", ".vms")
MANIFEST, SUMMARY = "manifest.csv", "tiles.json"
"""As `bench tile` writes them. A folder that has the table is read through it."""
SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"})
SPLITS: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def entries(folder: Path) -> list[Path]:
    """Without what macOS, Windows, Jupyter and network drives leave behind, or outputs of bench."""
    return [path for path, _ in _entries(folder)]


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth, without what bench wrote there."""
    for path, is_folder in _entries(folder):
        if is_folder and not _is_workspace(path):
            yield from files_in(path)
        elif not is_folder and not is_drawn(path):
            yield path


def images_in(folder: Path) -> Iterator[Path]:
    """At any depth."""
    return (path for path in files_in(folder) if path.suffix.lower() in IMAGE_SUFFIXES)


def image_entries(folder: Path) -> list[Path]:
    """Its images, and its subfolders that hold some."""
    found = []
    for path, is_folder in _entries(folder):
        if is_folder:
            if not _is_workspace(path) and any(images_in(path)):
                found.append(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES and not is_drawn(path):
            found.append(path)
    return found


def is_tile_folder(folder: Path) -> bool:
    """Whether `bench tile` filled it."""
    with suppress(OSError), (folder / SUMMARY).open("rb") as summary:
        return b'"format"' in summary.read(16) and (folder / "tiles").is_dir()
    return False


def require_tiling_ended(folder: Path) -> None:
    if (folder / SUMMARY).exists() and (folder / "tiles").is_dir() and not (folder / MANIFEST).exists():
        raise BenchError(f"{folder} has no {MANIFEST}, so its tiling did not end. Run `bench tile` again.")


def is_home(folder: Path) -> bool:
    """Whether it holds bench's registrations or its cache."""
    return any(
        folder.name == ours.name and folder.resolve() == ours.resolve() for ours in (home(), cache_folder())
    )


def innermost(root: Path, name: str) -> Path | None:
    """The folder called `name` in or at `root`. Unzipping often puts it in another of that name."""
    inner = [path for path in entries(root) if path.is_dir() and path.name.lower() == name.lower()]
    if inner:
        return innermost(inner[0], name)
    return root if root.name.lower() == name.lower() else None


def named_folders(root: Path, names: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Each subfolder with the one of `names` that it bears, in any letter case. Stray images are refused."""
    known = {name.lower(): name for name in names}
    found = image_entries(root)
    if strays := [path.name for path in found if path.name.lower() not in known]:
        raise BenchError(
            f"{root} has images in {some(strays)}, but its folders should be among: {', '.join(names)}. "
            "Give the folder that holds those, or move the other images away."
        )
    return ((known[path.name.lower()], path) for path in found)


def _entries(folder: Path) -> list[tuple[Path, bool]]:
    """Each with whether it is a folder."""
    with os.scandir(folder) as listing:
        found = {entry.name: entry.is_dir() for entry in listing}
    if RECEIPT in found:
        for name, written in written_in(folder).items():
            if written.command != "tile" and is_unedited(folder / name):
                found.pop(name, None)
    names = sorted(name for name in found if name[0] != "." and name.lower() not in SYSTEM_FOLDERS)
    return [(folder / name, found[name]) for name in names]


def _is_workspace(folder: Path) -> bool:
    """Whether bench keeps its own files there. Cut tiles are a dataset of their own."""
    return is_tile_folder(folder) or is_home(folder)
